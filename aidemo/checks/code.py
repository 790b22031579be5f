"""Checks that a model's code is there, in its own files or in transformers. None of it is run."""

import ast
import difflib
import re
import warnings
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from aidemo.checks.finding import Finding, quote, repair_fix, repairable
from aidemo.files import damage
from aidemo.files.folder import Folder, table
from aidemo.machine.extras import installed_version
from aidemo.wording import some

MAX_CODE_BYTES = 2_000_000
STALE = "Code files were left behind, or are from another version of the repository."
Trees = dict[str, ast.Module]  # by module


def references(folder: Folder) -> Iterator[tuple[str, str, str]]:
    """(JSON file, module, class) for each class that an auto_map expects in this folder."""
    for file, content in folder.json.items():
        auto_map = content.get("auto_map") if file.endswith("config.json") else None
        for entry in [auto_map] if isinstance(auto_map, list) else table(auto_map).values():
            for name in entry if isinstance(entry, list) else [entry]:
                # "owner/repo--module.Class" is in another repository.
                if isinstance(name, str) and "--" not in name:
                    module, _, class_name = name.rpartition(".")
                    yield file, module, class_name


def check_code(folder: Folder) -> Iterator[Finding]:
    trees, faults = _read_modules(folder)
    for module, fault in faults.items():
        yield repairable(folder, f"{module}.py", fault)
    for file, module, class_name in sorted(set(references(folder))):
        if module in trees and not _defines(trees[module], class_name):
            classes = [node.name for node in trees[module].body if isinstance(node, ast.ClassDef)]
            message = f"auto_map names the class {class_name}, which {module}.py does not define."
            yield repairable(folder, file, f"{message}{_renamed(class_name, classes)} {STALE}")
    if running := installed_version("transformers"):
        yield from _other_major_version(folder, trees, running)
    model_type = str(folder.config.get("model_type") or "")
    if model_type and "auto_map" not in folder.config and transformers_lacks(model_type):
        message = f"transformers {running} does not know the model_type {model_type!r}. "
        message += "Unsure: it is newer than the library, or the repository's code was left behind."
        fix = "pip install --upgrade transformers\nOr, if the base model has .py files:\n"
        yield Finding("error", "config.json", message, fix + repair_fix(folder.path))


def _read_modules(folder: Folder) -> tuple[Trees, dict[str, str]]:
    """What auto_map needs, directly or by import: the modules that parse, and why others do not."""
    trees, faults = {}, {}
    waiting = [(module, f"auto_map in {file}") for file, module, _ in references(folder)]
    for module, needed_by in waiting:  # which grows as imports are found
        file = f"{module}.py"
        if module in trees or module in faults:
            continue
        if file not in folder.names:
            hint = _renamed(file, [name for name in folder.names if name.endswith(".py")])
            faults[module] = f"{needed_by} needs this file, which is not here.{hint} {STALE}"
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # old escapes such as "\d" are not our business
                trees[module] = ast.parse(damage.read_bytes(folder.path / file, MAX_CODE_BYTES))
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            faults[module] = f"It cannot be read as Python: {error}"
        else:
            for node in ast.walk(trees[module]):
                name = node.module if isinstance(node, ast.ImportFrom) and node.level == 1 else None
                if name and not (folder.path / name.partition(".")[0]).is_dir():
                    waiting.append((name, f"An import in {file}"))
    return trees, faults


def _defines(tree: ast.Module, name: str) -> bool:
    """By a class statement, an assignment or an import. `import *` might bring anything."""
    return any(
        (isinstance(node, ast.ClassDef) and node.name == name)
        or (isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*"))
        or (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store))
        for node in ast.walk(tree)
    )


def _renamed(name: str, present: list[str]) -> str:
    close = difflib.get_close_matches(name, present, n=1)
    return f" Unsure: it may have been renamed to {close[0]}." if close else ""


def _other_major_version(folder: Folder, trees: Trees, running: str) -> Iterator[Finding]:
    saved = str(folder.config.get("transformers_version"))
    major = saved.partition(".")[0]
    has_model_code = any(file == "config.json" and m in trees for file, m, _ in references(folder))
    if not (has_model_code and major.isdecimal()) or running.startswith(f"{major}."):
        return
    message = f"The repository's code was saved with transformers {saved}, and {running} is "
    message += "installed. Unsure: it may work, fail to import, or produce nonsense."
    files = [folder.path / f"{module}.py" for module in trees]
    buffers = [file.name for file in files if b"persistent=False" in file.read_bytes()]
    if buffers:
        message += f" Version 5 may leave its unsaved buffers uninitialised: {some(buffers)}."
    # With an implementation of its own, transformers runs that code only on request.
    needed = transformers_lacks(str(folder.config.get("model_type")))
    pinned = quote("transformers==" + saved.partition(".dev")[0])
    fix = f"If it misbehaves, in a separate environment:\npip install {pinned}"
    yield Finding("warning" if needed or buffers else "info", "config.json", message, fix)


def transformers_lacks(name: str) -> bool:
    """Whether a model type or a tokenizer class is unknown to it. False when we cannot tell."""
    known, name = _known_names(), name.removesuffix("Fast")
    # Classes such as BartTokenizer live on as aliases, in a folder named after the model.
    return bool(known) and not {name, name.removesuffix("Tokenizer").lower()} & known


@cache
def _known_names() -> set[str]:
    """Read from transformers' files, because importing it takes seconds."""
    spec = find_spec("transformers")
    if not spec or not spec.origin:
        return set()
    models = Path(spec.origin).parent / "models"
    names = {folder.name.replace("_", "") for folder in models.iterdir()}
    for file in (models / "auto").glob("*.py"):
        names.update(re.findall(r'"([\w.-]+)"', file.read_text(encoding="utf-8")))
    return names | {"PreTrainedTokenizer"}
