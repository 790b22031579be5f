"""Checks the Python files that a repository brings. They are parsed, and never run."""

import ast
import difflib
import warnings
from collections.abc import Iterator

from aidemo.checks import installed
from aidemo.checks.finding import Finding, quote, repair_fix, repairable
from aidemo.files import damage
from aidemo.files.folder import Folder, table
from aidemo.wording import some

MAX_CODE_BYTES = 2_000_000
Trees = dict[str, ast.Module | None]  # by module; None if it could not be parsed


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
    wanted = sorted(set(references(folder)))
    trees: Trees = {}
    for file, module, class_name in wanted:
        yield from _read_module(folder, module, f"auto_map in {file}", trees)
        if (tree := trees[module]) and not _defines(tree, class_name):
            classes = [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
            message = (
                f"auto_map names the class {class_name}, which {module}.py does not define."
                f"{_renamed(class_name, classes)} The two files are from different versions of "
                "the repository, as a stale mirror can leave them."
            )
            yield repairable(folder, file, message)
    parsed = {module: tree for module, tree in trees.items() if tree}
    yield from _missing_packages(parsed)
    yield from _other_major_version(folder, parsed)
    model_type = str(folder.config.get("model_type") or "")
    version = installed.transformers_version()
    if model_type and "auto_map" not in folder.config and installed.transformers_lacks(model_type):
        message = (
            f"transformers {version} does not know the model_type {model_type!r}, and no auto_map "
            "names code for it. Unsure: the architecture is newer than the library, or the "
            "repository's code was left behind."
        )
        fix = "pip install --upgrade transformers\nOr, if the base model has .py files:\n"
        yield Finding("error", "config.json", message, fix + repair_fix(folder.path))


def _read_module(folder: Folder, module: str, needed_by: str, trees: Trees) -> Iterator[Finding]:
    """Put a module, and those that it imports from the folder, into `trees`."""
    waiting = [(module, needed_by)]
    while waiting:
        module, needed_by = waiting.pop()
        if module in trees:
            continue
        file, trees[module] = f"{module}.py", None
        if file not in folder.names:
            message = (
                f"{needed_by} needs this file, which is not here."
                f"{_renamed(file, [name for name in folder.names if name.endswith('.py')])} "
                "Code files were left behind, or are from another version of the repository."
            )
            yield repairable(folder, file, message)
            continue
        try:
            source = damage.read_bytes(folder.path / file, MAX_CODE_BYTES)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # old escapes such as "\d" are not our business
                trees[module] = tree = ast.parse(source)
        except (damage.DamagedError, OSError) as error:
            yield repairable(folder, file, str(error))
            continue
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            message = f"It is not valid Python: {error}. Unsure: it may have been cut short."
            yield repairable(folder, file, message)
            continue
        for node in ast.walk(tree):
            name = node.module if isinstance(node, ast.ImportFrom) and node.level == 1 else None
            if name and not (folder.path / name.partition(".")[0]).is_dir():
                waiting.append((name, f"An import in {file}"))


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


def _missing_packages(trees: dict[str, ast.Module]) -> Iterator[Finding]:
    if not installed.transformers_version():
        return
    for module, tree in trees.items():
        names = set()
        for node in tree.body:  # an import inside `try` or `if` is optional
            if isinstance(node, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module.partition(".")[0])
        if missing := sorted(name for name in names if not installed.has_module(name)):
            message = f"It imports {some(missing)}, which is not installed."
            fix = "Install what the model's card lists. If you know these packages:\npip install "
            yield Finding("warning", f"{module}.py", message, fix + " ".join(missing))


def _other_major_version(folder: Folder, trees: dict[str, ast.Module]) -> Iterator[Finding]:
    saved = str(folder.config.get("transformers_version"))
    running = installed.transformers_version()
    major = saved.partition(".")[0]
    has_model_code = any(file == "config.json" and m in trees for file, m, _ in references(folder))
    if not (has_model_code and running and major.isdecimal()) or running.startswith(f"{major}."):
        return
    message = (
        f"The repository's code was saved with transformers {saved}, and {running} is installed. "
        "Unsure: such code may work, fail to import, or run and produce nonsense."
    )
    buffers = [
        f"{module}.py line {node.lineno}"
        for module, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.keyword) and node.arg == "persistent"
        if getattr(node.value, "value", None) is False
    ]
    if buffers:
        message += (
            f" It computes buffers that are not saved ({some(buffers)}); transformers 5 leaves "
            "those uninitialised unless _init_weights fills them."
        )
    # With an implementation of its own, transformers runs that code only on request.
    needed = installed.transformers_lacks(str(folder.config.get("model_type")))
    pinned = quote("transformers==" + saved.partition(".dev")[0])
    fix = f"If it misbehaves, in a separate environment:\npip install {pinned}"
    yield Finding("warning" if needed or buffers else "info", "config.json", message, fix)
