"""Safetensors to GGUF: llama.cpp's own converter, with our changes to it, then its quantizer."""

import ctypes
import json
import os
import runpy
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from aidemo.files.atomic import building
from aidemo.files.folder import read_folder
from aidemo.hub.llama_source import llama_source
from aidemo.hub.names import spelling
from aidemo.hub.sources import model_name
from aidemo.machine.engine import import_llama_cpp
from aidemo.machine.extras import require
from aidemo.machine.resources import usable_cpus
from aidemo.quantize.source import read_source
from aidemo.runtime.child import progress_bar, run_step
from aidemo.runtime.patches import wrap
from aidemo.wording import FixableError, say

FLOAT_TYPES = ("F32", "F16", "BF16")  # The converter writes these itself.
TYPES = (
    *FLOAT_TYPES,
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S"),
    *("Q2_K", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0"),
)


def gguf_type(name: str) -> str:
    """llama.cpp's spelling of a type that can be made here."""
    for quant in TYPES:
        if spelling(quant) == spelling(name):
            return quant
    cause = f"{name!r} is not a GGUF type, or needs an importance matrix."
    also = "`aidemo quantize` also makes gptq, awq or rtn."
    raise ValueError(f"{cause} These can be made: {', '.join(TYPES)}. {also}")


def make_gguf(folder: Path, out: Path, quant: str, *, trust_remote_code: bool = False) -> Path:
    """Write the transformers model in `folder` as the GGUF file `out`, whole or not at all."""
    quant = gguf_type(quant)
    read_source(folder)
    require("transformers")
    source, name = llama_source().absolute(), model_name(folder)
    with progress_bar(f"Making {quant} from {name}") as show, building(out) as unfinished:
        converted = unfinished.with_name("unquantized.part")
        argv = [str(folder.absolute()), f"--outfile={converted}", f"--model-name={name}"]
        if quant in FLOAT_TYPES:
            argv.append(f"--outtype={quant.lower()}")
            run_step(_convert, show, source, argv, trust_remote_code)
            converted.replace(unfinished)
        else:
            argv.append("--outtype=auto")
            run_step(_convert, lambda done: show(done / 2), source, argv, trust_remote_code)
            run_step(_quantize, lambda done: show(0.5 + done / 2), converted, unfinished, quant)
    return out


def make_projector(folder: Path, out: Path, *, trust_remote_code: bool = False) -> None:
    """Write a vision model's projector as `out`. Without one, it still serves for text."""
    try:
        require("transformers")
        with progress_bar("Making its projector for images") as show, building(out) as made:
            argv = [str(folder.absolute()), "--mmproj", "--outtype=q8_0", f"--outfile={made}"]
            run_step(_convert, show, llama_source().absolute(), argv, trust_remote_code)
    except FixableError as error:
        say(f"It will not see images, because its projector could not be made: {error.cause}")


def _quantize(source: Path, out: Path, quant: str) -> None:
    llama_cpp = import_llama_cpp()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.nthread = usable_cpus()
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(out), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not make {quant}.")


def _convert(source: Path, argv: list[str], trust: bool) -> None:
    if not trust:
        _forbid_repository_code()
    sys.argv = [str(source / "convert_hf_to_gguf.py"), *argv]
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    text_model = import_module("conversion.base").TextModel
    wrap(text_model, "get_vocab_base_pre", _recognise_despite_added_tokens)
    wrap(text_model, "_create_vocab_sentencepiece", _include_added_tokens)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _forbid_repository_code() -> None:
    """The converter passes trust_remote_code=True for some architectures. Overrule it."""
    from transformers import AutoTokenizer, dynamic_module_utils

    def load_built_in(load: Any, *arguments: Any, **options: Any) -> Any:
        return load(*arguments, **options | {"trust_remote_code": False})

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        fix = "Read it, then pass trust_remote_code=True."
        raise PermissionError(f"This model needs its own Python code. {fix}")

    wrap(AutoTokenizer, "from_pretrained", load_built_in)
    # Every other route to a repository's code, in this folder or on the hub, ends here.
    wrap(dynamic_module_utils, "get_cached_module_file", refuse)


def _recognise_despite_added_tokens(recognise: Any, model: Any, tokenizer: Any) -> str:
    """The converter knows a tokenizer by a sample text's ids, which an added token can change."""
    samples: list[str] = []

    def encode(text: str) -> list[int]:
        samples.append(text)
        return tokenizer.encode(text)

    try:
        return recognise(model, SimpleNamespace(encode=encode))
    except NotImplementedError:
        # Take those tokens away, the newest first, until it is the base model's tokenizer again.
        backend = tokenizer.backend_tokenizer
        settings = json.loads(backend.to_str())
        for token in reversed([t for t in settings["added_tokens"] if t["content"] in samples[0]]):
            settings["added_tokens"].remove(token)
            ids = backend.from_str(json.dumps(settings)).encode(samples[0]).ids
            with suppress(NotImplementedError):
                return recognise(model, SimpleNamespace(encode=lambda text, ids=ids: ids))
        raise


def _include_added_tokens(create: Any, model: Any) -> Any:
    """Beside a tokenizer.model, the converter misses the added tokens that transformers 5 saves."""
    tokens, scores, kinds = create(model)
    types = import_module("gguf").TokenType
    saved = read_folder(model.dir_model).json.get("tokenizer.json", {})
    for token in saved.get("added_tokens", []):
        id_ = token["id"]
        if id_ < len(tokens) and tokens[id_] == f"[PAD{id_}]".encode():
            tokens[id_] = token["content"].encode()
            kinds[id_] = types.CONTROL if token["special"] else types.USER_DEFINED
    return tokens, scores, kinds
