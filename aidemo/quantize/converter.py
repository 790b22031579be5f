"""Runs llama.cpp's converter in the child process, with our changes to it and to transformers."""

import json
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from aidemo.files.folder import read_folder
from aidemo.runtime.patches import patch


def convert(argv: list[str], trust: bool) -> None:
    if not trust:
        _forbid_repository_code()
    sys.argv, converter = argv, argv[0]
    sys.path[:1] = [str(Path(converter).parent), str(Path(converter).with_name("gguf-py"))]
    text_model = import_module("conversion.base").TextModel
    _wrap(text_model, "get_vocab_base_pre", _recognise_despite_added_tokens)
    _wrap(text_model, "_create_vocab_sentencepiece", _include_added_tokens)
    runpy.run_path(converter, run_name="__main__")


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of `owner.name` to `wrapper`, which gets the original as its first argument."""
    original: Any = patch(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def _forbid_repository_code() -> None:
    """The converter passes trust_remote_code=True for some architectures. Overrule it."""
    from transformers import AutoTokenizer, dynamic_module_utils

    def load_built_in(load: Any, *arguments: Any, **options: Any) -> Any:
        return load(*arguments, **options | {"trust_remote_code": False})

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        fix = "Read it, then pass trust_remote_code=True."
        raise PermissionError(f"This model needs its own Python code. {fix}")

    _wrap(AutoTokenizer, "from_pretrained", load_built_in)
    # Every other route to a repository's code, in this folder or on the hub, ends here.
    _wrap(dynamic_module_utils, "get_cached_module_file", refuse)


def _recognise_despite_added_tokens(recognise: Any, model: Any, tokenizer: Any) -> str:
    """The converter knows a tokenizer by the ids of a sample text, which an added token can change.

    So take those tokens away, the newest first, until it is the base model's tokenizer again.
    """
    samples: list[str] = []

    def encode(text: str) -> list[int]:
        samples.append(text)
        return tokenizer.encode(text)

    try:
        return recognise(model, tokenizer)
    except NotImplementedError:
        with suppress(NotImplementedError):  # once more, only to learn the sample
            recognise(model, SimpleNamespace(encode=encode))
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
