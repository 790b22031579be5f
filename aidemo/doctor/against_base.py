"""Compares a model's files with those of the model that it was made from.

Training changes the weights' values, and may add tokens or a template. Any other difference is
worth a look.
"""

import filecmp
from collections.abc import Iterator
from pathlib import Path

from aidemo.checks import Finding, check_files
from aidemo.checks.finding import BASE, label, repairable
from aidemo.checks.gguf_header import header_facts
from aidemo.checks.template import ChatFacts, folder_facts
from aidemo.checks.tokenizer import PROCESSOR_FILES, ordinary_tokens
from aidemo.checks.weights import plain_shapes, stored_layers
from aidemo.files import gguf
from aidemo.files.folder import EMBEDDING, Folder, read_folder, table
from aidemo.wording import some

# A wrong value in one of these changes the output, and no shape shows it.
SILENT_SETTINGS = ("rope_theta", "rms_norm_eps", "layer_norm_eps", "hidden_act", "model_type")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
WRONG_BASE = "Give the model that these weights were really made from as --base."


def chat_facts(path: Path) -> ChatFacts:
    return folder_facts(read_folder(path)) if path.is_dir() else header_facts(gguf.read_model(path))


def base_errors(base: Path) -> str:
    return some((f"{f.file}: {f.message}" for f in check_files(base) if f.severity == "error"), 1)


def compare_files(path: Path, base: Path) -> Iterator[Finding]:
    if errors := base_errors(base):
        message = f"Not compared, because the base is itself faulty. {errors}"
        yield Finding("warning", label(base), message, f"aidemo doctor {BASE}")
        return
    if path.is_dir() and base.is_dir():
        yield from _compare_folders(read_folder(path), read_folder(base))
    try:
        ours, theirs = chat_facts(path), chat_facts(base)
    except (ValueError, OSError):  # a damaged GGUF file, which the file checks report
        return
    if not ours.control:  # there is no tokenizer to compare
        return
    if theirs.template and not ours.template:
        message = "The base has a chat template, and this model has lost it."
        yield Finding("error", ours.template_file, message, ours.fix)
    elif ours.template.split() != theirs.template.split():
        message = "The chat template is not the base's. That is right if training used this one."
        yield Finding("info", ours.template_file, message, "")
    moved = [text for text, id_ in theirs.control.items() if ours.control.get(text, id_) != id_]
    if moved:
        message = f"{some(moved)}: not the same ids as in the base. The tokenizers are different."
        yield Finding("error", ours.stops_file, message, ours.fix)


def _compare_folders(ours: Folder, base: Folder) -> Iterator[Finding]:
    if wrong := shape_differences(ours, base):
        message = f"The weights do not have the base's shapes: {some(wrong, 1)}."
        yield Finding("error", ours.weight_files[0], message, WRONG_BASE)
        return
    if moved := moved_tokens(ours, base):
        message = f"The ids of {some(map(repr, moved))} differ from the base's."
        yield repairable(ours, "tokenizer.json", f"{message} It is another tokenizer.")
    # transformers 5 saves rope_theta one level down.
    settings = ours.text_config | table(ours.text_config.get("rope_parameters"))
    original = base.text_config | table(base.text_config.get("rope_parameters"))
    for key in SILENT_SETTINGS:
        mine, theirs = settings.get(key), original.get(key)
        if ours.config and theirs is not None and mine != theirs:
            message = f"{key} is {mine}, but {theirs} in the base. Unsure: did training change it?"
            fix = f"If not, set {key} to {theirs!r} in config.json."
            yield Finding("warning", "config.json", message, fix)
    code = sorted(name for name in ours.names & base.names if name.endswith(".py"))
    same, _, _ = filecmp.cmpfiles(ours.path, base.path, code, shallow=False)
    if changed := [name for name in code if name not in same]:
        message = f"{some(changed)}: not the same as in the base. Unsure: edited, or a stale copy."
        yield repairable(ours, changed[0], message, "warning")
    processor = () if ours.names & set(PROCESSOR_FILES) else PROCESSOR_FILES  # either will do
    needed = {"generation_config.json", "tokenizer_config.json", *processor}
    if absent := sorted(needed & base.names - ours.names):
        message = f"The base has {some(absent)}, and this folder does not, so defaults are used."
        yield repairable(ours, absent[0], message, "warning")


def moved_tokens(ours: Folder, base: Folder) -> list[str]:
    """Tokens whose id changed, although the embedding kept its size and so its meaning."""
    if ours.embedding_rows != base.embedding_rows:
        return []
    mine, theirs = ordinary_tokens(ours), ordinary_tokens(base)
    moved = [text for text, id_ in theirs.items() if mine.get(text) != id_]
    renamed = len(moved) < 1000 and not mine.keys() & moved  # reserved tokens, given a use
    return [] if renamed or not mine else moved


def shape_differences(ours: Folder, base: Folder) -> list[str]:
    """Where the weights cannot have come from the base. The vocabulary may have another size."""
    if not (ours.tensors and base.tensors):  # .bin files, whose shapes only unpickling shows
        sizes = [(key, ours.config.get(key), base.config.get(key)) for key in SIZES]
        return [f"{key} is {a}, and {b} in the base" for key, a, b in sizes if a and b and a != b]
    mine, theirs = plain_shapes(ours), plain_shapes(base)
    rows, wrong = base.embedding_rows, []
    for name in sorted(mine.keys() & theirs.keys()):
        # A classifier has a row for each label, and an embedding one for each token.
        free = theirs[name][:1] == (rows,) or "classifier" in name or EMBEDDING.search(name)
        first = 1 if free else 0
        if mine[name][first:] != theirs[name][first:]:
            wrong.append(f"{name} is {list(mine[name])}, and {list(theirs[name])} in the base")
    layers, original = stored_layers(ours), stored_layers(base)
    # A base may hold an extra layer that predicts further tokens, which training drops.
    if layers and original and layers not in (original, base.config.get("num_hidden_layers")):
        wrong.append(f"there are {layers} layers, and {original} in the base")
    if not mine.keys() & theirs.keys():
        wrong.append("no tensor has the same name as one of the base's")
    return wrong
