"""From logits to perplexity, KL divergence and top-1 agreement, one token at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

MIN_WINDOWS = 4  # fewer say too little about how much windows differ


def standard_error(samples: Sequence[float] | np.ndarray, windows: int) -> float:
    """Of the mean of one score per token. The true mean is within two of these 19 times in 20.

    Tokens in one window share a subject, and are easy or hard together. So a window is one sample.
    """
    means = [part.mean() for part in np.array_split(np.array(samples), max(windows, MIN_WINDOWS))]
    # A deviation taken from few samples is itself uncertain. This is Student's t, to within 1%.
    widening = (len(means) - 1) / (len(means) - 2.2)
    return float(widening * np.std(means, ddof=1) / math.sqrt(len(means)))


@dataclass
class Quality:
    """One number in each list for every scored token."""

    surprise: list[float] = field(default_factory=list)  # -log p(the token that really came next)
    kl: list[float] = field(default_factory=list)
    top1: list[float] = field(default_factory=list)

    def add(self, logits: np.ndarray, reference_logits: np.ndarray, next_token: int) -> None:
        """Score one prediction. KL is exact: it sums over the whole vocabulary."""
        log_p, log_q = log_softmax(reference_logits), log_softmax(logits)
        self.surprise.append(-float(log_q[next_token]))
        self.kl.append(float(np.sum(np.exp(log_p) * (log_p - log_q))))
        self.top1.append(float(log_p.argmax() == log_q.argmax()))

    @property
    def perplexity(self) -> float:
        # A ruined model can overflow exp(), and JSON has no way to write infinity.
        return math.exp(min(fmean(self.surprise), 600))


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


def scores(ours: Quality, windows: int, minus: Quality | None = None) -> dict[str, Any]:
    """The fields of Scores. Subtracting token by token cancels the error that the text causes."""
    # A change in the mean surprise changes a perplexity in proportion to its size.
    perplexity, effects = ours.perplexity, ours.perplexity * np.array(ours.surprise)
    kl, top1 = np.array(ours.kl), np.array(ours.top1)
    if minus:
        perplexity -= minus.perplexity
        effects = effects - minus.perplexity * np.array(minus.surprise)
        kl, top1 = kl - minus.kl, top1 - minus.top1
    samples = {"perplexity": effects, "kl": kl, "top1": top1}
    errors = {f"{name}_se": standard_error(each, windows) for name, each in samples.items()}
    return {"perplexity": perplexity, "kl": fmean(kl), "top1": fmean(top1), **errors}
