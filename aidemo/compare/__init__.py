"""Size, speed and quality of several versions of one model, measured on the same tokens."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import permutations, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from aidemo.compare.comparison import Comparison, Difference, Result, short_labels
from aidemo.compare.measure import DECODE_TOKENS, measure, scored_per_window, scores, token_samples
from aidemo.files.corpus import evaluation_text
from aidemo.files.folder import read_folder
from aidemo.files.gguf import read_model
from aidemo.loading import explained, fetch, load
from aidemo.machine.extras import require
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

    `labels` name them in the tables and plots. For the rest, see `aidemo compare --help`.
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
    vocabulary = shared_vocabulary_size(paths, names, trust_remote_code)
    ids, first_token = tokenize(paths[0], content, trust_remote_code)
    windows = cut_windows(ids[:max_tokens], window, first_token)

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
    rounds = plan_rounds(windows, size, MAX_SCRATCH_BYTES)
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


def read_vocabulary(path: Path, trust_remote_code: bool = False) -> list[str | None]:
    """A model's tokens by id, spelled alike in a GGUF file and a folder. Padding is None."""
    if path.is_dir():
        ids = _folder_tokenizer(path, trust_remote_code).get_vocab()
        by_id = {index: token for token, index in ids.items()}
        # A tokenizer may know tokens that the model has no row for, such as an image marker.
        size = min(max(by_id) + 1, read_folder(path).config.get("vocab_size") or len(by_id))
        tokens = [by_id.get(index) for index in range(size)]
    elif not (tokens := read_model(path).metadata.get("tokenizer.ggml.tokens", [])):
        raise ValueError(f"{path.name} holds no vocabulary. Give a language model's GGUF file.")
    # Many models have more output rows than tokens, to reach a round number. llama.cpp's converter
    # names each spare row [PAD<id>], and writes SentencePiece's "▁" as a space in added tokens.
    vocabulary = [
        None if token in (None, f"[PAD{index}]") else str(token).replace("▁", " ")
        for index, token in enumerate(tokens)
    ]
    while vocabulary and vocabulary[-1] is None:
        vocabulary.pop()
    return vocabulary


def shared_vocabulary_size(paths: list[Path], names: list[str], trust_remote_code: bool) -> int:
    """How many tokens the models have. Raises unless each id means the same in all of them."""
    expected = read_vocabulary(paths[0], trust_remote_code)
    for path, name in zip(paths[1:], names[1:], strict=True):
        pairs = zip_longest(read_vocabulary(path, trust_remote_code), expected)
        for index, (found, wanted) in enumerate(pairs):
            if found != wanted:
                raise ValueError(
                    f"{name} has a different vocabulary from {names[0]}: its token {index} is "
                    f"{found!r:.40}, not {wanted!r:.40}. Compare versions of one model or family."
                )
    return len(expected)


def tokenize(path: Path, text: str, trust: bool = False) -> tuple[list[int], int | None]:
    """The ids of `text`, read as plain text, and any id that this model puts first in an input."""
    if path.is_dir():
        tokenizer = _folder_tokenizer(path, trust)
        ids = tokenizer.encode(text, split_special_tokens=True, verbose=False)
        bos = tokenizer.bos_token_id
        return ids, bos if bos in tokenizer.encode("") else None
    with closing(load(path, vocab_only=True, n_ctx=256, n_gpu_layers=0)) as llm:
        bos = llm.token_bos()
        return llm.tokenize(text.encode()), bos if bos in llm.tokenize(b"") else None


def cut_windows(ids: Sequence[int], size: int, first_token: int | None) -> np.ndarray:
    """One row for each whole window, cut as llama-perplexity does. The rest is not used."""
    if len(ids) < size:
        cause = f"There are {len(ids):,} tokens of text, and one window takes {size:,}."
        raise ValueError(f"{cause} Use more text or a smaller window.")
    windows = np.array(ids[: len(ids) // size * size], dtype=np.int32).reshape(-1, size)
    if first_token is not None:
        windows[:, 0] = first_token
    return windows


def plan_rounds(windows: np.ndarray, vocabulary_size: int, max_bytes: int) -> list[np.ndarray]:
    """Groups of windows whose float32 logits fit in `max_bytes`; at least one window in each."""
    step = max(max_bytes // (scored_per_window(windows.shape[1]) * vocabulary_size * 4), 1)
    return [windows[start : start + step] for start in range(0, len(windows), step)]


def _folder_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    require("transformers")
    from transformers import AutoTokenizer

    with explained(folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
