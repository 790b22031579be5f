"""Measure one model. This runs in a child process, so the memory that it finds is this model's."""

import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from aidemo.compare.quality import score_token
from aidemo.compare.tokens import scored_per_window
from aidemo.loading import load
from aidemo.machine.resources import gpus
from aidemo.runtime.logits import LlamaLogits, Logits, TransformersLogits

PREFILL_TOKENS, DECODE_TOKENS = 128, 16


def measure(
    path: Path, windows: np.ndarray, logits_file: Path, vocabulary: int, repeats: int, trust: bool
) -> tuple[dict[str, Any], list[list[float]]]:
    """A Result's speed and memory, and the scores of each token."""
    free_before, start = sum(gpu.free_bytes for gpu in gpus()), time.perf_counter()
    engine: Logits  # loaded by `load`, so that its speed is the one that a user would get
    if path.is_dir():
        engine = TransformersLogits(load(path, trust_remote_code=trust).model)
    else:
        engine = LlamaLogits(load(path, n_ctx=windows.shape[1], n_batch=windows.shape[1]))
    cost = {"load_s": time.perf_counter() - start, "engine": engine.name, "device": engine.device}
    cost |= _speeds(engine, windows[0].tolist(), repeats)
    # Before scoring, whose logits for hundreds of tokens at once no chat would need.
    cost["peak_memory_bytes"] = peak_memory()
    if engine.on_gpu and free_before:
        cost["gpu_memory_bytes"] = max(free_before - sum(gpu.free_bytes for gpu in gpus()), 0)
    return cost, list(_score(engine, windows, logits_file, vocabulary))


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


def _score(engine: Logits, windows: np.ndarray, path: Path, size: int) -> Iterator[list[float]]:
    """The reference runs first and writes its logits to `path`. The others read them back."""
    scored, is_reference = scored_per_window(windows.shape[1]), not path.exists()
    with path.open("wb" if is_reference else "rb") as file:
        for number, window in enumerate(windows, 1):
            engine.reset()
            # The last row would predict a token outside the window.
            rows = engine.read(window.tolist(), keep=scored + 1)[:-1, :size]
            if not np.isfinite(rows).all():
                raise ValueError("Its logits are not finite. `aidemo doctor --run` looks for why.")
            for logits, next_token in zip(rows, window[-scored:], strict=True):
                reference = logits
                if is_reference:
                    file.write(logits.tobytes())
                else:
                    reference = np.frombuffer(file.read(logits.nbytes), dtype=np.float32)
                yield score_token(logits, reference, next_token)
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
