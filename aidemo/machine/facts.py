"""Gather everything that an install plan depends on into one record, `Machine`."""

import json
import os
import platform
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from aidemo.machine import resources, wheels
from aidemo.machine.extras import release
from aidemo.machine.platforms import home, platform_name
from aidemo.machine.probe import EngineState, probe
from aidemo.machine.resources import GIB, Gpu, output_of
from aidemo.machine.toolkits import Toolkit, find_toolkits, has_old_conda, runtime_majors


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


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
    kept: tuple[wheels.Kept, ...]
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


def read_machine(path: Path) -> Machine:
    """A machine described in a file, as `aidemo env --json` prints it."""
    fields = json.loads(path.read_bytes(), object_hook=wheels.with_tuples)
    fields["gpus"] = tuple(Gpu(**each) for each in fields["gpus"])
    fields["toolkits"] = tuple(Toolkit(**each) for each in fields["toolkits"])
    fields["engine"] = EngineState(**fields["engine"])
    kept = [(each["path"], wheels.Recipe(**each["recipe"])) for each in fields["kept"]]
    fields["kept"] = tuple(wheels.Kept(*each) for each in kept)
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
        disk_bytes=_free_disk(home()),
        temp_bytes=_free_disk(Path(tempfile.gettempdir())),
        gpus=tuple(resources.gpus()),
        driver=resources.driver_cuda(),
        toolkits=tuple(find_toolkits()),
        cuda_runtimes=tuple(runtime_majors()),
        compiler=_compiler(),
        engine=probe(),
        kept=tuple(wheels.kept_wheels()),
        cache=str(home()),
        wheel_folder=str(wheels.wheel_folder()),
        package=str(Path(__file__).parent),
        has_old_conda=has_old_conda(),
    )


def _free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(f for f in (folder, *folder.parents) if f.exists())).free


def _compiler() -> str | None:
    command = (os.environ.get("CUDAHOSTCXX") or os.environ.get("CXX") or "c++").split()
    version = output_of(*command, "-dumpfullversion", "-dumpversion").strip()
    family = "clang" if "clang" in output_of(*command, "--version") else "gcc"
    return f"{family} {version}" if version else None
