"""Find CUDA toolkits, to compile with, and the CUDA and C++ libraries to run with."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from aidemo.machine.resources import output_of, text_of

# Each file that llama.cpp's build needs, and the conda-forge package that holds it.
PARTS = {
    "cuda_runtime.h": "cuda-cudart-dev",
    "libcudart.so": "cuda-cudart-dev",
    "cublas_v2.h": "libcublas-dev",
    "libcublas.so": "libcublas-dev",
}


@dataclass(frozen=True)
class Toolkit:
    root: str
    version: tuple[int, int]
    architectures: tuple[int, ...]  # the GPUs that its nvcc can compile for
    newest_gcc: int | None = None
    missing: tuple[str, ...] = ()  # keys of PARTS
    has_nvml: bool = True
    libcuda: str | None = None  # the driver library, or its stub, to link against


def _roots() -> list[Path]:
    """Where toolkits may be, the user's own choice first."""
    named = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    compilers = [os.environ.get("CUDACXX"), shutil.which("nvcc")]
    roots = [Path(root) for root in named if root]
    roots += [Path(nvcc).resolve().parent.parent for nvcc in compilers if nvcc]
    roots += [Path(sys.prefix), *sorted(Path("/usr/local").glob("cuda*"), reverse=True)]
    return list(dict.fromkeys(root.resolve() for root in roots))


def _folders(root: Path) -> list[Path]:
    """Header and library folders, as NVIDIA's installer, conda and Debian lay them out."""
    layouts = ("include", "lib64", "lib", "lib/*-linux-gnu", "targets/*/include", "targets/*/lib")
    return [folder for layout in layouts for folder in root.glob(layout)]


def _find(name: str, folders: list[Path]) -> Path | None:
    return next((folder / name for folder in folders if os.path.exists(folder / name)), None)


def read_toolkit(root: Path) -> Toolkit | None:
    nvcc, folders = root / "bin" / "nvcc", _folders(root)
    version = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    if not version:
        return None
    config = _find("crt/host_config.h", folders)
    newest_gcc = re.search(r"#if __GNUC__ > (\d+)", text_of(config)) if config else None
    # Kaggle's toolkit has no stub, and its driver is in a folder that CMake does not search.
    system = [*_folders(Path("/usr/local/nvidia")), *_folders(Path("/usr"))]
    libcuda = _find("stubs/libcuda.so", folders) or _find("libcuda.so", system)
    return Toolkit(
        root=str(root),
        version=(int(version[1]), int(version[2])),
        architectures=tuple(map(int, re.findall(r"_(\d+)", output_of(nvcc, "--list-gpu-arch")))),
        newest_gcc=int(newest_gcc[1]) if newest_gcc else None,
        missing=tuple(name for name in PARTS if not _find(name, folders)),
        has_nvml=bool(_find("nvml.h", folders)),
        libcuda=str(libcuda) if libcuda else None,
    )


def find_toolkits() -> list[Toolkit]:
    found = [toolkit for root in _roots() if (toolkit := read_toolkit(root))]
    # An nvcc with nothing around it is usually a script that starts another of these.
    return [toolkit for toolkit in found if len(toolkit.missing) < len(PARTS)] or found


def find_library(name: str) -> Path | None:
    """A CUDA library such as libcublas.so.13, in pip's nvidia-* packages or in a toolkit."""
    # torch's copies come first: one process can hold only one library of each name.
    folders = [lib for entry in sys.path for lib in Path(entry).glob("nvidia/*/lib")]
    folders += [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    folders += [folder for root in (*_roots(), Path("/usr")) for folder in _folders(root)]
    return _find(name, folders)


def runtime_majors() -> list[int]:
    """The CUDA major versions whose cudart and cuBLAS are both here. No wheel bundles them."""
    cudart = {11: "libcudart.so.11.0", 12: "libcudart.so.12", 13: "libcudart.so.13"}
    return [n for n in cudart if find_library(cudart[n]) and find_library(f"libcublas.so.{n}")]


def conda_libstdcxx() -> Path | None:
    """A process holds one C++ library. A kernel under conda has loaded this before any cell."""
    path = Path(sys.base_prefix, "lib", "libstdc++.so.6")
    return path if path.is_file() else None


def has_old_conda() -> bool:
    """Whether a kernel here lacks what the official CUDA wheels need."""
    path = conda_libstdcxx()
    return path is not None and b"GLIBCXX_3.4.30\0" not in path.read_bytes()


def conda_too_old() -> str:
    cure = f"conda install -y -p {shlex.quote(sys.base_prefix)} -c conda-forge 'libstdcxx-ng>=14'"
    return f"conda's libstdc++ is too old for CUDA. Run this, then restart the kernel:\n  {cure}"
