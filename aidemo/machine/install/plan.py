"""Decide how to get the right llama-cpp-python: a pure function from facts to a plan."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from aidemo.machine.engine import EngineState
from aidemo.machine.extras import ENGINE, release, supported_engine
from aidemo.machine.facts import Machine, Recipe, dotted
from aidemo.machine.resources import GIB
from aidemo.machine.steps import Step
from aidemo.machine.toolkits import PARTS, Toolkit, conda_too_old

OFFICIAL_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
OFFICIAL_GLIBC = (2, 35)  # what its CUDA wheels need
# The CUDA versions that it has wheels for, and the lowest and highest GPU of each major.
OFFICIAL_CUDA = ((11, 8), (12, 1), (12, 2), (12, 3), (12, 4), (12, 5), (13, 0), (13, 2))
NOT_ON_WINDOWS = ((12, 1), (12, 2), (12, 3))
OFFICIAL_GPUS = {11: range(60, 90), 12: range(60, 1000), 13: range(75, 1000)}
NO_GPU = "No GPU is visible. To compile for one, name it: --arch 75 is a T4."
BYTES_PER_JOB = 5 * GIB // 4  # no compiler process was seen to pass 1 GB
LEAN_FLAGS = (
    # A wheel cannot hold links, so without these two it holds each library six times.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "-DCMAKE_INSTALL_LIBDIR=llama_cpp/lib",
    "-DCMAKE_INSTALL_INCLUDEDIR=llama_cpp/include",
)
QUICK_FLAGS = ("-DGGML_CUDA_FA=OFF", "-DGGML_CUDA_FA_QUANTS=f16-f16")
QUICK_COSTS = "No flash attention: slower long prompts, more GPU memory, and no quantized V cache."
# What GGML_NATIVE=OFF assumes on x86: any CPU since 2013. Linux's name, then CMake's.
_BASELINE = {"avx": "AVX", "avx2": "AVX2", "bmi2": "BMI2", "f16c": "F16C", "fma": "FMA"}


@dataclass(frozen=True)
class Options:
    build: bool = False  # compile, whatever is installed or kept
    wheel: Path | None = None
    architectures: tuple[int, ...] = ()  # compile for these instead of the GPUs present
    quick: bool = False
    jobs: int | None = None
    official: bool = True  # try the official index
    compile_cuda: bool = True  # False: run on the CPU sooner than start a long compile
    proxy: dict[str, str] = field(default_factory=dict)  # for the official index only


@dataclass(frozen=True)
class Route:
    """One way to a wheel. Its steps leave the wheel at `source`, a file or a folder."""

    title: str
    source: str
    steps: tuple[Step, ...] = ()
    offloads: bool = False  # the wheel is refused unless it computes on the GPU
    recipe: Recipe | None = None  # a new build is kept under this
    installs: bool = True  # False: built for a GPU that is not here


@dataclass(frozen=True)
class InstallPlan:
    routes: tuple[Route, ...] = ()  # tried in order until one works
    notes: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()  # why compiling is not among the routes
    optional: bool = False  # the present install will do if every route fails

    def __str__(self) -> str:
        """The plan as a shell script."""
        lines = [f"# {line}" for note in self.notes for line in note.splitlines()]
        for number, route in enumerate(self.routes):
            lines.append(f"\n# {'If that fails: ' if number else ''}{route.title}")
            lines += map(str, route.steps)
            if route.installs:
                lines.append(str(install_step(route.source)))
        lines += [f"\n# Cannot compile: {obstacle}" for obstacle in self.obstacles]
        return "\n".join(lines).strip()


def install_step(source: str) -> Step:
    """Replace llama-cpp-python alone. Without --no-deps, numpy would be reinstalled too."""
    in_folder = ["--no-index", "--find-links", source, str(supported_engine())]
    wheel = [source] if source.endswith(".whl") else in_folder
    return Step("Installing the wheel", ("install", "--force-reinstall", "--no-deps", *wheel))


def fits(machine: Machine) -> bool:
    """Whether the present install is right. A CPU-only one on a GPU machine is not."""
    offloads = bool(machine.engine.gpus) or not machine.gpus
    return machine.engine.works and offloads and supported_engine().accepts(machine.engine.version)


def slow_start(machine: Machine, engine: EngineState) -> str | None:
    """Why the first reply will be slow, on a GPU that is newer than the build's machine code."""
    listed = re.search(r"ARCHS = ([\d, ]+)", engine.features)  # capability 7.5 is written 750
    majors = [int(each) // 100 for each in listed[1].split(",")] if listed else []
    for gpu in machine.gpus:
        if engine.gpus and majors and gpu.capability[0] > max(majors):
            return (
                f"This wheel holds no machine code for the {gpu.name}, so the first reply can take "
                "minutes while the driver translates it. To avoid that, run: aidemo install --build"
            )
    return None


def make_plan(machine: Machine, options: Options) -> InstallPlan:
    if options.wheel:
        title = f"Install {options.wheel.name}"
        return InstallPlan((Route(title, str(options.wheel), offloads=bool(machine.gpus)),))
    present = tuple(sorted({gpu.architecture for gpu in machine.gpus}))
    targets = tuple(sorted(set(options.architectures))) or present
    fitting = [each for each in machine.kept if _runs(each.recipe, machine, targets)]
    kept = min(fitting, key=lambda k: (k.recipe.lacks_images, k.recipe.quick), default=None)
    if options.build:
        return _compile_plan(machine, options, targets)
    if targets != present:  # a wheel for other machines, or for this one once it has a GPU
        if kept and not kept.recipe.lacks_images and (options.quick or not kept.recipe.quick):
            return InstallPlan(notes=(f"Nothing to do: such a wheel is kept at {kept.path}",))
        return _compile_plan(machine, options, targets)
    if fits(machine):
        return InstallPlan(notes=(f"Nothing to do: llama-cpp-python {machine.engine}.",))
    ready = _official_routes(machine, options, targets)  # the ways that need no compiler
    if kept:
        title = f"Install the kept wheel {kept.recipe.key}"
        route = Route(title, kept.path, _runtime_steps(machine, kept.recipe.cuda), bool(targets))
        ready = [*ready, route] if kept.recipe.lacks_images else [route, *ready]
    if targets and not (options.compile_cuda and machine.is_linux):
        plan = _settle_for_cpu(machine, options, ready)
    else:
        last = _compile_plan(machine, options, targets)
        plan = replace(last, routes=(*ready, *last.routes))
    if targets and options.official and machine.has_old_conda:
        plan = replace(plan, notes=(*plan.notes, conda_too_old()))
    return plan


def _settle_for_cpu(machine: Machine, options: Options, ready: list[Route]) -> InstallPlan:
    """Where CUDA is not to be compiled: a ready CUDA wheel, or else a CPU one."""
    no_gpu = replace(machine, gpus=())
    cpu = make_plan(no_gpu, replace(options, architectures=()))
    on_windows = "On Windows, such a wheel needs NVIDIA's CUDA toolkit, 12.4 or newer."
    advice = "To compile for it, run: aidemo install" if machine.is_linux else on_windows
    notes = () if ready else (f"No ready CUDA wheel fits this GPU. {advice}",)
    optional = fits(no_gpu) and not options.compile_cuda
    return InstallPlan((*ready, *cpu.routes), notes, cpu.obstacles, optional)


def _runs(recipe: Recipe, machine: Machine, targets: tuple[int, ...]) -> bool:
    if recipe.system != machine.system or recipe.glibc > machine.glibc:
        return False
    if recipe.cuda is None:
        return not targets and recipe.cpu_features == machine.cpu_features
    for_the_driver = not machine.driver or recipe.cuda[0] <= machine.driver[0]
    for_the_gpus = bool(targets) and set(targets) <= set(recipe.architectures)
    return for_the_driver and for_the_gpus and set(recipe.cpu_features) <= set(machine.cpu_features)


def _official_routes(machine: Machine, options: Options, targets: tuple[int, ...]) -> list[Route]:
    """The newest official wheel that driver and GPUs run, preferring libraries already here."""
    offered = []
    if machine.system == "linux-x86_64" and machine.glibc >= OFFICIAL_GLIBC:
        offered = list(OFFICIAL_CUDA)
    elif machine.system == "windows-amd64":  # there, the libraries come only with a toolkit
        majors = {toolkit.version[0] for toolkit in machine.toolkits}
        offered = [v for v in OFFICIAL_CUDA if v[0] in majors and v not in NOT_ON_WINDOWS]
    for_driver = [v for v in offered if targets and machine.driver and v <= machine.driver]
    for_gpus = [v for v in for_driver if all(gpu in OFFICIAL_GPUS[v[0]] for gpu in targets)]
    cuda = max(for_gpus, key=lambda v: (v[0] in machine.cuda_runtimes, v), default=None)
    if not options.official or (targets and (cuda is None or machine.has_old_conda)):
        return []
    without_cuda = "metal" if machine.system == "darwin-arm64" else "cpu"
    tag = f"cu{cuda[0]}{cuda[1]}" if cuda else without_cuda
    folder = f"{machine.cache}/downloads/{tag}"
    page = f"{OFFICIAL_INDEX}/{tag}/llama-cpp-python/"
    briefly = ("--no-deps", "--no-cache-dir", "--timeout", "5", "--retries", "1")
    # With --extra-index-url, pip would compile a newer source release instead, for the CPU.
    only_there = ("--only-binary", ":all:", "--no-index", "--find-links", page)
    command = ("download", *briefly, *only_there, "--dest", folder, str(supported_engine()))
    download = Step(f"Downloading the official {tag} wheel", command, options.proxy, impatient=True)
    steps = (download, *_runtime_steps(machine, cuda))
    return [Route(f"Install the official {tag} wheel", folder, steps, offloads=bool(cuda))]


def _runtime_steps(machine: Machine, cuda: tuple[int, int] | None) -> tuple[Step, ...]:
    if cuda is None or cuda[0] in machine.cuda_runtimes or not machine.is_linux:
        return ()
    packages = [_nvidia_package(name, cuda[0]) for name in ("cuda-runtime", "cublas")]
    return (Step(f"Installing CUDA {cuda[0]}'s libraries", ("install", *packages)),)


def _compile_plan(machine: Machine, options: Options, targets: tuple[int, ...]) -> InstallPlan:
    candidates = machine.toolkits if targets and machine.toolkits else (None,)
    verdicts = {each: tuple(_obstacles(machine, each, targets)) for each in candidates}
    toolkit = min(verdicts, key=lambda each: len(verdicts[each]))
    notes = (NO_GPU,) if machine.is_linux and not targets else ()
    if verdicts[toolkit]:
        return InstallPlan(notes=notes, obstacles=verdicts[toolkit])
    if toolkit:
        recipe = _cuda_recipe(machine, toolkit, targets, options.quick)
        listed = ", ".join(map(str, targets))
        title = f"Compile with CUDA {dotted(toolkit.version)} for architecture {listed}"
        notes = (QUICK_COSTS,) if options.quick else ()
    else:
        recipe, title = cpu_recipe(machine), "Compile for this CPU"
    folder = f"{machine.wheel_folder}/{recipe.key}"
    steps = _compile_steps(machine, recipe, toolkit, options.jobs, folder)
    # A CUDA wheel cannot even be imported without a driver, so it must not replace what works.
    here = bool(machine.gpus) and all(gpu.architecture in targets for gpu in machine.gpus)
    route = Route(title, folder, steps, bool(targets), recipe, installs=here or not targets)
    return InstallPlan((route,), notes)


def cpu_recipe(machine: Machine) -> Recipe:
    """The CPU does all the work, so the build uses every instruction that this one has."""
    flags = ("-DGGML_NATIVE=ON", *LEAN_FLAGS)
    return Recipe(machine.system, machine.glibc, str(machine.compiler), machine.cpu_features, flags)


def _cuda_recipe(machine: Machine, toolkit: Toolkit, gpus: tuple[int, ...], quick: bool) -> Recipe:
    """A wheel that a whole class can use: tied to the GPU, but not to the builder's CPU."""
    # "-real" is machine code without PTX, which an older driver would refuse to translate.
    targets = ";".join(f"{each}-real" for each in gpus)
    flags = ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={targets}", "-DGGML_NATIVE=OFF"]
    features = tuple(name for name in _BASELINE if name in machine.cpu_features)
    if machine.system.endswith("x86_64"):
        flags += [f"-DGGML_{flag}=OFF" for name, flag in _BASELINE.items() if name not in features]
    if len(machine.gpus) < 2:  # NCCL only joins GPUs, and would be one more library to find
        flags.append("-DGGML_CUDA_NCCL=OFF")
    if toolkit.libcuda is None:  # the one feature that links against the driver
        flags.append("-DGGML_CUDA_NO_VMM=ON")
    flags += [*LEAN_FLAGS, *(QUICK_FLAGS if quick else ())]
    basis = (machine.system, machine.glibc, str(machine.compiler), features, tuple(flags))
    return Recipe(*basis, cuda=toolkit.version, architectures=gpus, quick=quick)


def _obstacles(machine: Machine, toolkit: Toolkit | None, gpus: tuple[int, ...]) -> Iterator[str]:
    """Why this compile would fail, minutes into the build or at the first token."""
    if not machine.is_linux:
        yield "aidemo compiles only on Linux. Download a wheel and pass it with --wheel."
        return
    if machine.compiler is None:
        yield "There is no C++ compiler. Run: apt install build-essential"
    if machine.memory_bytes < GIB:
        yield "Compiling needs 1 GiB of free memory. Stop other notebooks' kernels."
    if machine.temp_bytes < 3 * GIB:
        yield "Compiling needs 3 GiB of free disk. Point TMPDIR at a larger disk."
    if toolkit:
        for fault in _faults(toolkit, machine, gpus):
            yield f"The CUDA {dotted(toolkit.version)} toolkit {fault}"
    elif gpus:
        packages = ["cuda-nvcc-impl", "cuda-driver-dev", *dict.fromkeys(PARTS.values())]
        packages += [f"cuda-version={dotted(machine.driver)}"] if machine.driver else []
        yield f"There is no CUDA toolkit. Run: conda install -c conda-forge {' '.join(packages)}"


def _faults(toolkit: Toolkit, machine: Machine, targets: tuple[int, ...]) -> Iterator[str]:
    if toolkit.missing:
        packages = " ".join(dict.fromkeys(PARTS[part] for part in toolkit.missing))
        yield f"lacks {', '.join(toolkit.missing)}. Install {packages}, or change CUDA_HOME."
    # Machine code from any 12.x toolkit runs on any 12.x driver, so only the major must fit.
    if machine.driver and toolkit.version[0] > machine.driver[0]:
        yield f"is newer than the driver. Point CUDA_HOME at a CUDA {machine.driver[0]} toolkit."
    for each in targets:
        if each not in toolkit.architectures:
            known = ", ".join(map(str, sorted(toolkit.architectures)))
            age = "an older" if each < min(toolkit.architectures, default=0) else "a newer"
            fix = f"Point CUDA_HOME at {age} toolkit."
            yield f"cannot compile for architecture {each}, only for {known}. {fix}"
    family, _, version = (machine.compiler or "").partition(" ")
    if family == "gcc" and toolkit.newest_gcc and release(version)[0] > toolkit.newest_gcc:
        older = f"g++-{toolkit.newest_gcc}"
        yield f"refuses gcc {version}. Run: apt install {older} && export CUDAHOSTCXX={older}"


def _nvidia_package(name: str, major: int) -> str:
    """NVIDIA put the CUDA version in its packages' names until CUDA 13."""
    return f"nvidia-{name}-cu{major}" if major < 13 else f"nvidia-{name}=={major}.*"


def _compile_steps(
    machine: Machine, recipe: Recipe, toolkit: Toolkit | None, jobs: int | None, folder: str
) -> tuple[Step, ...]:
    jobs = jobs or max(1, min(machine.cpus, machine.memory_bytes // BYTES_PER_JOB))
    flags = [*recipe.flags, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={machine.package}/lean.cmake"]
    if toolkit:
        flags.append(f"-DCUDAToolkit_ROOT={toolkit.root}")
        flags.append(f"-DCMAKE_CUDA_COMPILER={toolkit.root}/bin/nvcc")
        if toolkit.libcuda and "/stubs/" not in toolkit.libcuda:
            flags.append(f"-DCUDA_cuda_driver_LIBRARY={toolkit.libcuda}")
    # CMAKE_ARGS is split as a shell would, but a semicolon in it needs no quotes.
    flags = [shlex.quote(flag) if set(flag) & set(" '\"\\") else flag for flag in flags]
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), "CMAKE_ARGS": " ".join(flags)}
    steps = []
    if toolkit and not toolkit.has_nvml:  # without it, the build fails two minutes in
        major = toolkit.version[0]
        target = f"{machine.cache}/nvml{major}"
        fetch = ("install", "--no-deps", "--upgrade", "--target", target)
        steps.append(Step("Fetching nvml.h", (*fetch, _nvidia_package("nvml-dev", major))))
        env["CPATH"] = f"{target}/nvidia/{'nvml_dev' if major < 13 else f'cu{major}'}/include"
    # pip's cache does not know about CMAKE_ARGS: it would hand back an earlier CPU wheel.
    options = ("--verbose", "--no-deps", "--no-cache-dir", "--no-binary", ENGINE)
    command = ("wheel", *options, "--wheel-dir", folder, str(supported_engine()))
    return (*steps, Step(f"Compiling llama.cpp, {jobs} at a time", command, env))
