"""How many weights a GGUF file or a safetensors folder holds, and the bytes that they take."""

import math
from dataclasses import dataclass
from pathlib import Path

from aidemo.files.folder import EMBEDDING, Folder, number, read_folder
from aidemo.files.gguf import Tensor, TypeSummary, read_header, shards, summarise

# GPTQ and AWQ keep these beside each layer's packed weights. They cost bytes but are not weights.
_BOOKKEEPING = (".scales", ".qzeros", ".g_idx")
_GGUF_TABLES = ("token_embd.weight", "output.weight")
_OUTPUT_LAYERS = ("output.weight", "lm_head.weight", "lm_head.qweight")


@dataclass(frozen=True)
class Contents:
    bytes: int  # of the files, headers included
    types: list[TypeSummary]  # what is stored, the largest share first
    weights: int  # a tied output layer counts once, even if it is stored again

    @property
    def bits_per_weight(self) -> float:
        return 8 * sum(row.bytes for row in self.types) / max(self.weights, 1)


def read_contents(path: Path, original: Path | None = None) -> Contents:
    """A GGUF file does not say that its output layer is tied. The `original` model can."""
    files, tensors, tied = _read(path)
    tied = tied or (_read(original)[2] if original else 0)
    again = sum(t.weights for t in tensors if t.name in _OUTPUT_LAYERS and t.weights == tied)
    weights = sum(tensor.weights for tensor in tensors) - again
    return Contents(sum(file.stat().st_size for file in files), summarise(tensors), weights)


def _read(path: Path) -> tuple[list[Path], list[Tensor], int]:
    """The files, their tensors, and the embedding's weights if it is the output layer too."""
    if path.is_dir():
        folder = read_folder(path)
        files = [path / name for name in folder.weight_files if name.endswith(".safetensors")]
        tensors = _unpacked(folder)
        tied = (folder.config | folder.text_config).get("tie_word_embeddings")
    else:
        files = shards(path)
        placed = [(file, tensor) for file in files for tensor in read_header(file).tensors]
        tensors = [tensor for _, tensor in placed]
        # There is one table, or the second is a copy of it.
        tied = len({_start(file, t) for file, t in placed if t.name in _GGUF_TABLES}) == 1
    tables = [t.weights for t in tensors if EMBEDDING.search(t.name) or t.name == _GGUF_TABLES[0]]
    return files, tensors, tables[0] if tied and tables else 0


def _start(path: Path, tensor: Tensor) -> bytes:
    with path.open("rb") as file:
        file.seek(tensor.offset)
        return file.read(min(tensor.bytes, 2**20))


def _unpacked(folder: Folder) -> list[Tensor]:
    for file, cause in folder.damaged.items():
        if "safetensors" in file:
            raise ValueError(f"{folder.path} is damaged. {file}: {cause} Run `aidemo doctor`.")
    bits = number(folder.quantization.get("bits")) or 32
    tensors = []
    for name, stored in folder.tensors.items():
        kind, weights = stored.dtype, math.prod(stored.shape)
        if name.endswith(".qweight"):  # 32-bit words, packed full of weights
            kind, weights = f"INT{bits}", weights * 32 // bits
        elif name.endswith(_BOOKKEEPING):
            kind, weights = f"INT{bits}", 0
        tensors.append(Tensor(name, (weights,), kind, stored.bytes, offset=0))
    return tensors
