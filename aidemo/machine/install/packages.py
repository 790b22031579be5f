"""Install Python packages while changing as little of the platform's own as possible.

pip checks only what packages declare, so an install that breaks an import is undone here.
"""

import importlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from subprocess import DEVNULL, CalledProcessError, TimeoutExpired, check_output
from urllib.request import Request, urlopen

from aidemo.machine.extras import ENGINE, Requirement, installed_version, unmet
from aidemo.machine.facts import Machine
from aidemo.machine.steps import ConflictError, InstallError, Step, run

CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
ENOUGH_FOR_GPTQMODEL = (Requirement("numpy", ">=2.1"), Requirement("protobuf", ">=4"))
WITH_PKG_RESOURCES = Requirement("setuptools", "<82")  # which older packages still import
LAST_CUDA12_TORCH = "torch<2.11"  # from 2.11, the torch that pip finds needs a CUDA 13 driver
# Once one of these is replaced on disk, the copy in memory fails in obscure ways.
_FRAGILE = {"llama_cpp", "numpy", "torch", "transformers"}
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


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _distributions() -> dict[str, metadata.Distribution]:
    """Each installed package by name. Of two copies, the one that would be imported."""
    named = [each for each in metadata.distributions() if each.metadata and "Name" in each.metadata]
    return {_canonical(each.name): each for each in reversed(named)}


def versions() -> dict[str, str]:
    return {name: package.version for name, package in _distributions().items()}


def newest_cuda(machine: Machine) -> int | None:
    """The newest CUDA major version that this machine can run. None sets no limit."""
    if machine.driver is None:
        # AutoDL's no-GPU mode hides the driver. The image's libraries say what it will run.
        return max(machine.cuda_runtimes, default=None)
    too_old_for_13 = any(gpu.architecture < 75 for gpu in machine.gpus)
    return min(machine.driver[0], 12) if too_old_for_13 else machine.driver[0]


def attempts(wanted: list[Requirement], have: dict[str, str], cuda: int | None) -> list[list[str]]:
    """The limits to give pip, gentlest first. Under a limit, pip looks for older releases
    (of gptqmodel, above all) that accept what is here."""

    def keep(*names: str) -> list[str]:
        refused = {each.name for each in wanted if not each.accepts(have.get(each.name))}
        return [f"{name}=={have[name]}" for name in names if name in have and name not in refused]

    if not any(each.name == "torch" for each in wanted):
        ladder = [keep("torch", "numpy", "ipywidgets"), keep("torch", "ipywidgets")]
    else:
        # These two are compiled against one torch, so they must move with it.
        other_torch: list[str] = [name for name in ("torchvision", "torchaudio") if name in have]
        other_torch += [LAST_CUDA12_TORCH] if cuda and cuda < 13 else []
        choices = [keep("torch")] if keep("torch") else []
        if "torch" not in have or cuda != 11:  # no torch that pip finds runs on a CUDA 11 driver
            choices.append(other_torch)
        others = (keep("numpy", "ipywidgets"), keep("ipywidgets"))
        ladder = [torch + rest for torch in choices for rest in others]
    always = [str(WITH_PKG_RESOURCES)] if WITH_PKG_RESOURCES.accepts(have.get("setuptools")) else []
    return [limits + always for n, limits in enumerate(ladder) if limits not in ladder[:n]]


def install(wanted: list[Requirement], machine: Machine) -> None:
    """Install what is missing. pip is never given the engine, which it would compile."""
    wanted = [each for each in wanted if each.name != ENGINE]
    if not unmet(wanted):
        return
    have = versions()
    links = cpu_torch_links(wanted, have, machine)
    chosen = without_needless(_resolve(wanted, have, links, newest_cuda(machine)), have)
    pins = [f"{name}=={version}" for name, version in chosen.items()]
    with undone_if_harmful(list(chosen)):
        run(Step(f"Installing {len(pins)} packages", ("install", "--no-deps", *links, *pins)))
    importlib.invalidate_caches()


