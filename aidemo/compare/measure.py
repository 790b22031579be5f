"""Measure one model, in a child process that holds no other: its speed, memory and scores."""

import math
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from aidemo.loading import load
from aidemo.machine.resources import gpus
from aidemo.runtime.logits import LlamaLogits, Logits, TransformersLogits

PREFILL_TOKENS, DECODE_TOKENS = 128, 16
MIN_WINDOWS = 4  # fewer say too little about how much windows differ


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


def scored_per_window(size: int) -> int:
    """The first half of a window is only context, so that no guess is made from nothing."""
    return size - size // 2 - 1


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


def score_token(logits: np.ndarray, reference: np.ndarray, next_token: int) -> list[float]:
    """One prediction's surprise at the real next token, its exact KL, and its top-1 agreement."""
    log_p, log_q = log_softmax(reference), log_softmax(logits)
    kl = np.sum(np.exp(log_p) * (log_p - log_q))
    return [-float(log_q[next_token]), float(kl), float(log_p.argmax() == log_q.argmax())]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    # In float64, because the KL of a good model is a tiny difference between large sums.
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def token_samples(scored_tokens: list[list[float]]) -> np.ndarray:
    """Three rows, with a column for each token. Their means are perplexity, KL and top-1."""
    surprise, kl, top1 = np.transpose(scored_tokens)
    # A ruined model could overflow, and JSON has no way to write infinity.
    perplexity = math.exp(min(surprise.mean(), 300))
    # A change in the mean surprise changes a perplexity in proportion to its size.
    return np.array([perplexity * (1 + surprise - surprise.mean()), kl, top1])


def scores(samples: np.ndarray, windows: int) -> dict[str, Any]:
    """The fields of Scores, from one model's `token_samples` or the difference of two models'."""
    rows = dict(zip(("perplexity", "kl", "top1"), samples, strict=True))
    errors = {f"{name}_se": standard_error(row, windows) for name, row in rows.items()}
    return {name: float(row.mean()) for name, row in rows.items()} | errors


def standard_error(samples: np.ndarray, windows: int) -> float:
    """Of the mean of one score per token. The true mean is within two of these 19 times in 20."""
    # Tokens in one window are easy or hard together, so a window is one sample.
    means = [part.mean() for part in np.array_split(samples, max(windows, MIN_WINDOWS))]
    # A deviation taken from few samples is itself uncertain. This is Student's t, to within 1%.
    widening = (len(means) - 1) / (len(means) - 2.2)
    return float(widening * np.std(means, ddof=1) / math.sqrt(len(means)))
