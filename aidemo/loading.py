"""A model name to local files (`fetch`), and to a loaded model (`load`).

The checks and the converter are imported late, so that fetching a cached model does without.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from aidemo.files.atomic import one_at_a_time
from aidemo.files.folder import model_root, read_folder, sees
from aidemo.files.gguf import shards
from aidemo.hub import conversions, download, names
from aidemo.hub.sources import model_name
from aidemo.machine.extras import require
from aidemo.runtime.loaders import load_llama, load_pipeline
from aidemo.wording import say, size


class FaultyModelError(ValueError):
    """Lists what the file checks found. The library's own error is its `__cause__`."""


def fetch(
    model: str | os.PathLike[str], *, trust_remote_code: bool = False, update: bool = False
) -> Path:
    """The local GGUF file or transformers folder for a name, downloaded and converted once.

    `update` asks the hub again, and gets the files that have changed or are damaged.
    """
    name = names.parse(model)
    path = model_root(download.locate(name, _type_to_make, update))
    if name.quant and path.is_dir():
        return _converted(path, name.quant, trust_remote_code)
    if name.quant:
        names.require_type(path.name, name.quant)
    elif any(path.glob("*.[gG][gG][uU][fF]")):
        path = download.pick(path)
    return path if path.is_dir() else shards(path)[0]


def load(model: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any) -> Any:
    """A `llama_cpp.Llama` for GGUF, or a text-generation pipeline for safetensors, GPTQ and AWQ.

    Options go to `Llama(...)` or `transformers.pipeline(...)`, and win over our defaults.
    A GGUF model also takes `projector` (its mmproj file) and `image_tokens`.

        llm = load("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0", n_ctx=2048)
    """
    from aidemo.chat import forks  # noqa: F401  (keeps the model usable in a forked process)

    path = fetch(model, trust_remote_code=trust_remote_code)
    with explained(path):
        if not path.is_dir():
            return load_llama(path, options)
        folder = read_folder(path)
        pipeline = load_pipeline(folder, trust_remote_code, options)
    from aidemo.checks import check_folder

    # transformers loads many a broken folder without an error, and then talks nonsense.
    for finding in check_folder(folder):
        if finding.severity == "error":
            say(f"{model_name(path)} loaded, but the doctor finds this {finding}")
    return pipeline


def _type_to_make(quant: str) -> str:
    """llama.cpp's spelling of a type. Raises unless this installation can make it."""
    from aidemo.quantize.to_gguf import gguf_type

    quant = gguf_type(quant)
    require("transformers")
    return quant


def _converted(folder: Path, quant: str, trust_remote_code: bool) -> Path:
    out = conversions.find(folder, quant)
    if out and (out.with_name(conversions.PROJECTOR).exists() or not sees(folder)):
        return out
    from aidemo.quantize.to_gguf import make_gguf, make_projector

    quant = quant if out else _type_to_make(quant)
    out = out or conversions.place(folder) / f"{model_name(folder)}-{quant}.gguf"
    shelf, projector = out.parents[1], out.with_name(conversions.PROJECTOR)
    with one_at_a_time(shelf.with_suffix(".lock")), explained(folder):
        if not out.exists():  # another process may have made it while we waited
            for killed in shelf.glob("[!.]*/.*.gguf.*.partial"):
                shutil.rmtree(killed, ignore_errors=True)
            make_gguf(folder, out, quant, trust_remote_code=trust_remote_code)
            if earlier := [f for f in shelf.glob("[!.]*/*.gguf") if f.parent != out.parent]:
                taken = size(sum(file.stat().st_size for file in earlier))
                say(f"Conversions of its earlier files are kept in {shelf}, and take {taken}.")
        if sees(folder) and not projector.exists():
            make_projector(folder, projector, trust_remote_code=trust_remote_code)
    return out


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """When the work fails and the files are at fault, say that before the library's words."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        findings = []
        with suppress(Exception):  # an error in the checks must not hide the real one
            from aidemo.checks import check_files

            findings = [each for each in check_files(path) if each.severity == "error"]
        if not findings and isinstance(error, OSError | ValueError | ImportError | RuntimeError):
            raise
        lines = [f"- {each.file}: {each.message}\n  Fix: {each.fix}" for each in findings]
        lines = [f"{path} cannot be loaded.", *lines, f"{type(error).__name__}: {error}"]
        raise FaultyModelError("\n".join(lines)) from error
