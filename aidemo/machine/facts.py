"""Gather all that an install plan depends on, down to the wheels kept here, into one `Machine`."""

import hashlib
import json
import os
import platform
import shutil
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from aidemo.machine import resources
from aidemo.machine.engine import EngineState, probe
from aidemo.machine.extras import release, supported_engine
from aidemo.machine.platforms import home, platform_name
from aidemo.machine.resources import GIB, Gpu, output_of
from aidemo.machine.toolkits import Toolkit, find_toolkits, has_old_conda, runtime_majors


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class Recipe:
    """What a built wheel depends on, apart from the version in its file name. Python's version
    is not here: the library is loaded through ctypes, so one wheel serves them all."""

    system: str  # "linux-x86_64"
    glibc: tuple[int, ...]
    compiler: str
    cpu_features: tuple[str, ...]  # the instruction sets that it may use
    flags: tuple[str, ...]
    cuda: tuple[int, int] | None = None
    architectures: tuple[int, ...] = ()
    quick: bool = False

    @property
    def lacks_images(self) -> bool:
        """This flag, which older recipes have, leaves out the mtmd library."""
        return "-DLLAVA_BUILD=OFF" in self.flags

    @property
    def key(self) -> str:
        """A folder name such as cuda13.0-sm75-1a2b3c4d."""
        words = [f"cuda{self.cuda[0]}.{self.cuda[1]}"] if self.cuda else ["cpu"]
        words += [f"sm{each}" for each in self.architectures] + (["quick"] if self.quick else [])
        digest = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()
        return "-".join([*words, digest[:8]])


@dataclass(frozen=True)
class Kept:
    path: str
    recipe: Recipe


@dataclass(frozen=True)
class Machine:
    platform: str
    system: str  # "linux-x86_64", "darwin-arm64", "windows-amd64"
    python: str
    glibc: tuple[int, ...]
    cpus: int
    cpu_features: tuple[str, ...]
    memory_bytes: int  # available now
    disk_bytes: int  # free, where the cache is
    temp_bytes: int  # free, where pip compiles
    gpus: tuple[Gpu, ...]
    driver: tuple[int, int] | None  # the newest CUDA that the driver runs
    toolkits: tuple[Toolkit, ...]
    cuda_runtimes: tuple[int, ...]  # major versions whose cudart and cuBLAS are here
    compiler: str | None  # "gcc 12.2.0"
    engine: EngineState
    kept: tuple[Kept, ...]
    cache: str
    wheel_folder: str
    package: str  # the folder of aidemo.machine, whose lean.cmake a build names
    has_old_conda: bool = False  # its libstdc++ cannot load the official CUDA wheels

    @property
    def is_linux(self) -> bool:
        return self.system.startswith("linux")

    def __str__(self) -> str:
        gpus = [
            f"{gpu.name} (capability {dotted(gpu.capability)}, "
            f"{gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free)"
            for gpu in self.gpus
        ]
        toolkits = [
            f"CUDA {dotted(each.version)}"
            + (f" (lacks {', '.join(each.missing)})" if each.missing else "")
            for each in self.toolkits
        ]
        rows = {
            "Platform": f"{self.platform}, {self.system}, Python {self.python}",
            "CPUs": f"{self.cpus} usable",
            "Memory": f"{self.memory_bytes / GIB:.1f} GiB available",
            "Disk": f"{self.disk_bytes / GIB:.1f} GiB free",
            "NVIDIA GPUs": "; ".join(gpus),
            "Driver": self.driver and f"runs up to CUDA {dotted(self.driver)}",
            "Toolkits": "; ".join(toolkits),
            "Compiler": self.compiler,
            "llama-cpp-python": self.engine,
        }
        return "\n".join(f"{name:<18}{value or 'none'}" for name, value in rows.items())

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has only lists, and versions are compared as tuples."""
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}


def read_machine(path: Path) -> Machine:
    """A machine described in a file, as `aidemo env --json` prints it."""
    fields = json.loads(path.read_bytes(), object_hook=_with_tuples)
    fields["gpus"] = tuple(Gpu(**each) for each in fields["gpus"])
    fields["toolkits"] = tuple(Toolkit(**each) for each in fields["toolkits"])
    fields["engine"] = EngineState(**fields["engine"])
    fields["kept"] = tuple(Kept(each["path"], Recipe(**each["recipe"])) for each in fields["kept"])
    return Machine(**fields)


def describe() -> Machine:
    """This machine, now. It works when llama-cpp-python is missing or crashes."""
    return Machine(
        platform=platform_name(),
        system=f"{platform.system()}-{platform.machine()}".lower(),
        python=platform.python_version(),
        glibc=release(platform.libc_ver()[1])[:2],
        cpus=resources.usable_cpus(),
        cpu_features=resources.cpu_features(),
        memory_bytes=resources.available_memory(),
        disk_bytes=shutil.disk_usage(_nearest_existing(home())).free,
        temp_bytes=shutil.disk_usage(tempfile.gettempdir()).free,
        gpus=tuple(resources.gpus()),
        driver=resources.driver_cuda(),
        toolkits=tuple(find_toolkits()),
        cuda_runtimes=tuple(runtime_majors()),
        compiler=_compiler(),
        engine=probe(),
        kept=tuple(kept_wheels()),
        cache=str(home()),
        wheel_folder=str(wheel_folder()),
        package=str(Path(__file__).parent),
        has_old_conda=has_old_conda(),
    )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _compiler() -> str | None:
    command = (os.environ.get("CUDAHOSTCXX") or os.environ.get("CXX") or "c++").split()
    version = output_of(*command, "-dumpfullversion", "-dumpversion").strip()
    family = "clang" if "clang" in output_of(*command, "--version") else "gcc"
    return f"{family} {version}" if version else None


def _wheel_places() -> list[Path]:
    chosen = os.environ.get("AIDEMO_WHEELS")
    return ([Path(chosen).expanduser().absolute()] if chosen else []) + [home() / "wheels"]


def wheel_folder() -> Path:
    """Where a new wheel goes: AIDEMO_WHEELS, unless that is read-only, as a Kaggle dataset is."""
    places = _wheel_places()
    existing = _nearest_existing(places[0])
    return places[0] if existing.is_dir() and os.access(existing, os.W_OK) else places[-1]


def newest_wheel(folder: Path) -> Path | None:
    versions = {wheel: wheel.name.split("-")[1] for wheel in folder.glob("llama_cpp_python-*.whl")}
    supported = [wheel for wheel in versions if supported_engine().accepts(versions[wheel])]
    return max(supported, key=lambda wheel: release(versions[wheel]), default=None)


def keep_wheel(folder: Path, recipe: Recipe) -> None:
    """The recipe is written after the wheel, so a folder that has one has a whole wheel."""
    partial = folder / "recipe.partial"
    partial.write_text(json.dumps(asdict(recipe), indent=1), encoding="utf-8")
    partial.replace(folder / "recipe.json")


def kept_wheels() -> list[Kept]:
    """The kept wheels, newest version first."""
    kept = []
    for place in _wheel_places():
        # An upload adds or drops a folder level, depending on what was zipped.
        for path in (p for depth in range(3) for p in place.glob("*/" * depth + "recipe.json")):
            with suppress(OSError, ValueError, TypeError):  # not ours, or damaged
                recipe = Recipe(**json.loads(path.read_bytes(), object_hook=_with_tuples))
                if wheel := newest_wheel(path.parent):
                    kept.append(Kept(str(wheel), recipe))
    return sorted(kept, key=lambda each: release(Path(each.path).name.split("-")[1]), reverse=True)
