"""What a model really holds, read back from its files and not from its name."""

import math
from dataclasses import dataclass
from pathlib import Path

from aidemo.files.folder import EMBEDDING, Folder, number, read_folder
from aidemo.files.gguf import Tensor, TypeSummary, read_header, shards, summarise
from aidemo.wording import size

# GPTQ and AWQ keep these beside each layer's packed weights. They cost bytes but are not weights.
_BOOKKEEPING = (".scales", ".qzeros", ".g_idx")
_GGUF_TABLES = ("token_embd.weight", "output.weight")
_OUTPUT_LAYERS = ("output.weight", "lm_head.weight", "lm_head.qweight")


@dataclass(frozen=True, repr=False)
class Summary:
    path: Path
    asked: str  # the GGUF type or the method
    bytes: int  # of the files, headers included
    types: list[TypeSummary]  # what is stored, the largest share first
    weights: int  # a tied output layer counts once, even if it is stored again
    tied: int  # the embedding's weights, if it is the output layer too
    note: str

    @property
    def bits_per_weight(self) -> float:
        return 8 * sum(row.bytes for row in self.types) / max(self.weights, 1)

    def __repr__(self) -> str:
        total = f"{size(self.bytes)}, {self.bits_per_weight:.2f} bits per weight"
        headings = "  type    tensors  share of weights  bits per weight"
        lines = [f"{self.path.name}: {self.asked}, {total}", headings]
        for row in self.types:
            share = row.weights / sum(each.weights for each in self.types)
            lines.append(f"  {row.type:8}{row.tensors:7}{share:18.1%}{row.bits_per_weight:17.2f}")
        return "\n".join([*lines, self.note]).rstrip()


def describe(path: str | Path, asked: str = "", original: Summary | None = None) -> Summary:
    """The report on a GGUF file or a folder. The `original` tells whether its output is tied."""
    path = Path(path).expanduser()
    if path.is_dir():
        folder = read_folder(path)
        files = [path / name for name in folder.weight_files if name.endswith(".safetensors")]
        tensors = _unpacked(folder)
        types = sorted(summarise(tensors), key=lambda row: -row.weights)
        is_tied = (folder.config | folder.text_config).get("tie_word_embeddings")
        note = ""
        if group := folder.quantization.get("group_size"):
            note = f"Groups of {group} share a scale. Embeddings and norms are not quantized."
    else:
        files = shards(path)
        placed = [(file, tensor) for file in files for tensor in read_header(file).tensors]
        tensors = [tensor for _, tensor in placed]
        types = summarise(tensors)
        # There is one table, or the second is a copy of it.
        is_tied = len({_start(file, t) for file, t in placed if t.name in _GGUF_TABLES}) == 1
        note = _gguf_note(asked, tensors) if asked else ""
    tables = [t.weights for t in tensors if EMBEDDING.search(t.name) or t.name == _GGUF_TABLES[0]]
    known = original.tied if original else 0
    tied = tables[0] if is_tied and tables else known
    again = sum(t.weights for t in tensors if t.name in _OUTPUT_LAYERS and t.weights == tied)
    if again:
        note += "\nThe output layer repeats the embedding: it costs bytes, but adds no weights."
    weights = sum(tensor.weights for tensor in tensors) - again
    stored = sum(file.stat().st_size for file in files)
    return Summary(path, asked, stored, types, weights, tied, note.strip())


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


def _gguf_note(asked: str, tensors: list[Tensor]) -> str:
    """Say so when most weights are not of the type in the name."""
    # The last letter of Q4_K_M or IQ3_M names a mixture; the tensors are Q4_K or IQ3_S.
    main = {"IQ3_M": "IQ3_S", "MXFP4_MOE": "MXFP4"}.get(asked, asked)
    main = main[:4] if "_K_" in main else main
    share = sum(t.weights for t in tensors if t.type == main) / sum(t.weights for t in tensors)
    if share >= 0.5:
        return ""
    rows = sorted({t.shape[0] for t in tensors if len(t.shape) > 1 and t.shape[0] % 256})
    why = "llama.cpp keeps this type for some kinds of tensor"
    if rows and ("_K" in main or main in ("IQ3_S", "IQ4_XS", "TQ1_0", "TQ2_0")):
        lengths = " or ".join(map(str, rows))
        why = f"its blocks of 256 do not divide rows of {lengths}, which got other types"
    return f"Only {share:.0%} of the weights are {main}: {why}."
