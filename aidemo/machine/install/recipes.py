"""How to compile llama-cpp-python on a given machine, or why it cannot be. Nothing runs here."""

import shlex
from collections.abc import Iterator

from aidemo.machine.extras import ENGINE, release, supported_engine
from aidemo.machine.facts import Machine, dotted
from aidemo.machine.install.steps import Step
from aidemo.machine.resources import GIB
from aidemo.machine.toolkits import PARTS, Toolkit
from aidemo.machine.wheels import Recipe

BYTES_PER_JOB = 5 * GIB // 4  # no compiler process was seen to pass 1 GB

LEAN_FLAGS = (
    # A wheel cannot hold links, so without these two it holds each library six times.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    "-DCMAKE_INSTALL_LIBDIR=llama_cpp/lib",
    "-DCMAKE_INSTALL_INCLUDEDIR=llama_cpp/include",
)
QUICK_FLAGS = ("-DGGML_CUDA_FA=OFF", "-DGGML_CUDA_FA_QUANTS=f16-f16")
QUICK_COSTS = (
    "The quick build leaves out flash attention: long prompts are slower and take more GPU "
    "memory, and flash_attn=True (which a quantized V cache needs) runs attention on the CPU."
)
# What GGML_NATIVE=OFF assumes on x86: any CPU since 2013. Linux's name, then CMake's.
_BASELINE = {"avx": "AVX", "avx2": "AVX2", "bmi2": "BMI2", "f16c": "F16C", "fma": "FMA"}


def cpu_recipe(machine: Machine) -> Recipe:
    """The CPU does all the work, so the build uses every instruction that this one has."""
    flags = ("-DGGML_NATIVE=ON", *LEAN_FLAGS)
    return Recipe(machine.system, machine.glibc, str(machine.compiler), machine.cpu_features, flags)


def cuda_recipe(machine: Machine, toolkit: Toolkit, gpus: tuple[int, ...], quick: bool) -> Recipe:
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


def obstacles(machine: Machine, toolkit: Toolkit | None, targets: tuple[int, ...]) -> Iterator[str]:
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
        for fault in _faults(toolkit, machine, targets):
            yield f"The CUDA {dotted(toolkit.version)} toolkit {fault}"
    elif targets:
        packages = ["cuda-nvcc-impl", "cuda-driver-dev", *dict.fromkeys(PARTS.values())]
        packages += [f"cuda-version={dotted(machine.driver)}"] if machine.driver else []
        command = f"conda install -c conda-forge {' '.join(packages)}"
        yield f"There is no CUDA toolkit (nvcc). Install one, for example: {command}"


def _faults(toolkit: Toolkit, machine: Machine, targets: tuple[int, ...]) -> Iterator[str]:
    if toolkit.missing:
        packages = " ".join(dict.fromkeys(PARTS[part] for part in toolkit.missing))
        fix = f"Complete it ({packages}), or point CUDA_HOME at a complete one."
        yield f"lacks {', '.join(toolkit.missing)}. {fix}"
    # Machine code from any 12.x toolkit runs on any 12.x driver, so only the major must fit.
    if machine.driver and toolkit.version[0] > machine.driver[0]:
        fix = f"Point CUDA_HOME at a CUDA {machine.driver[0]} toolkit."
        yield f"is newer than the driver, which runs CUDA {dotted(machine.driver)}. {fix}"
    for each in targets:
        if each not in toolkit.architectures:
            known = ", ".join(map(str, sorted(toolkit.architectures)))
            age = "an older" if each < min(toolkit.architectures, default=0) else "a newer"
            fix = f"Point CUDA_HOME at {age} toolkit."
            yield f"cannot compile for architecture {each}, only for {known}. {fix}"
    family, _, version = (machine.compiler or "").partition(" ")
    if family == "gcc" and toolkit.newest_gcc and release(version)[0] > toolkit.newest_gcc:
        older = f"g++-{toolkit.newest_gcc}"
        fix = f"Run: apt install {older} && export CUDAHOSTCXX={older}"
        yield f"does not accept {machine.compiler}. {fix}"


def nvidia_package(name: str, major: int) -> str:
    """NVIDIA put the CUDA version in its packages' names until CUDA 13."""
    return f"nvidia-{name}-cu{major}" if major < 13 else f"nvidia-{name}=={major}.*"


def compile_steps(
    machine: Machine, recipe: Recipe, toolkit: Toolkit | None, jobs: int | None, folder: str
) -> tuple[Step, ...]:
    """The commands that leave a wheel in `folder`."""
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
        steps.append(Step("Fetching nvml.h", (*fetch, nvidia_package("nvml-dev", major))))
        env["CPATH"] = f"{target}/nvidia/{'nvml_dev' if major < 13 else f'cu{major}'}/include"
    # pip's cache does not know about CMAKE_ARGS: it would hand back an earlier CPU wheel.
    options = ("--verbose", "--no-deps", "--no-cache-dir", "--no-binary", ENGINE)
    command = ("wheel", *options, "--wheel-dir", folder, str(supported_engine()))
    return (*steps, Step(f"Compiling llama.cpp, {jobs} at a time", command, env))
