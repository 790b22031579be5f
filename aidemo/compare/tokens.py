"""What every model reads: the same token ids in the same windows, cut as llama-perplexity does."""

from collections.abc import Sequence
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from aidemo.files.folder import read_folder
from aidemo.files.gguf import read_model
from aidemo.loading import explained, load
from aidemo.machine.extras import require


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
    """The ids of `text`, and the id that this model puts first in every input, if it has one.

    Anything in the text that looks like a control token is read as plain text.
    """
    if path.is_dir():
        tokenizer = _folder_tokenizer(path, trust)
        ids = tokenizer.encode(text, split_special_tokens=True, verbose=False)
        bos = tokenizer.bos_token_id
        return ids, bos if bos in tokenizer.encode("") else None
    with closing(load(path, vocab_only=True, n_ctx=256, n_gpu_layers=0)) as llm:
        bos = llm.token_bos()
        return llm.tokenize(text.encode()), bos if bos in llm.tokenize(b"") else None


def cut_windows(ids: Sequence[int], size: int, first_token: int | None) -> np.ndarray:
    """One row for each whole window. What is left over at the end is not used."""
    if len(ids) < size:
        cause = f"There are {len(ids):,} tokens of text, and one window takes {size:,}."
        raise ValueError(f"{cause} Use more text or a smaller window.")
    windows = np.array(ids[: len(ids) // size * size], dtype=np.int32).reshape(-1, size)
    if first_token is not None:
        windows[:, 0] = first_token
    return windows


def scored_per_window(size: int) -> int:
    """The first half of a window is only context, so that no guess is made from nothing."""
    return size - size // 2 - 1


def plan_rounds(windows: np.ndarray, vocabulary_size: int, max_bytes: int) -> list[np.ndarray]:
    """Groups of windows whose float32 logits fit in `max_bytes`; at least one window in each."""
    step = max(max_bytes // (scored_per_window(windows.shape[1]) * vocabulary_size * 4), 1)
    return [windows[start : start + step] for start in range(0, len(windows), step)]


def _folder_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    require("transformers")
    from transformers import AutoTokenizer

    with explained(folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
