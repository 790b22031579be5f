"""Read what a GGUF file says about itself, without touching its weights.

A GGUF file is: the letters GGUF, a version, two counts, the metadata as keys and values, one
entry for each tensor, and then the tensors' data. Everything before the data is its header.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from aidemo.wording import FixableError, some

# ggml's number for a tensor type: its name, weights in one block, bytes in one block.
# fmt: off
TENSOR_TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 24: ("I8", 1, 1), 25: ("I16", 1, 2),
    26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8), 29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1),
}
# fmt: on
# GGUF's number for a kind of metadata value, and its letter in `struct`.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY, _UINT64 = 8, 9, 10

# Far above any real model (a few thousand tensors, about a million tokens and merges in 16 MB),
# and low enough that a damaged header is refused before it takes the machine's memory.
MAX_ENTRIES = 100_000
MAX_ARRAY_ITEMS = 5_000_000
MAX_HEADER_BYTES = 256 * 2**20
MAX_TENSOR_BYTES = 2**40

SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<end>\.gguf)", re.I)


class GgufError(FixableError, ValueError):
    """The file is not GGUF, or its header is damaged."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # in ggml's order: the length of a row comes first
    type: str
    bytes: int
    offset: int  # from the start of its file

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class TypeSummary:
    type: str
    tensors: int
    weights: int
    bytes: int
    bits_per_weight: float  # the blocks' scales included


@dataclass(frozen=True)
class Header:
    path: Path
    version: int
    metadata: dict[str, Any] = field(repr=False)  # it holds the whole vocabulary
    tensors: list[Tensor] = field(repr=False)
    missing_bytes: int  # how much tensor data the header promises and the file lacks

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "unknown"))

    @property
    def weights(self) -> int:
        return sum(tensor.weights for tensor in self.tensors)

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.tensor_bytes / max(self.weights, 1)

    def setting(self, key: str, default: Any = None) -> Any:
        """A value filed under the architecture's name: "block_count" is "llama.block_count"."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def types(self) -> list[TypeSummary]:
        """What the file really holds, whatever its name says. The largest share comes first."""
        return summarise(self.tensors)


def summarise(tensors: list[Tensor]) -> list[TypeSummary]:
    rows = []
    for name in sorted({tensor.type for tensor in tensors}):
        part = [tensor for tensor in tensors if tensor.type == name]
        weights, stored = sum(t.weights for t in part), sum(t.bytes for t in part)
        count = sum(1 for tensor in part if tensor.weights)
        rows.append(TypeSummary(name, count, weights, stored, 8 * stored / max(weights, 1)))
    return sorted(rows, key=lambda row: -row.bytes)


def read_header(path: str | Path) -> Header:
    """The header of one file. Raises `GgufError` if it is not GGUF, damaged or cut short."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        if (start := file.read(24))[:4] != b"GGUF":
            cause = f"{path.name} is not a GGUF file: it starts with {start!r}, not b'GGUF'."
            raise GgufError(cause, "Download or convert it again. `aidemo doctor` says what it is.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(path, data).header()


def read_model(path: str | Path) -> Header:
    """The header of a whole model: the metadata of its first shard, the tensors of them all."""
    headers = [read_header(shard) for shard in shards(path)]
    tensors = [tensor for header in headers for tensor in header.tensors]
    return replace(headers[0], tensors=tensors, missing_bytes=sum(h.missing_bytes for h in headers))


def shard_names(name: str) -> list[str]:
    """Every file name of the model that `name` is a part of; only `name` if it is not split."""
    if not (match := SHARD.fullmatch(name)) or not int(match["count"]):
        return [name]
    stem, count, end = match["stem"], match["count"], match["end"]
    return [f"{stem}-{number:05}-of-{count}{end}" for number in range(1, int(count) + 1)]


def shards(path: str | Path) -> list[Path]:
    """Every file of the model, in order, given any one. Raises if some are missing."""
    path = Path(path).expanduser()
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if missing := [shard.name for shard in paths if not shard.is_file()]:
        fix = "Download every file of the model into that folder, under its original name."
        raise FileNotFoundError(f"Missing from {paths[0].parent}: {some(missing, 5)}. {fix}")
    return paths


class _Reader:
    """A position in the file that moves on as values are read."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.position = path, data, 4
        self.end = min(len(data), MAX_HEADER_BYTES)
        self.items_left = MAX_ARRAY_ITEMS

    def header(self) -> Header:
        version = self.number(4)
        if version not in (2, 3):
            raise self.error(f"its version is {version}; only little-endian 2 and 3 can be read")
        tensor_count, key_count = self.values(_UINT64, 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self.error(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
        metadata = {self.string(): self.value() for _ in range(key_count)}
        tensors = [self.tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self.error("general.alignment is not a positive number")
        start = self.position + -self.position % alignment
        tensors = [replace(tensor, offset=start + tensor.offset) for tensor in tensors]
        end = max((tensor.offset + tensor.bytes for tensor in tensors), default=0)
        return Header(self.path, version, metadata, tensors, max(end - len(self.data), 0))

    def tensor(self) -> Tensor:
        name, dimensions = self.string(), self.number(4)
        if dimensions > 4:
            raise self.error(f"tensor {name[:64]!r} claims {dimensions:,} dimensions")
        shape = tuple(self.values(_UINT64, dimensions))
        kind, offset = self.number(4), self.number(8)
        if kind not in TENSOR_TYPES:
            raise self.error(f"tensor {name[:64]!r} has type {kind}, which is unknown or retired")
        type_name, block_weights, block_bytes = TENSOR_TYPES[kind]
        size = math.prod(shape) // block_weights * block_bytes
        if size > MAX_TENSOR_BYTES:
            raise self.error(f"tensor {name[:64]!r} claims the shape {shape}")
        return Tensor(name, shape, type_name, size, offset)

    def value(self) -> Any:
        kind = self.number(4)
        if kind != _ARRAY:
            return self.values(kind, 1)[0]
        kind, count = self.number(4), self.number(8)
        self.items_left -= count
        if self.items_left < 0:
            raise self.error(f"its arrays claim more than {MAX_ARRAY_ITEMS:,} items")
        return self.values(kind, count)

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:  # also an array of arrays, which llama.cpp refuses too
            raise self.error(f"a metadata value has the type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def string(self) -> str:
        # Some vocabularies hold tokens that are not valid UTF-8, and llama.cpp accepts them.
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position <= self.end:
            return self.data[start : self.position]
        if self.position > MAX_HEADER_BYTES:
            raise self.error(f"it claims a header of {self.position:,} bytes or more")
        raise self.error(f"the file is cut short inside it, after {self.end:,} bytes")

    def error(self, reason: str) -> GgufError:
        cause = f"The header of {self.path.name} cannot be read: {reason}."
        return GgufError(cause, "Download or convert the model again.")
