"""Reading the header of a GGUF file with a 150,000-token vocabulary (Qwen2's)."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import gguf

from aidemo.files.gguf import read_header
from aidemo.hub.llama_source import llama_source

READERS: dict[str, Callable[[Path], object]] = {
    "aidemo": read_header,
    "gguf.GGUFReader": gguf.GGUFReader,
}


def read(who: str, model: str, seed: int) -> float:
    path = llama_source() / "models" / "ggml-vocab-qwen2.gguf"
    start = perf_counter()
    READERS[who](path)
    return perf_counter() - start
