"""Check that the models can be compared, then measure them one after another."""

import pickle
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path

import numpy as np

from aidemo.compare import tokens
from aidemo.compare.measure import DECODE_TOKENS, Job, measure
from aidemo.compare.report import Comparison, Difference, Result, numbered, short_labels
from aidemo.files.bits import read_contents
from aidemo.files.texts import evaluation_text
from aidemo.loading import fetch
from aidemo.machine.paths import home
from aidemo.quantize.child import progress_bar, run_step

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
    names = [str(model) for model in (reference, *models)]
    labels = numbered(labels or short_labels(names))
    if len(labels) != len(names):
        raise ValueError(f"Give {len(names)} labels: the reference's, then one for each model.")
    _check_options(window, max_tokens, repeats)
    content = evaluation_text(text)

    options = {"trust_remote_code": trust_remote_code}
    paths = [fetch(model, **options).absolute() for model in (reference, *models)]
    sizes = [read_contents(path, original=paths[0]) for path in paths]
    if empty := [name for name, size in zip(names, sizes, strict=True) if not size.weights]:
        raise FileNotFoundError(
            f"{empty[0]} has no model.safetensors. Give a GGUF file or a save_pretrained() folder."
        )
    vocabulary_size = _shared_vocabulary_size(paths, names, trust_remote_code)
    ids, first_token = tokens.tokenize(paths[0], content, trust_remote_code)
    windows = tokens.cut_windows(ids[:max_tokens], window, first_token)

    home().mkdir(parents=True, exist_ok=True)
    _remove_abandoned_scratch()
    # Not the system's temporary folder, which may be kept in memory or on a small disk.
    with tempfile.TemporaryDirectory(prefix=".comparing-", dir=home().absolute()) as scratch:
        logits = Path(scratch, "reference.logits")
        jobs = [
            Job(path, index == 0, logits, vocabulary_size, repeats, trust_remote_code)
            for index, path in enumerate(paths)
        ]
        rounds = plan_rounds(windows, vocabulary_size, MAX_SCRATCH_BYTES)
        for number, part in enumerate(rounds, 1):
            note = f" (round {number} of {len(rounds)})" if len(rounds) > 1 else ""
            jobs = [_run(job, part, label + note) for job, label in zip(jobs, labels, strict=True)]
    count = len(windows)
    results = [Result.of(*each, count) for each in zip(names, labels, sizes, jobs, strict=True)]
    differences = [
        Difference.of(labels[a], labels[b], jobs[a].quality, jobs[b].quality, count)
        for a, b in permutations(range(len(jobs)), 2)
    ]
    return Comparison(results, window, count, len(jobs[0].quality.kl), differences)


def plan_rounds(windows: np.ndarray, vocabulary_size: int, max_bytes: int) -> list[np.ndarray]:
    """Groups of windows whose float32 logits fit in `max_bytes`; at least one window in each."""
    window_bytes = tokens.scored_per_window(windows.shape[1]) * vocabulary_size * 4
    step = max(max_bytes // window_bytes, 1)
    return [windows[start : start + step] for start in range(0, len(windows), step)]


def _remove_abandoned_scratch() -> None:
    """A killed comparison leaves its logits behind. A running one writes far more often."""
    for job in home().glob(".comparing-*/job.pickle"):
        with suppress(OSError):  # another process may be removing it too
            if time.time() - job.stat().st_mtime > 24 * 3600:
                shutil.rmtree(job.parent)


def _check_options(window: int, max_tokens: int | None, repeats: int) -> None:
    if not MIN_WINDOW <= window <= MAX_WINDOW:
        raise ValueError(f"The window must be {MIN_WINDOW} to {MAX_WINDOW} tokens, not {window}.")
    if max_tokens is not None and max_tokens < window:
        raise ValueError(f"Read at least one window of {window} tokens, or use a smaller window.")
    if repeats < 0 or repeats == 1:
        raise ValueError("A speed's spread needs 2 or more repeats. Use 0 to leave speed out.")


def _shared_vocabulary_size(paths: list[Path], names: list[str], trust_remote_code: bool) -> int:
    expected = tokens.read_vocabulary(paths[0], trust_remote_code)
    for path, name in zip(paths[1:], names[1:], strict=True):
        if how := tokens.difference(expected, tokens.read_vocabulary(path, trust_remote_code)):
            raise ValueError(
                f"{name} has a different vocabulary from {names[0]}: {how}. Scores per token "
                "would mean nothing. Compare versions of one model, or models of one family."
            )
    return len(expected)


def _run(job: Job, windows: np.ndarray, label: str) -> Job:
    # Pickle is safe here: the file is our own, in a folder that only this user can open.
    file = job.reference_logits.with_name("job.pickle")
    file.write_bytes(pickle.dumps((job, windows)))
    with progress_bar(f"Measuring {label}") as show:
        try:
            run_step(measure, show, job_file=file)
        except RuntimeError as error:
            raise RuntimeError(f"{label} could not be measured. {error}") from None
    return pickle.loads(file.read_bytes())
