"""Measure one model. This runs in a child process, so the memory that it finds is this model's."""

import pickle
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from aidemo.compare.engines import Engine, open_engine
from aidemo.compare.quality import Quality
from aidemo.compare.tokens import scored_per_window
from aidemo.machine.resources import gpus

PREFILL_TOKENS, DECODE_TOKENS = 128, 16


@dataclass
class Cost:
    """What it takes to run a model."""

    engine: str
    device: str
    load_s: float
    peak_memory: int | None = None
    gpu_memory: int | None = None
    prefill: list[float] = field(default_factory=list)  # tokens/s in each repeat
    decode: list[float] = field(default_factory=list)


@dataclass
class Job:
    """One model's work. The child process reads it from a file and writes it back filled in."""

    path: Path
    is_reference: bool
    reference_logits: Path
    vocabulary_size: int
    repeats: int
    trust_remote_code: bool
    quality: Quality = field(default_factory=Quality)
    cost: Cost | None = None


def measure(job_file: str) -> None:
    job, windows = pickle.loads(Path(job_file).read_bytes())
    free_before, start = _free_gpu_memory(), time.perf_counter()
    engine = open_engine(job.path, windows.shape[1], job.trust_remote_code)
    if job.cost is None:
        job.cost = Cost(engine.name, engine.device, time.perf_counter() - start)
        _time_engine(engine, windows[0].tolist(), job.repeats, job.cost)
        # Before scoring, whose logits for hundreds of tokens at once no chat would need.
        job.cost.peak_memory = peak_memory()
        if engine.on_gpu and free_before:
            job.cost.gpu_memory = max(free_before - _free_gpu_memory(), 0)
    _score(engine, windows, job)
    Path(job_file).write_bytes(pickle.dumps(job))


def _time_engine(engine: Engine, ids: list[int], repeats: int, cost: Cost) -> None:
    """Every model is fed the same ids, so neither sampling nor an early stop affects its speed."""
    ids = ids[: PREFILL_TOKENS + DECODE_TOKENS]
    prompt, reply = ids[:-DECODE_TOKENS], ids[-DECODE_TOKENS:]
    # Untimed: the first calls read weights from the disk, allocate buffers and compile kernels.
    engine.read(prompt)
    engine.read(reply[:1])
    for _ in range(repeats):
        engine.reset()
        start = time.perf_counter()
        engine.read(prompt)
        middle = time.perf_counter()
        for token in reply:
            engine.read([token])
        cost.decode.append(len(reply) / (time.perf_counter() - middle))
        cost.prefill.append(len(prompt) / (middle - start))


def _score(engine: Engine, windows: np.ndarray, job: Job) -> None:
    """The reference writes its logits to a file; the others read them back a row at a time."""
    with job.reference_logits.open("wb" if job.is_reference else "rb") as file:
        for logits, next_token in _predictions(engine, windows):
            logits = reference = logits[: job.vocabulary_size]
            if not np.isfinite(logits).all():
                raise ValueError("Its logits are not finite. `aidemo doctor --run` looks for why.")
            if job.is_reference:
                file.write(logits.tobytes())
            else:
                reference = np.frombuffer(file.read(logits.nbytes), dtype=np.float32)
            job.quality.add(logits, reference, next_token)


def _predictions(engine: Engine, windows: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    scored = scored_per_window(windows.shape[1])
    for number, window in enumerate(windows, 1):
        engine.reset()
        # The last row would predict a token outside the window.
        logits = engine.read(window.tolist(), keep=scored + 1)[:-1]
        yield from zip(logits, window[-scored:], strict=True)
        print(f"\n[{number}/{len(windows)}]")


def peak_memory() -> int | None:
    """The most RAM that this process has held, mapped model files included. None on Windows."""
    if sys.platform == "linux":
        # getrusage() would start from the peak of the parent, which may be a large notebook.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def _free_gpu_memory() -> int:
    return sum(gpu.free_bytes for gpu in gpus())
