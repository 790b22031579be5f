"""Measure one model. This runs in a child process, so the memory that it finds is this model's."""

import pickle
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from aidemo.compare.quality import Quality
from aidemo.compare.tokens import scored_per_window
from aidemo.loading import load
from aidemo.machine.resources import gpus
from aidemo.runtime.logits import LlamaLogits, Logits, TransformersLogits

PREFILL_TOKENS, DECODE_TOKENS = 128, 16


@dataclass
class Trial:
    """One model's work. The child process reads it from a file and writes it back filled in."""

    path: Path
    is_reference: bool
    reference_logits: Path
    vocabulary_size: int
    repeats: int
    trust_remote_code: bool
    quality: Quality = field(default_factory=Quality)
    cost: dict[str, Any] = field(default_factory=dict)  # a Result's speed and memory


def measure(file: str) -> None:
    trial, windows = pickle.loads(Path(file).read_bytes())
    free_before, start = sum(gpu.free_bytes for gpu in gpus()), time.perf_counter()
    engine: Logits  # loaded by `load`, so that its speed is the one that a user would get
    if trial.path.is_dir():
        pipeline = load(trial.path, trust_remote_code=trial.trust_remote_code)
        engine = TransformersLogits(pipeline.model)
    else:
        engine = LlamaLogits(load(trial.path, n_ctx=windows.shape[1], n_batch=windows.shape[1]))
    if not trial.cost:
        trial.cost = {"load_s": time.perf_counter() - start}
        trial.cost |= {"engine": engine.name, "device": engine.device}
        trial.cost |= _speeds(engine, windows[0].tolist(), trial.repeats)
        # Before scoring, whose logits for hundreds of tokens at once no chat would need.
        trial.cost["peak_memory_bytes"] = peak_memory()
        if engine.on_gpu and free_before:
            free_now = sum(gpu.free_bytes for gpu in gpus())
            trial.cost["gpu_memory_bytes"] = max(free_before - free_now, 0)
    _score(engine, windows, trial)
    Path(file).write_bytes(pickle.dumps(trial))


def _speeds(engine: Logits, ids: list[int], repeats: int) -> dict[str, float]:
    """Every model is fed the same ids, so neither sampling nor an early stop affects its speed."""
    ids = ids[: PREFILL_TOKENS + DECODE_TOKENS]
    prompt, reply = ids[:-DECODE_TOKENS], ids[-DECODE_TOKENS:]
    # Untimed: the first calls read weights from the disk, allocate buffers and compile kernels.
    engine.read(prompt)
    engine.read(reply[:1])
    if not repeats:
        return {}
    prefill, decode = [], []
    for _ in range(repeats):
        engine.reset()
        start = time.perf_counter()
        engine.read(prompt)
        middle = time.perf_counter()
        for token in reply:
            engine.read([token])
        decode.append(len(reply) / (time.perf_counter() - middle))
        prefill.append(len(prompt) / (middle - start))
    speeds = {"prefill_tokens_per_s": fmean(prefill), "prefill_sd": stdev(prefill)}
    return speeds | {"decode_tokens_per_s": fmean(decode), "decode_sd": stdev(decode)}


def _score(engine: Logits, windows: np.ndarray, trial: Trial) -> None:
    """The reference writes its logits to a file; the others read them back a row at a time."""
    scored = scored_per_window(windows.shape[1])
    with trial.reference_logits.open("wb" if trial.is_reference else "rb") as file:
        for number, window in enumerate(windows, 1):
            engine.reset()
            # The last row would predict a token outside the window.
            rows = engine.read(window.tolist(), keep=scored + 1)[:-1, : trial.vocabulary_size]
            if not np.isfinite(rows).all():
                raise ValueError("Its logits are not finite. `aidemo doctor --run` looks for why.")
            for logits, next_token in zip(rows, window[-scored:], strict=True):
                reference = logits
                if trial.is_reference:
                    file.write(logits.tobytes())
                else:
                    reference = np.frombuffer(file.read(logits.nbytes), dtype=np.float32)
                trial.quality.add(logits, reference, next_token)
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
