"""Decide how to get the right llama-cpp-python: a pure function from facts to a plan."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from aidemo.machine import toolkits
from aidemo.machine.extras import supported_engine
from aidemo.machine.facts import Machine, dotted
from aidemo.machine.install import recipes
from aidemo.machine.install.steps import Step
from aidemo.machine.probe import EngineState
from aidemo.machine.wheels import Kept, Recipe

OFFICIAL_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
OFFICIAL_GLIBC = (2, 35)  # what its CUDA wheels need
# The CUDA versions that it has wheels for, and the lowest and highest GPU of each major.
OFFICIAL_CUDA = ((11, 8), (12, 1), (12, 2), (12, 3), (12, 4), (12, 5), (13, 0), (13, 2))
NOT_ON_WINDOWS = ((12, 1), (12, 2), (12, 3))
OFFICIAL_GPUS = {11: range(60, 90), 12: range(60, 1000), 13: range(75, 1000)}
NO_GPU = "No GPU is visible. To compile for one, name it: --arch 75 is a T4."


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
    wheel: tuple[str, ...] = (source,)
    if not source.endswith(".whl"):
        wheel = ("--no-index", "--find-links", source, str(supported_engine()))
    return Step("Installing the wheel", ("install", "--force-reinstall", "--no-deps", *wheel))


def fits(machine: Machine) -> bool:
    """Whether the present install is right. A CPU-only one on a GPU machine is not."""
    engine = machine.engine
    offloads = bool(engine.gpus) or not machine.gpus
    return engine.works and offloads and supported_engine().accepts(engine.version)


def slow_start(machine: Machine, engine: EngineState) -> str | None:
    """Why the first reply will be slow, on a GPU that is newer than the build's machine code."""
    for gpu in machine.gpus:
        if engine.gpus and gpu.capability[0] > max(engine.architectures, default=1000) // 10:
            return (
                f"This wheel holds no machine code for the {gpu.name}, so the driver must "
                "translate it, and the first reply can take minutes. Later ones are quick. "
                "For a wheel that needs no translating, run: aidemo install --build"
            )
    return None


def make_plan(machine: Machine, options: Options) -> InstallPlan:
    if options.wheel:
        title = f"Install {options.wheel.name}"
        return InstallPlan((Route(title, str(options.wheel), offloads=bool(machine.gpus)),))
    present = tuple(sorted({gpu.architecture for gpu in machine.gpus}))
    targets = tuple(sorted(set(options.architectures))) or present
    if options.build:
        return _compile_plan(machine, options, targets)
    kept = _kept_wheel(machine, targets)
    if targets != present:  # a wheel for other machines, or for this one once it has a GPU
        if kept and not kept.recipe.lacks_images and (options.quick or not kept.recipe.quick):
            return InstallPlan(notes=(f"Nothing to do: such a wheel is kept at {kept.path}",))
        return _compile_plan(machine, options, targets)
    if fits(machine):
        return InstallPlan(notes=(f"Nothing to do: llama-cpp-python {machine.engine}.",))
    ready = []  # the ways that need no compiler
    if options.official and (official := _official_route(machine, options, targets)):
        ready.append(official)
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
        plan = replace(plan, notes=(*plan.notes, toolkits.conda_too_old()))
    return plan


def _settle_for_cpu(machine: Machine, options: Options, ready: list[Route]) -> InstallPlan:
    """Where CUDA is not to be compiled: a ready CUDA wheel, or else a CPU one."""
    no_gpu = replace(machine, gpus=())
    cpu = make_plan(no_gpu, replace(options, architectures=()))
    advice = "To compile for it, run: aidemo install"
    if not machine.is_linux:
        advice = "On Windows, such a wheel needs NVIDIA's CUDA toolkit, 12.4 or newer."
    notes = () if ready else (f"No ready CUDA wheel fits this GPU. {advice}",)
    optional = fits(no_gpu) and not options.compile_cuda
    return InstallPlan((*ready, *cpu.routes), notes, cpu.obstacles, optional)


