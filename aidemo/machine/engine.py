"""Import llama_cpp, and find out whether it really works by making it add numbers on each device.

That trial runs in a child process: a binary built for another CPU or GPU kills the process
that runs it, and that must not be the notebook's kernel.
"""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from ctypes import c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from aidemo.machine import extras, resources, steps, toolkits

_GPU_TYPES = (1, 2)  # ggml's device types: 0 is the CPU, 3 a helper such as BLAS
# The x86 instruction sets that a build can be tied to, and the two that Linux spells otherwise.
_INSTRUCTIONS = r"\b(AVX\w*|AMX_INT8|BMI2|F16C|FMA) = 1"
_IN_LINUX = {"AVX512": "avx512f", "AVX512_VBMI": "avx512vbmi"}


def import_llama_cpp() -> ModuleType:
    """`import llama_cpp`, which also works when CUDA's libraries are off the library path."""
    loaded = set()
    while True:
        try:
            return import_module("llama_cpp")
        except (ImportError, RuntimeError, OSError, AttributeError) as error:
            missing = re.search(r"(lib[\w.-]+): cannot open shared object", str(error))
            name = missing[1] if missing else ""
            path = toolkits.find_library(name) if name else None
            if path is None or name in loaded:
                raise ImportError(_explain(name, error)) from error
        loaded.add(name)
        with suppress(OSError):  # the next import then fails again, and is explained
            ctypes.CDLL(str(path))  # once it is loaded by its path, the system finds it by name
            # For children, such as a server. This process read the variable when it started.
            folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), str(path.parent)]
            os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, dict.fromkeys(folders)))


def has_flash_attention() -> bool:
    """False for a quick CUDA build, where `flash_attn=True` would move attention to the CPU.

    llama.cpp does not report that switch, but it does report the quick build's other one.
    """
    return b"FA_QUANTS = f16-f16 |" not in import_llama_cpp().llama_print_system_info()


def _explain(library: str, error: Exception) -> str:
    if toolkits.conda_libstdcxx() and re.search(r"`(GLIBCXX|CXXABI)_[\d.]+' not found", str(error)):
        return toolkits.conda_too_old()
    if library.startswith("libcuda.so"):
        cause = "is a CUDA build, and this machine has no NVIDIA driver (is a GPU attached?)"
    elif library:
        cause = f"needs {library}, which is not on this machine"
    else:
        cause = f"cannot be imported ({error})"
    return f"llama-cpp-python {cause}. To get one that fits, run: aidemo install"


@dataclass(frozen=True)
class EngineState:
    version: str | None = None  # None: not installed
    problem: str | None = None  # why it does not run
    gpus: tuple[str, ...] = ()  # the GPUs on which it computed the right answer
    features: str = ""  # llama.cpp's own list of its backends and instruction sets

    @property
    def works(self) -> bool:
        return self.version is not None and self.problem is None

    def __str__(self) -> str:
        if self.version is None:
            return "not installed"
        if self.problem:
            return f"{self.version}, broken: {self.problem}"
        if self.gpus:
            return f"{self.version}, offloads to {', '.join(self.gpus)}"
        if "CUDA" in self.features:
            return f"{self.version}, a CUDA build that finds no usable GPU"
        return f"{self.version}, CPU only"


def probe(unpacked: Path | None = None) -> EngineState:
    """Try the installed llama-cpp-python, or a wheel that was unpacked into a folder."""
    # The child must find what this process finds, such as an aidemo that is only on sys.path.
    folders = [str(each) for each in (unpacked, *sys.path, Path(__file__).parents[2]) if each]
    package = next(iter(metadata.distributions(name=extras.ENGINE, path=folders)), None)
    if package is None:
        return EngineState()
    version = package.version
    env = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    with tempfile.TemporaryDirectory() as empty:  # a crash may leave a core file
        try:
            command = [sys.executable, "-m", __name__]
            done = subprocess.run(command, env=env, cwd=empty, capture_output=True, timeout=300)
        except subprocess.TimeoutExpired:
            return EngineState(version, "it hangs while starting; restart the GPU session")
    if done.returncode:
        log = done.stderr.decode(errors="replace").strip()
        if done.returncode in (-signal.SIGILL, 0xC000001D):  # the second is how Windows says it
            log += "\nIllegal instruction"
        said = f"it crashed with signal {-done.returncode}" if done.returncode < 0 else ""
        return EngineState(version, steps.explain(log) or said or log.rpartition("\n")[2])
    found = json.loads(done.stdout.splitlines()[-1])
    if problem := found.get("problem"):
        return EngineState(version, steps.explain(problem) or problem)
    # Adding numbers may not touch an instruction on which the first real model would crash.
    used, present = re.findall(_INSTRUCTIONS, found["features"]), resources.cpu_features()
    missing = ", ".join(name for name in used if _IN_LINUX.get(name, name.lower()) not in present)
    if present and missing:
        problem = f"it needs {missing}, which this CPU lacks. Run: aidemo install --build"
    return EngineState(version, problem, tuple(found["gpus"]), found["features"])


class _ContextOptions(ctypes.Structure):
    _fields_ = [("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


def _try_devices() -> dict[str, Any]:
    """The child's work. llama-cpp-python has no bindings for these ggml functions."""
    if library := toolkits.conda_libstdcxx():
        ctypes.CDLL(str(library))  # as a notebook's kernel has done
    llama_cpp = import_llama_cpp()
    llama_cpp.llama_backend_init()
    libraries = [llama_cpp.llama_cpp._lib]  # finds its dependencies' functions, except on Windows
    folder = Path(libraries[0]._name).parent
    libraries += [ctypes.CDLL(str(dll)) for dll in folder.glob("ggml*.dll")]

    def ggml(name: str, *arguments: Any, gives: Any = c_void_p) -> Any:
        function = next(lib[f"ggml_{name}"] for lib in libraries if hasattr(lib, f"ggml_{name}"))
        function.restype = gives
        result = function(*arguments)
        return c_void_p(result) if gives is c_void_p else result

    gpus = []
    for index in range(ggml("backend_dev_count", gives=c_size_t)):
        device = ggml("backend_dev_get", c_size_t(index))
        kind = ggml("backend_dev_type", device, gives=c_int)
        name = ggml("backend_dev_description", device, gives=c_char_p).decode()
        if kind in (0, *_GPU_TYPES) and _sum_on(device, ggml) != sum(range(64)):
            raise RuntimeError(f"it computes wrong results on {name}")
        if kind in _GPU_TYPES:
            gpus.append(name)
    return {"gpus": gpus, "features": llama_cpp.llama_print_system_info().decode().strip()}


def _sum_on(device: c_void_p, ggml: Any) -> float:
    """0 + 1 + ... + 63. Seeing a GPU is not enough: the build may hold no kernel for it."""
    backend = ggml("backend_dev_init", device, None)
    context = ggml("init", _ContextOptions(2**20, None, True))
    total = ggml("sum", context, ggml("arange", context, c_float(0), c_float(64), c_float(1)))
    graph = ggml("new_graph", context)
    ggml("build_forward_expand", graph, total)
    ggml("backend_alloc_ctx_tensors", context, backend)
    ggml("backend_graph_compute", backend, graph)
    result = c_float()
    ggml("backend_tensor_get", total, ctypes.byref(result), c_size_t(0), c_size_t(4))
    return result.value


if __name__ == "__main__":
    try:
        print(json.dumps(_try_devices()))
    except (ImportError, RuntimeError) as error:
        print(json.dumps({"problem": str(error)}))
