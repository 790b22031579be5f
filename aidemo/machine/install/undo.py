"""Put an environment back as it was, if an install fails or breaks a package that worked.

pip checks only what packages declare, and only those that it was asked about.
"""

import importlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from subprocess import DEVNULL, CalledProcessError, TimeoutExpired, check_output

from aidemo.machine.extras import canonical, distributions, installed_version
from aidemo.machine.install.steps import InstallError, Step, run

# Importing transformers alone does next to nothing. Its models import whatever they find.
_REAL_IMPORT = {"transformers": "transformers.modeling_utils"}
_TRY_IMPORTS = """
import importlib, sys
for module in sys.argv[1:]:
    try:
        importlib.import_module(module)
        print(f"\\nimported {module}", flush=True)
    except BaseException as error:
        print(f"\\nfailed {module}: {error!r}", flush=True)
"""


@contextmanager
def undone_if_harmful(changing: list[str]) -> Iterator[None]:
    """Around a pip command that adds or replaces exactly the packages named."""
    installed = distributions()
    at_risk = [package for name, package in installed.items() if _at_risk(name, package, changing)]
    working, _ = _try_imports([module for package in at_risk for module in _modules(package)])
    with tempfile.TemporaryDirectory() as scratch:
        # Copies, because a platform's own build of a package may be on no index.
        copies: dict[str, dict[Path, Path]] = {name: {} for name in changing}
        for name in installed.keys() & set(changing):
            files = {Path(str(file.locate())) for file in installed[name].files or []}
            for n, file in enumerate(filter(Path.is_file, files)):
                copies[name][file] = Path(shutil.copy2(file, Path(scratch, f"{name}-{n}")))
        before = {name: installed_version(name) for name in changing}
        try:
            yield
            still_working, log = _try_imports(working)
            if broken := [module for module in working if module not in still_working]:
                reasons = "".join([f"{x[:300]}\n" for x in log if x.startswith("failed ")][:3])
                raise InstallError(
                    f"These packages would break {', '.join(broken)}, so everything was put back."
                    f"\n{reasons}Upgrade or uninstall what would break, or give the course an "
                    "environment of its own."
                )
        except BaseException:
            importlib.invalidate_caches()
            if changed := [name for name in changing if installed_version(name) != before[name]]:
                _put_back(changed, copies)
            raise


def _put_back(changed: list[str], copies: dict[str, dict[Path, Path]]) -> None:
    try:
        run(Step("Putting the packages back as they were", ("uninstall", "--yes", *changed)))
    finally:
        for name in changed:
            for file, copy in copies[name].items():
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(copy, file)


def _at_risk(name: str, package: metadata.Distribution, changing: list[str]) -> bool:
    """Whether it is replaced, or names something that is, even as an optional extra."""
    for_developers = re.compile(r"extra *== *.*(test|dev|doc|lint|typ)")
    lines = [line for line in package.requires or [] if not for_developers.search(line)]
    uses = {canonical(re.split(r"[^\w.-]", line)[0]) for line in lines}
    return name in _REAL_IMPORT or not {name, *uses}.isdisjoint(changing)


def _modules(package: metadata.Distribution) -> list[str]:
    """Its outermost modules, such as "numpy" or "google.protobuf"."""
    found = [
        file.parts[:-1] if file.name == "__init__.py" else (file.stem,)
        for file in package.files or []
        if file.name == "__init__.py" or (file.suffix == ".py" and len(file.parts) == 1)
    ]
    outermost = min(map(len, found), default=0)
    names = [".".join(parts) for parts in found if len(parts) == outermost]
    skipped = re.compile(r"_.*|tests?|docs|examples|setup")  # private, or packaged by mistake
    return [_REAL_IMPORT.get(name, name) for name in names if not skipped.fullmatch(name)]


def _try_imports(modules: list[str]) -> tuple[list[str], list[str]]:
    """The modules that a new process can import, and the lines of its log."""
    with tempfile.TemporaryDirectory() as empty:  # so that no file of the user's is imported
        command = [sys.executable, "-c", _TRY_IMPORTS, *modules]
        try:
            output = check_output(command, cwd=empty, timeout=600, stdin=DEVNULL, stderr=DEVNULL)
        except (CalledProcessError, TimeoutExpired) as error:
            output = error.output or b""  # an import crashed or hung
    log = output.decode(errors="replace").splitlines()
    return [module for module in modules if f"imported {module}" in log], log