def _kept_wheel(machine: Machine, targets: tuple[int, ...]) -> Kept | None:
    """The best kept wheel that runs here: one with images first, then a full build."""
    fitting = [each for each in machine.kept if _runs(each.recipe, machine, targets)]
    return min(fitting, key=lambda k: (k.recipe.lacks_images, k.recipe.quick), default=None)


def _runs(recipe: Recipe, machine: Machine, targets: tuple[int, ...]) -> bool:
    if recipe.system != machine.system or recipe.glibc > machine.glibc:
        return False
    if recipe.cuda is None:
        return not targets and recipe.cpu_features == machine.cpu_features
    if machine.driver and recipe.cuda[0] > machine.driver[0]:
        return False
    has_the_gpus = bool(targets) and set(targets) <= set(recipe.architectures)
    return has_the_gpus and set(recipe.cpu_features) <= set(machine.cpu_features)


def _official_cuda(machine: Machine, targets: tuple[int, ...]) -> tuple[int, int] | None:
    """The newest official CUDA that driver and GPUs run, preferring libraries already here."""
    if machine.system == "linux-x86_64" and machine.glibc >= OFFICIAL_GLIBC:
        offered = list(OFFICIAL_CUDA)
    elif machine.system == "windows-amd64":  # there, the libraries come only with a toolkit
        majors = {toolkit.version[0] for toolkit in machine.toolkits}
        offered = [v for v in OFFICIAL_CUDA if v[0] in majors and v not in NOT_ON_WINDOWS]
    else:
        return None
    for_driver = [v for v in offered if machine.driver and v <= machine.driver]
    for_gpus = [v for v in for_driver if all(gpu in OFFICIAL_GPUS[v[0]] for gpu in targets)]
    return max(for_gpus, key=lambda v: (v[0] in machine.cuda_runtimes, v), default=None)


def _official_route(machine: Machine, options: Options, targets: tuple[int, ...]) -> Route | None:
    cuda = _official_cuda(machine, targets) if targets else None
    if targets and (cuda is None or machine.has_old_conda):
        return None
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
    return Route(f"Install the official {tag} wheel", folder, steps, offloads=bool(cuda))


def _runtime_steps(machine: Machine, cuda: tuple[int, int] | None) -> tuple[Step, ...]:
    if cuda is None or cuda[0] in machine.cuda_runtimes or not machine.is_linux:
        return ()
    packages = [recipes.nvidia_package(name, cuda[0]) for name in ("cuda-runtime", "cublas")]
    return (Step(f"Installing CUDA {cuda[0]}'s libraries", ("install", *packages)),)


def _compile_plan(machine: Machine, options: Options, targets: tuple[int, ...]) -> InstallPlan:
    candidates = machine.toolkits if targets and machine.toolkits else (None,)
    verdicts = {each: tuple(recipes.obstacles(machine, each, targets)) for each in candidates}
    toolkit = min(verdicts, key=lambda each: len(verdicts[each]))
    notes = (NO_GPU,) if machine.is_linux and not targets else ()
    if verdicts[toolkit]:
        return InstallPlan(notes=notes, obstacles=verdicts[toolkit])
    if toolkit:
        recipe = recipes.cuda_recipe(machine, toolkit, targets, options.quick)
        listed = ", ".join(map(str, targets))
        title = f"Compile with CUDA {dotted(toolkit.version)} for architecture {listed}"
        notes = (recipes.QUICK_COSTS,) if options.quick else ()
    else:
        recipe, title = recipes.cpu_recipe(machine), "Compile for this CPU"
    folder = f"{machine.wheel_folder}/{recipe.key}"
    steps = recipes.compile_steps(machine, recipe, toolkit, options.jobs, folder)
    # A CUDA wheel cannot even be imported without a driver, so it must not replace what works.
    here = bool(machine.gpus) and all(gpu.architecture in targets for gpu in machine.gpus)
    route = Route(title, folder, steps, bool(targets), recipe, installs=here or not targets)
    return InstallPlan((route,), notes)
