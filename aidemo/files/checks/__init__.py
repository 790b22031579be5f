"""Checks that a model's files are sound, and that they agree with each other.

They read headers and small files, never the weights. They import no torch, and parse a
repository's code without running it. Checks that run the model are in `aidemo.doctor`.
"""

from collections.abc import Iterator
from pathlib import Path

from aidemo.files.checks import code, packed, template, tokenizer, weights
from aidemo.files.checks.finding import Finding, quote
from aidemo.files.checks.folder import WEIGHT_FILES, Folder, read_folder
from aidemo.files.checks.gguf import check_gguf
from aidemo.files.gguf import shard_names

__all__ = ["Finding", "check_files"]


def check_files(path: str | Path) -> list[Finding]:
    """What is wrong with a GGUF file or a model's folder; an empty list if nothing is."""
    path = Path(path).expanduser()
    if not (path.exists() or path.is_symlink()):
        raise FileNotFoundError(f"There is no file or folder {path}.")
    path = model_root(path)
    if not path.is_dir():
        return check_gguf(path)
    if models := gguf_models(path):
        return [finding for model in models for finding in check_gguf(model)]
    return list(check_folder(read_folder(path)))


def model_root(path: Path) -> Path:
    """A GGUF file is a model. Any other file of a model stands for its folder."""
    return path.parent if path.suffix in (".safetensors", ".json") and path.is_file() else path


def gguf_models(folder: Path) -> list[Path]:
    """One shard of each GGUF model in a folder that has no transformers weights."""
    if any((folder / name).exists() for name in WEIGHT_FILES):
        return []
    files = sorted(folder.glob("[!.]*.[gG][gG][uU][fF]"), reverse=True)
    return sorted({shard_names(file.name)[0]: file for file in files}.values())


def check_folder(folder: Folder) -> Iterator[Finding]:
    yield from folder.damaged
    if weights.is_adapter(folder):
        yield weights.check_adapter(folder)
        return
    if not folder.weight_files and (inner := sorted(folder.path.glob("*/config.json"))):
        message = f"There are no weights here, but {inner[-1].parent.name}/ holds a model."
        yield Finding("error", WEIGHT_FILES[0], message, f"aidemo doctor {quote(inner[-1].parent)}")
        return
    yield from _check_config(folder)
    yield from weights.check_weights(folder)
    yield from packed.check_packed(folder)
    yield from code.check_code(folder)
    yield from tokenizer.check_processor(folder)
    # What could not be read would look missing, and one fault would be reported as several.
    if not folder.is_damaged("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        yield from tokenizer.check_tokenizer(folder)
        readable = not folder.is_damaged(template.stop_ids(folder)[0])
        if readable and folder.is_language_model and tokenizer.has_vocabulary(folder):
            yield from template.check_template(template.folder_facts(folder))


def _check_config(folder: Folder) -> Iterator[Finding]:
    if "config.json" not in folder.names:
        message = "It is missing, so nothing says which architecture the weights belong to."
        yield folder.finding("error", "config.json", message)
    elif "config.json" in folder.json and not folder.config.keys() & {
        "model_type",
        "auto_map",
        "pretrained_cfg",  # a timm model
    }:
        message = "It has no model_type, so transformers cannot tell which architecture this is."
        yield folder.finding("error", "config.json", message)
