"""What a quantized model really holds, read back from its files and not from its name."""

from dataclasses import dataclass
from pathlib import Path

from aidemo.files.bits import Contents, read_contents
from aidemo.files.folder import read_folder
from aidemo.files.gguf import TypeSummary, read_header
from aidemo.wording import size


@dataclass(frozen=True, repr=False)
class Summary(Contents):
    path: Path
    asked: str  # the GGUF type or the method
    note: str

    def __repr__(self) -> str:
        lines = [
            f"{self.path.name}: {self.asked}, {size(self.bytes)}, "
            f"{self.bits_per_weight:.2f} bits per weight",
            "  type    tensors  share of weights  bits per weight",
        ]
        for row in self.types:
            share = row.weights / sum(each.weights for each in self.types)
            lines.append(f"  {row.type:8}{row.tensors:7}{share:18.1%}{row.bits_per_weight:17.2f}")
        return "\n".join([*lines, self.note]).rstrip()


def describe(path: str | Path, asked: str, original: Path | None = None) -> Summary:
    """The report on a GGUF file, or on a folder of GPTQ or AWQ weights, made from `original`."""
    path = Path(path).expanduser()
    found = read_contents(path, original)
    types = found.types
    if path.is_dir():
        group_size = read_folder(path).quantization["group_size"]
        note = f"Groups of {group_size} share a scale. Embeddings and norms are not quantized."
        types = sorted(types, key=lambda row: -row.weights)
    else:
        rows = {tensor.shape[0] for tensor in read_header(path).tensors if len(tensor.shape) > 1}
        note = gguf_note(asked, types, {row for row in rows if row % 256})
    if found.weights < sum(row.weights for row in types):
        note += "\nThe output layer repeats the embedding: it costs bytes, but adds no weights."
    return Summary(found.bytes, types, found.weights, path, asked, note.strip())


def gguf_note(asked: str, types: list[TypeSummary], narrow_rows: set[int]) -> str:
    """Say so when most weights are not of the type in the name."""
    # The last letter of Q4_K_M or IQ3_M names a mixture; the tensors are Q4_K or IQ3_S.
    main = {"IQ3_M": "IQ3_S", "MXFP4_MOE": "MXFP4"}.get(asked, asked)
    main = main[:4] if "_K_" in main else main
    share = sum(t.weights for t in types if t.type == main) / sum(t.weights for t in types)
    if share >= 0.5:
        return ""
    note = f"Only {share:.0%} of the weights are {main}"
    blocks_of_256 = "_K" in main or main in ("IQ3_S", "IQ4_XS", "TQ1_0", "TQ2_0")
    if not (narrow_rows and blocks_of_256):
        return f"{note}: llama.cpp keeps this type for some kinds of tensor."
    rows = " or ".join(map(str, sorted(narrow_rows)))
    return f"{note}: its blocks of 256 do not divide rows of {rows}, which got other types."
