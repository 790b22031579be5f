"""Checks that a model's files are sound, and that they agree with each other.

They import no torch and run none of a repository's code. `aidemo.doctor` runs the model.
"""

from collections.abc import Iterator
from pathlib import Path

from aidemo.checks import code, template, tokenizer, weights
from aidemo.checks.finding import Finding, download_fix, quote, repairable
from aidemo.checks.gguf_header import check_gguf, header_facts
from aidemo.files.folder import WEIGHT_FILES, WEIGHTS, Folder, model_root, read_folder
from aidemo.files.gguf import read_model, shard_names
from aidemo.hub.sources import origin


def check_files(path: str | Path) -> list[Finding]:
    """What is wrong with a GGUF file or a model's folder; an empty list if nothing is."""
    path = model_root(Path(path).expanduser())
    if not path.is_dir():
        return check_gguf(path)
    if models := gguf_models(path):
        return [finding for model in models for finding in check_gguf(model)]
    return list(check_folder(read_folder(path)))


def gguf_models(folder: Path) -> list[Path]:
    """One shard of each GGUF model in a folder that has no transformers weights."""
    if any((folder / name).exists() for name in WEIGHT_FILES):
        return []
    files = sorted(folder.glob("[!.]*.[gG][gG][uU][fF]"), reverse=True)
    return sorted({shard_names(file.name)[0]: file for file in files}.values())


def chat_facts(path: Path) -> template.ChatFacts:
    if path.is_dir():
        return template.folder_facts(read_folder(path))
    return header_facts(read_model(path))


def check_folder(folder: Folder) -> Iterator[Finding]:
    yield from check_damage(folder)
    if weights.is_adapter(folder):
        yield weights.check_adapter(folder)
        return
    if not folder.weight_files and (inner := sorted(folder.path.glob("*/config.json"))):
        message = f"There are no weights here, but {inner[-1].parent.name}/ holds a model."
        yield Finding("error", WEIGHTS, message, f"aidemo doctor {quote(inner[-1].parent)}")
        return
    type_keys = {"model_type", "auto_map", "pretrained_cfg"}  # the last is a timm model's
    if "config.json" not in folder.damaged and not folder.config.keys() & type_keys:
        fault = "has no model_type" if "config.json" in folder.names else "is missing"
        message = f"It {fault}, so nothing says which architecture the weights belong to."
        yield repairable(folder, "config.json", message)
    yield from weights.check_weights(folder)
    yield from weights.check_packed(folder)
    yield from code.check_code(folder)
    yield from tokenizer.check_processor(folder)
    # What could not be read would look missing, and one fault would be reported as several.
    tokenizer_files = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    if not folder.damaged.keys() & tokenizer_files:
        yield from tokenizer.check_tokenizer(folder)
        readable = template.stop_ids(folder)[0] not in folder.damaged
        if readable and folder.is_language_model and tokenizer.has_vocabulary(folder):
            yield from template.check_template(template.folder_facts(folder))


def check_damage(folder: Folder) -> Iterator[Finding]:
    for name, cause in folder.damaged.items():
        path = folder.path / Path(name).name
        if name in folder.spare_json:
            cause += " transformers does not read this file."
            yield Finding("info", name, cause, download_fix(path))
        elif name.endswith((".safetensors", ".bin")) or origin(path):
            yield Finding("error", name, cause, download_fix(path))
        else:
            yield repairable(folder, name, cause)
