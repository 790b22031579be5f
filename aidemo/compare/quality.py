"""From logits to perplexity, KL divergence and top-1 agreement, one token at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

MIN_WINDOWS = 4  # fewer say too little about how much windows differ


def standard_error(samples: np.ndarray, windows: int) -> float:
    """Of the mean of one score per token. The true mean is within two of these 19 times in 20.

    Tokens in one window share a subject, and are easy or hard together. So a window is one sample.
    """
    means = [part.mean() for part in np.array_split(samples, max(windows, MIN_WINDOWS))]
    # A deviation taken from few samples is itself uncertain. This is Student's t, to within 1%.
    widening = (len(means) - 1) / (len(means) - 2.2)
    return float(widening * np.std(means, ddof=1) / math.sqrt(len(means)))


def score_token(logits: np.ndarray, reference: np.ndarray, next_token: int) -> list[float]:
    """One prediction's surprise at the real next token, its exact KL, and its top-1 agreement."""
    log_p, log_q = log_softmax(reference), log_softmax(logits)
    kl = np.sum(np.exp(log_p) * (log_p - log_q))
    return [-float(log_q[next_token]), float(kl), float(log_p.argmax() == log_q.argmax())]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    # In float64, because the KL of a good model is a tiny difference between large sums.
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


@dataclass(frozen=True)
class Scores:
    """A `_se` is a standard error."""

    perplexity: float
    perplexity_se: float
    kl: float  # in nats, from the reference to this model
    kl_se: float
    top1: float  # from 0 to 1
    top1_se: float


@dataclass(frozen=True)
class Result(Scores):
    """One model. A `_sd` is the deviation between timed repeats."""

    name: str
    label: str
    bytes: int
    bits_per_weight: float
    engine: str
    device: str
    load_s: float
    peak_memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    prefill_tokens_per_s: float | None = None
    prefill_sd: float | None = None
    decode_tokens_per_s: float | None = None
    decode_sd: float | None = None

    @property
    def runs_on(self) -> str:
        return f"{self.engine} on {self.device}"


@dataclass(frozen=True)
class Difference(Scores):
    """The scores of `model` minus those of `other`, both named by their labels."""

    model: str
    other: str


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
