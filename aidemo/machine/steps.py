"""Run a pip command that a learner could type, and name a failure's cause and fix from its log."""

import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from aidemo.machine.platforms import home
from aidemo.machine.resources import MIB, text_of
from aidemo.wording import printable

# GitHub often trickles instead of failing. Under 200 kB a second, compiling is sooner done.
PATIENCE_S, LEAST_BYTES = 15, 3 * MIB
CONFLICT = "pip found no versions that fit together. Use a fresh environment."
GPU_FULL = "the GPU's memory is full. Stop other notebooks' kernels, then try again."
# The first match wins, so the specific come before the general. \1 is the pattern's group.
_KNOWN = {
    r"No space left|Disk quota": "the disk is full. Free 3 GB, or move TMPDIR and AIDEMO_HOME.",
    r"\bKilled\b|died due to signal 9|virtual memory exhausted|cc1plus: out of memory": (
        "the compiler ran out of memory. Stop other kernels, or run again with --jobs 1."
    ),
    r"CUDA error: out of memory|cudaMalloc failed: out of memory": GPU_FULL,
    r"gpu architecture '(\w+)'": r"nvcc cannot compile for \1. Point CUDA_HOME at another toolkit.",
    r"unsupported GNU version": "g++ is too new for nvcc. Name an older one in CUDAHOSTCXX.",
    r"fatal error: ([\w/.]+): No such": r"the header \1 is missing. Install its -dev package.",
    r"CUDA::cuda_driver.*\s+.*not found|cannot find -lcuda\b": (
        "the toolkit has no libcuda.so to link against. Install its cuda-driver-dev package."
    ),
    r"libgomp\.so\.1.*not found": "OpenMP is missing. Run: conda install -c conda-forge libgomp",
    r"No CMAKE_C(?:XX)?_COMPILER could be found|CMAKE_C(?:XX)?_COMPILER not set"
    r"|Could not find (?:the )?compiler|is not able to compile a simple test": (
        "there is no working C++ compiler. Check CC and CXX, or run: apt install build-essential"
    ),
    r"Toolkit not found|No CMAKE_CUDA_COMPILER": "CMake found no CUDA toolkit. Set CUDA_HOME.",
    r"PTX was compiled with an unsupported toolchain|driver version is insufficient": (
        "it was built with a newer CUDA than the driver runs. Use an older toolkit or wheel."
    ),
    r"no kernel image|no device code": "it holds no code for this GPU. Run: aidemo install --build",
    r"Illegal instruction": "it was built for another CPU. Run: aidemo install --build",
    r"`(GLIBC(?:XX)?_[\d.]+)' not found": r"this system lacks \1. Run: aidemo install --build",
    r"externally-managed": "this Python is the system's. Make your own: python -m venv .venv",
    r"No module named pip": "this Python has no pip. Run: python -m ensurepip",
    r"ResolutionImpossible": CONFLICT,
    r"timed out|Connection(?:Reset)?Error|NewConnectionError|ProxyError|SSLError|too slow": (
        "the server is out of reach or too slow. Check the network (Kaggle: switch Internet on)."
    ),
    r"No matching distribution found for (\S+)": r"pip found no \1. Check network and pip's index.",
}


class InstallError(RuntimeError):
    """An install that failed, with its cause and fix."""


class ConflictError(InstallError):
    """No versions fit together, so fewer limits might help."""


@dataclass(frozen=True)
class Step:
    title: str
    pip: tuple[str, ...]  # what follows `python -m pip`
    env: dict[str, str] = field(default_factory=dict)
    impatient: bool = False  # a download that is given up when it crawls

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        words = []
        for word in self.pip:
            if re.search(r'["$`!]', word):
                words.append(shlex.quote(word))
            else:  # Double quotes suit Windows too, where commands are planned without settings.
                words.append(word if re.fullmatch(r"[\w./:=@+-]+", word) else f'"{word}"')
        return " \\\n  ".join([*settings, " ".join(["python -m pip", *words])])


def run(step: Step) -> None:
    """Run a step. A failure names its cause, and its log is kept."""
    print(f"{step.title} ...", flush=True)
    logs = home() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(".log", time.strftime(f"%Y%m%d-%H%M%S-{step.pip[0]}-"), logs)
    log = Path(name)
    # A folder of its own shows how much pip has downloaded, and is removed even after Ctrl-C.
    with open(handle, "wb") as output, tempfile.TemporaryDirectory() as temp:
        env = os.environ | step.env | {"TMPDIR": temp, "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, "-m", "pip", *step.pip, "--no-input"]
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
        try:
            _watch(process, log, Path(temp) if step.impatient else None)
            if process.poll() is None:
                output.write(b"\nGiven up: the download is too slow.\n")
        finally:
            if process.poll() is None and sys.platform != "win32":
                os.killpg(process.pid, signal.SIGKILL)  # or its compilers would outlive Ctrl-C
            process.kill()
            process.wait()
    if process.returncode:
        cause = explain(text_of(log)) or first_error(text_of(log))
        kind = ConflictError if cause == CONFLICT else InstallError
        raise kind(f"{step.title} failed: {cause}\nThe whole log is in {log}")


def _watch(process: subprocess.Popen[bytes], log: Path, downloads: Path | None) -> None:
    """Show progress until the process ends, or its download crawls."""
    size = 0
    for seconds in itertools.count(PATIENCE_S, PATIENCE_S):
        with suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE_S)
            break
        before, size = size, 0
        with suppress(OSError):  # pip removes files while they are counted
            size = sum(w.stat().st_size for w in downloads.rglob("*.whl")) if downloads else 0
        if downloads and abs(size - before) < LEAST_BYTES:
            break
        done = f"downloaded {size // MIB} MiB" if size else "working"
        if compiled := re.findall(r"\[(\d+)/(\d+)\] ", text_of(log)):  # as ninja counts
            done = "compiled {} of {} files".format(*compiled[-1])
        print(f"\r  {seconds // 60}:{seconds % 60:02} {done:<40}", end="", flush=True)
    if seconds > PATIENCE_S:
        print()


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
