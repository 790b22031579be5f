"""Read a build log, a pip log or a crash, and name the cause and its fix."""

import re

from aidemo.wording import printable

CONFLICT = "pip found no versions that fit together. Use a fresh environment."
GPU_FULL = "the GPU's memory is full. Stop other notebooks' kernels, then try again."

# The first match wins, so the specific come before the general. \1 is the pattern's group.
_KNOWN = {
    r"No space left on device|Disk quota exceeded": (
        "the disk is full. Free 3 GB, or point TMPDIR and AIDEMO_HOME at a larger disk."
    ),
    r"\bKilled\b|died due to signal 9|virtual memory exhausted|cc1plus: out of memory": (
        "the compiler ran out of memory. Stop other kernels, or run again with --jobs 1."
    ),
    r"CUDA error: out of memory|cudaMalloc failed: out of memory": GPU_FULL,
    r"Unsupported gpu architecture '(\w+)'": (
        r"this CUDA toolkit cannot compile for \1. Point CUDA_HOME at a toolkit that can."
    ),
    r"unsupported GNU version|gcc versions later than": (
        "g++ is too new for this CUDA toolkit. Install an older one and name it in CUDAHOSTCXX."
    ),
    r"fatal error: ([\w/.]+): No such file": (
        r"the header \1 is missing. Install the toolkit's or the compiler's development files."
    ),
    r"CUDA::cuda_driver.*\s+.*not found|cannot find -lcuda\b": (
        "the toolkit has no libcuda.so to link against. Install its cuda-driver-dev package."
    ),
    r"libgomp\.so\.1.*not found": (
        "conda's linker misses OpenMP. Run: conda install -c conda-forge libgomp"
    ),
    r"No CMAKE_C(?:XX)?_COMPILER could be found|CMAKE_C(?:XX)?_COMPILER not set"
    r"|Could not find (?:the )?compiler|is not able to compile a simple test": (
        "there is no working C++ compiler. Check CC and CXX, or run: apt install build-essential"
    ),
    r"CUDA Toolkit not found|No CMAKE_CUDA_COMPILER could be found": (
        "CMake found no complete CUDA toolkit. Point CUDA_HOME at one."
    ),
    r"PTX was compiled with an unsupported toolchain|driver version is insufficient": (
        "it was built with a newer CUDA than the driver runs. Use an older toolkit or wheel."
    ),
    r"no kernel image is available|has no device code compatible": (
        "it holds no code for this GPU. Run: aidemo install --build"
    ),
    r"Illegal instruction": "it was built for another CPU. Run: aidemo install --build",
    r"version `(GLIBC(?:XX)?_[\d.]+)' not found": (
        r"it needs \1, which this system's libraries lack. Run: aidemo install --build"
    ),
    r"externally-managed-environment": (
        "this Python belongs to the system. Make an environment first: python -m venv .venv"
    ),
    r"No module named pip": "this Python has no pip. Run: python -m ensurepip",
    r"ResolutionImpossible": CONFLICT,
    r"timed out|Connection(?:Reset)?Error|NewConnectionError|ProxyError|SSLError|too slow": (
        "the server is out of reach or too slow. Check the network (Kaggle: switch Internet on)."
    ),
    r"No matching distribution found for (\S+)": (
        r"pip found no \1 for this machine. Check the network and pip's index."
    ),
}


def explain(log: str) -> str | None:
    log = log[max(log.find("FAILED: "), 0) :]  # before ninja's first failure, all went well
    for pattern, explanation in _KNOWN.items():
        if found := re.search(pattern, log):
            return found.expand(explanation)
    return None


def first_error(log: str) -> str:
    """For a failure that is not known: the first error is the cause, later ones its echoes."""
    found = re.search(r"^.*\berror\b[: ].*$", log, re.MULTILINE | re.IGNORECASE)
    line = found[0] if found else log.strip().rpartition("\n")[2]
    return printable(line.strip())[:300]
