"""The CPUs, memory and GPUs that this process may really use.

`os.cpu_count()` and /proc/meminfo describe the host. A container gets a share of it, which its
control group (cgroup) states.
"""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from aidemo.wording import size

PROC = Path("/proc")
CGROUP = Path("/sys/fs/cgroup")
MIB, GIB = 2**20, 2**30
_INSTRUCTIONS = r"s?sse\w*|avx\w*|amx\w*|fma|f16c|bmi\d|gfni|asimd\w*|sve\w*|sme\w*|i8mm|bf16"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]  # (7, 5) for a T4
    total_bytes: int
    free_bytes: int

    @property
    def architecture(self) -> int:
        """The capability as CMake and nvcc write it: 75."""
        return self.capability[0] * 10 + self.capability[1]


def output_of(*command: str | Path) -> str:
    """What a program prints, or "" if it is missing, fails or hangs."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""


def text_of(path: Path) -> str:
    """A system file's text, or "" where this system has no such file."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _number(text: str, label: str = "") -> int:
    found = re.search(rf"^{label}\s*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _groups(controller: str) -> list[Path]:
    """This process's cgroup folders (version 1 or 2) and their parents: each may set a limit."""
    folders = [CGROUP, CGROUP / controller]
    for line in text_of(PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP / controller if controllers else CGROUP
            group = Path(name.lstrip("/"))
            folders += [root / part for part in (group, *group.parents)]
    return folders


def usable_cpus() -> int:
    """How many threads can run at once. More than this makes llama.cpp many times slower."""
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _groups("cpu"):
        old = " ".join(text_of(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        limit = text_of(group / "cpu.max") or old
        if found := re.match(r"(\d+)\s+(\d+)", limit):  # "max" and -1 mean no limit
            counts.append(int(found[1]) // int(found[2]))
    return max(1, min(counts))


def cpu_features() -> tuple[str, ...]:
    """The instruction sets that compilers use for arithmetic. Only Linux lists them."""
    line = re.search(r"^(?:flags|Features)\s*:(.*)", text_of(PROC / "cpuinfo"), re.MULTILINE)
    names = line[1].split() if line else []
    return tuple(sorted(name for name in names if re.fullmatch(_INSTRUCTIONS, name)))


def available_memory() -> int:
    """Bytes of RAM that can be taken now, counting file caches, which the system gives up."""
    amounts = [_host_memory()]
    for group in _groups("memory"):
        limit = _number(text_of(group / "memory.max") or text_of(group / "memory.limit_in_bytes"))
        used = text_of(group / "memory.current") or text_of(group / "memory.usage_in_bytes")
        stat = text_of(group / "memory.stat")
        kinds = ("active_file", "inactive_file")
        cached = sum(_number(stat, f"total_{kind}") or _number(stat, kind) for kind in kinds)
        if limit:
            amounts.append(min(limit, limit - _number(used) + cached))
    return max(0, min(amounts))


def _host_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, total, available, ...
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2]
    if sys.platform == "darwin":
        stat = output_of("vm_stat")
        pages = sum(_number(stat, f"Pages {kind}:") for kind in ("free", "inactive"))
        return pages * os.sysconf("SC_PAGE_SIZE")
    return _number(text_of(PROC / "meminfo"), "MemAvailable:") * 1024


def _nvidia_smi(query: str) -> list[list[str]]:
    table = output_of("nvidia-smi", query, "--format=csv,noheader,nounits")
    return [line.split(", ") for line in table.splitlines() if ", " in line]


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves visible. Starts no CUDA context."""
    rows = _nvidia_smi("--query-gpu=index,uuid,name,compute_cap,memory.total,memory.free")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        rows = [
            row
            for name in visible.replace(" ", "").split(",")
            for row in rows
            if name == row[0] or (name.startswith("GPU-") and row[1].startswith(name))
        ]
    found = []
    for _, _, name, capability, *memory in rows:
        if digits := re.fullmatch(r"(\d+)\.(\d)", capability):
            # A GPU that shares the CPU's memory reports "[N/A]".
            total, free = (int(m) * MIB if m.isdigit() else available_memory() for m in memory)
            found.append(Gpu(name, (int(digits[1]), int(digits[2])), total, free))
    return found


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver can run. It does not mean that a toolkit is installed."""
    found = re.search(r"CUDA (?:UMD )?Version\s*: (\d+)\.(\d+)", output_of("nvidia-smi"))
    return (int(found[1]), int(found[2])) if found else None


def memory_holders() -> list[str]:
    """The processes that hold the most GPU memory and RAM, a line each, largest first."""
    apps = _nvidia_smi("--query-compute-apps=pid,used_memory")
    on_gpu = [(int(mib) * MIB, pid, "GPU memory") for pid, mib in apps if mib.isdigit()]
    in_ram = [
        (_number(text_of(status), "VmRSS:") * 1024, status.parent.name, "RAM")
        for status in PROC.glob("[0-9]*/status")
    ]
    largest = sorted(on_gpu, reverse=True)[:3] + sorted(in_ram, reverse=True)[:3]
    lines = []
    for held, pid, kind in largest:
        # Only the name is shown: a command line can hold a token.
        name = re.sub(r"[^\w .-]", "", text_of(PROC / pid / "comm")) or "another program"
        if re.search("ipykernel|colab_kernel", text_of(PROC / pid / "cmdline")):
            name = "another notebook's kernel"
        if held >= 200 * MIB:
            who = "this program" if pid == str(os.getpid()) else name
            lines.append(f"{who} (process {pid}) holds {size(held)} of {kind}")
    return lines


def shortage(free_ram: int, free_gpu: int | None) -> str:
    on_gpu = "" if free_gpu is None else f" and {size(free_gpu)} of GPU memory"
    lines = [f"Memory is short: {size(free_ram)} of RAM{on_gpu} free.", *memory_holders()]
    return "\n  ".join(lines)