def _resolve(
    wanted: list[Requirement], have: dict[str, str], links: list[str], cuda: int | None
) -> dict[str, str]:
    """The packages that pip would add or replace, with their versions. Nothing changes yet."""
    title = f"Choosing versions of {', '.join(each.name for each in unmet(wanted))}"
    conflict = ""
    for limits in attempts(wanted, have, cuda):
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch, "report.json")
            options = ("--dry-run", "--report", str(report), *links)
            try:
                run(Step(title, ("install", *options, *map(str, wanted), *limits)))
            except ConflictError as error:  # a dropped connection is no reason to replace torch
                conflict = str(error)
                title = "Trying again, with fewer packages held back"
            else:
                found = [each["metadata"] for each in json.loads(report.read_bytes())["install"]]
                return {_canonical(fields["name"]): fields["version"] for fields in found}
    if cuda and cuda < 13 and any(each.name == "torch" for each in wanted):
        conflict += f"\nNo torch for CUDA {cuda} fits, so torch was left alone. Move to CUDA 13."
    raise InstallError(conflict.strip())


def without_needless(chosen: dict[str, str], have: dict[str, str]) -> dict[str, str]:
    """gptqmodel asks for the newest of everything. These three would harm other packages."""
    # It uses torchao only for FP4, and a torchao that is newer than torch breaks transformers.
    needless = {"torchao"}
    if "gptqmodel" in chosen or "gptqmodel" in have:
        needless |= {r.name for r in ENOUGH_FOR_GPTQMODEL if r.accepts(have.get(r.name))}
    return {name: version for name, version in chosen.items() if name not in needless}


def cpu_torch_links(wanted: list[Requirement], have: dict[str, str], machine: Machine) -> list[str]:
    """pip's options for the torch without CUDA, which is gigabytes smaller, if its index answers.

    pip prefers 2.8.0+cpu to 2.8.0, and looks there for no other package.
    """
    index = os.environ.get("AIDEMO_TORCH_INDEX", "").strip().rstrip("/") or CPU_TORCH_INDEX
    # AutoDL's no-GPU mode is for preparing a machine that will have a GPU again.
    no_gpu = machine.is_linux and not machine.gpus and machine.platform != "autodl"
    compiled = [each for each in unmet(wanted) if each.name in ("torch", "torchvision")]
    if index == "none" or not (no_gpu and compiled and have.get("torch", "+cpu").endswith("+cpu")):
        return []
    try:
        urlopen(Request(f"{index}/torch/", headers={"User-Agent": "aidemo"}), timeout=5).close()
    except OSError:
        return []
    return ["--find-links", f"{index}/torch/", "--find-links", f"{index}/torchvision/"]


def check_restart(before: dict[str, str]) -> None:
    """Say so if this process has imported a package that has since been replaced."""
    after = versions()
    changed = [name for name, version in before.items() if after.get(name) != version]
    files = [file for name in changed if name in after for file in metadata.files(name) or []]
    modules = {file.parts[0].removesuffix(".py") for file in files}
    # Python loads private hooks, such as setuptools' _distutils_hack, whenever it starts.
    stale = sorted(name for name in modules & sys.modules.keys() if not name.startswith("_"))
    message = f"Restart the kernel, then run all cells again: {', '.join(stale)} changed on disk."
    if _FRAGILE.intersection(stale):
        raise RuntimeError(message)
    if stale:
        print(f"If a later cell fails: {message}")


@contextmanager
def undone_if_harmful(changing: list[str]) -> Iterator[None]:
    """Around a pip command that adds or replaces exactly the packages named."""
    installed = _distributions()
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
                reasons = [line[:300] for line in log if line.startswith("failed ")]
                harm = f"The install would break {', '.join(broken)}, so everything was put back."
                fix = "Upgrade or uninstall what would break, or use a fresh environment."
                raise InstallError("\n".join([harm, *reasons[:3], fix]))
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
    uses = {_canonical(re.split(r"[^\w.-]", line)[0]) for line in lines}
    return name in _REAL_IMPORT or not {name, *uses}.isdisjoint(changing)


def _modules(package: metadata.Distribution) -> list[str]:
    """Its outermost modules, such as "numpy" or "google.protobuf"."""
    files = package.files or []
    found = [file.parts[:-1] for file in files if file.name == "__init__.py"]
    found += [(file.stem,) for file in files if file.suffix == ".py" and len(file.parts) == 1]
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
