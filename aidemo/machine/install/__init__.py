"""Carry out a plan: get a wheel, try it in a scratch folder, and only then install it."""

import importlib
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from aidemo.machine import extras, facts, platforms, resources, toolkits
from aidemo.machine.engine import probe
from aidemo.machine.install.plan import InstallPlan, Options, Route, install_step, make_plan
from aidemo.machine.steps import GPU_FULL, InstallError, Step, run


def plan_here(machine: facts.Machine, options: Options) -> InstallPlan:
    """The plan, with this environment's settings. AIDEMO_BUILD=1 asks for source builds."""
    problem = None if options.build or options.wheel else machine.engine.problem
    # In these two cases the wheel is sound, and another would not help.
    if problem in (GPU_FULL, toolkits.conda_too_old()):
        holders = resources.memory_holders() if problem == GPU_FULL else []
        raise InstallError("\n".join([f"llama.cpp cannot start: {problem}", *holders]))
    if os.environ.get("AIDEMO_BUILD") == "1":
        options = replace(options, official=False, compile_cuda=True)
    return make_plan(machine, replace(options, proxy=platforms.github_proxy()))


def carry_out(plan: InstallPlan) -> None:
    """Follow the plan's routes until one works. Until then, the present install is untouched."""
    failures = []
    for route in plan.routes:
        try:
            _follow(route)
            return
        except InstallError as error:
            failures.append(str(error))
            if plan.optional or route is not plan.routes[-1]:
                print(error, flush=True)
    failures += [f"Cannot compile: {obstacle}" for obstacle in plan.obstacles]
    if failures and not plan.optional:
        way_out = "A wheel from elsewhere can be installed with: aidemo install --wheel FILE"
        raise InstallError("\n".join([*failures, way_out]))


def _follow(route: Route) -> None:
    for step in route.steps:
        run(step)
    source = Path(route.source)
    wheel = source if source.suffix.lower() == ".whl" else facts.newest_wheel(source)
    if wheel is None:
        raise InstallError(f"pip left no wheel of {extras.supported_engine()} in {source}.")
    if route.recipe:  # before anything else can fail: this wheel took a long time
        with zipfile.ZipFile(wheel) as archive:
            if route.recipe.cuda and not any("libggml-cuda" in n for n in archive.namelist()):
                raise InstallError(f"{wheel} has no CUDA backend: the build ignored CMAKE_ARGS.")
        facts.keep_wheel(source, route.recipe)
        print(f"Kept the wheel in {source}")
    if not route.installs:
        print("It is for a GPU that is not here. Where there is one, run: aidemo install")
        return
    try:
        _install(wheel, route.offloads)
    finally:
        if any(step.impatient for step in route.steps):  # a download is not worth its gigabyte
            shutil.rmtree(source)


def _install(wheel: Path, offloads: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unpacked = Path(scratch, "unpacked")
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(unpacked)
        except (OSError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InstallError(f"Cannot unpack {wheel} ({error}). Is the file whole?") from error
        package = next(iter(metadata.distributions(name=extras.ENGINE, path=[str(unpacked)])), None)
        if package is None or not extras.supported_engine().accepts(package.version):
            raise InstallError(f"{wheel.name} is not a wheel of {extras.supported_engine()}.")
        if missing := extras.unmet(extras.declared(package)):
            run(Step("Installing its dependencies", ("install", *map(str, missing))))
        print("Trying the wheel ...", flush=True)
        engine = probe(unpacked)
        if not engine.works or (offloads and not engine.gpus):
            raise InstallError(f"{wheel.name} does not fit this machine: {engine}")
        # pip reads a wheel's tags from its name, which a browser or an upload may have changed.
        tag = (package.read_text("WHEEL") or "").partition("Tag: ")[2].partition("\n")[0]
        proper = Path(scratch, f"llama_cpp_python-{package.version}-{tag}.whl")
        shutil.copyfile(wheel, proper)
        run(install_step(str(proper)))
    importlib.invalidate_caches()
    engine = probe()
    if not engine.works:
        raise InstallError(f"The wheel ran before pip installed it, but not after: {engine}")
    print(f"Verified: llama-cpp-python {engine}.")
    if "llama_cpp" in sys.modules:
        print("Restart the kernel: this one still holds the earlier llama-cpp-python.")
