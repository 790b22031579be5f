"""Import llama_cpp, finding the CUDA libraries that it needs and explaining a failure."""

import ctypes
import os
import re
from importlib import import_module
from types import ModuleType

from aidemo.machine import toolkits


def import_llama_cpp() -> ModuleType:
    """`import llama_cpp`, which also works when CUDA's libraries are off the library path."""
    loaded = set()
    while True:
        try:
            return import_module("llama_cpp")
        except ImportError as error:
            cause = f"llama-cpp-python cannot be imported ({error})."
            raise ImportError(f"{cause} Run: aidemo install") from error
        except (RuntimeError, OSError, AttributeError) as error:
            missing = re.search(r"(lib[\w.-]+): cannot open shared object", str(error))
            name = missing[1] if missing else ""
            if not name or name in loaded or not _preload(name):
                raise ImportError(_explain(name, error)) from error
            loaded.add(name)


def has_flash_attention() -> bool:
    """False for a quick CUDA build, where `flash_attn=True` would move attention to the CPU.

    llama.cpp does not report that switch, but it does report the quick build's other one.
    """
    return b"FA_QUANTS = f16-f16 |" not in import_llama_cpp().llama_print_system_info()


def _preload(name: str) -> bool:
    """Load a library by its full path. The system then finds it by name."""
    path = toolkits.find_library(name)
    if path is None:
        return False
    try:
        ctypes.CDLL(str(path))
    except OSError:
        return False
    # This process read the variable when it started; this is for children, such as a server.
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), str(path.parent)]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, dict.fromkeys(folders)))
    return True


def _explain(library: str, error: Exception) -> str:
    if toolkits.conda_libstdcxx() and re.search(r"`(GLIBCXX|CXXABI)_[\d.]+' not found", str(error)):
        return toolkits.conda_too_old()
    if library.startswith("libcuda.so"):
        cause = "is a CUDA build, and this machine has no NVIDIA driver (is a GPU attached?)"
    elif library:
        cause = f"needs {library}, which is not on this machine"
    else:
        cause = f"is installed but does not load ({error})"
    return f"llama-cpp-python {cause}. To get one that fits, run: aidemo install"
