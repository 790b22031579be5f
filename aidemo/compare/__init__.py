"""Size, speed and quality of several versions of one model, side by side.

print(compare("model-F16.gguf", "model-Q8_0.gguf", "model-Q4_0.gguf"))
"""

import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from aidemo.compare import tokens
from aidemo.compare.comparison import Comparison, short_labels
from aidemo.compare.measure import DECODE_TOKENS, measure
from aidemo.compare.quality import Difference, Result, scores, token_samples
from aidemo.files.corpus import evaluation_text
from aidemo.loading import fetch
from aidemo.machine.platforms import home
from aidemo.runtime.child import progress_bar, run_step

MIN_WINDOW, MAX_WINDOW = 2 * DECODE_TOKENS, 4096
# Exact KL needs all of the reference's logits, and they wait on disk while the other models run.
# A text that would need more than this is scored in rounds, each loading every model again.
MAX_SCRATCH_BYTES = 2 * 2**30


def compare(
    reference: str | Path,
    *models: str | Path,
    text: str | Path | None = None,
    window: int = 512,
    max_tokens: int | None = None,
    repeats: int = 3,
    labels: Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> Comparison:
    """Measure `reference` and each of `models`, which are named as for `aidemo.load`.

    text: a UTF-8 file to score on; the package's evaluation text by default.
    window: tokens read at once. The second half of each window is scored.
    max_tokens: read only this much of the text.
    repeats: how often to time prefill and decoding; 0 leaves speed out.
    labels: what the table and the plots call each model, the reference first.
    """
    from aidemo.quantize.summary import describe  # late, so that the measured process lacks it

    names = [str(model) for model in (reference, *models)]
    labels = short_labels(names, labels)
    if len(labels) != len(names):
        raise ValueError(f"Give {len(names)} labels: the reference's, then one for each model.")
    if not MIN_WINDOW <= window <= MAX_WINDOW:
        raise ValueError(f"The window must be {MIN_WINDOW} to {MAX_WINDOW} tokens, not {window}.")
    if max_tokens is not None and max_tokens < window:
        raise ValueError(f"Read at least one window of {window} tokens, or use a smaller window.")
    if repeats < 0 or repeats == 1:
        raise ValueError("A speed's spread needs 2 or more repeats. Use 0 to leave speed out.")
    content = evaluation_text(text)

    paths = [fetch(model, trust_remote_code=trust_remote_code) for model in (reference, *models)]
    original = describe(paths[0])
    sizes = [original, *(describe(path, original=original) for path in paths[1:])]
    if empty := [name for name, size in zip(names, sizes, strict=True) if not size.weights]:
        fix = "Give a GGUF file or a save_pretrained() folder."
        raise FileNotFoundError(f"{empty[0]} has no model.safetensors. {fix}")
    vocabulary = tokens.shared_vocabulary_size(paths, names, trust_remote_code)
    ids, first_token = tokens.tokenize(paths[0], content, trust_remote_code)
    windows = tokens.cut_windows(ids[:max_tokens], window, first_token)

    costs, samples = _measure_all(paths, labels, windows, vocabulary, repeats, trust_remote_code)
    count, results = len(windows), []
    for name, label, size, cost, ours in zip(names, labels, sizes, costs, samples, strict=True):
        cost.update(bytes=size.bytes, bits_per_weight=size.bits_per_weight)
        results.append(Result(name=name, label=label, **cost, **scores(ours, count)))
    # Subtracting token by token cancels the error that the text causes.
    differences = [
        Difference(model=a, other=b, **scores(ours - theirs, count))
        for (a, ours), (b, theirs) in permutations(zip(labels, samples, strict=True), 2)
    ]
    return Comparison(results, window, count, samples[0].shape[1], differences)


def _measure_all(
    paths: list[Path], labels: list[str], windows: np.ndarray, size: int, repeats: int, trust: bool
) -> tuple[list[dict[str, Any]], list[np.ndarray]]:
    """Each model's cost and samples. A round takes as many windows as fit on the disk."""
    home().mkdir(parents=True, exist_ok=True)
    for folder in home().glob(".comparing-*"):
        with suppress(OSError):  # A killed run left these. A running one renews its own each round.
            if time.time() - folder.stat().st_mtime > 24 * 3600:
                shutil.rmtree(folder)
    rounds = tokens.plan_rounds(windows, size, MAX_SCRATCH_BYTES)
    costs: dict[int, dict[str, Any]] = {}
    scored: list[list[list[float]]] = [[] for _ in paths]
    for number, part in enumerate(rounds, 1):
        note = f" (round {number} of {len(rounds)})" if len(rounds) > 1 else ""
        # Not the system's temporary folder, which may be kept in memory or on a small disk.
        with tempfile.TemporaryDirectory(prefix=".comparing-", dir=home().absolute()) as scratch:
            job = part, Path(scratch, "logits"), size, repeats if number == 1 else 0, trust
            for index, label in enumerate(labels):
                try:
                    with progress_bar(f"Measuring {label}{note}") as show:
                        cost, rows = run_step(measure, show, paths[index].absolute(), *job)
                except RuntimeError as error:
                    raise RuntimeError(f"{label} could not be measured. {error}") from None
                costs.setdefault(index, cost)
                scored[index] += rows
    return list(costs.values()), [token_samples(rows) for rows in scored]
