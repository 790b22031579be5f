"""Reads a safetensors header: 8 bytes of length, then JSON. The tensors' bytes follow it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from aidemo.files.damage import CUT, DamagedError, check_size, check_start

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_WIDTHS = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2, "I64": 8, "I8": 1, "U8": 1}


@dataclass(frozen=True)
class StoredTensor:
    file: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int = 0


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    check_start(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if size > 8 and (start[8:] != b"{" or length > MAX_HEADER_BYTES):
            raise DamagedError(f"It starts with {start!r}, so it is not a safetensors file.")
        if 8 + length > size:
            raise DamagedError(f"It ends inside its header, after {size:,} bytes. {CUT}")
        file.seek(8)
        text = file.read(length)
    tensors, promised = {}, 8 + length
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = (int(n) for n in entry["data_offsets"])
            dtype, shape = str(entry["dtype"]), tuple(int(n) for n in entry["shape"])
            if dtype in _WIDTHS and math.prod(shape) * _WIDTHS[dtype] != end - begin:
                raise ValueError(f"the size of {name} does not fit its shape")
            tensors[name] = StoredTensor(path.name, dtype, shape, end - begin)
            promised = max(promised, 8 + length + end)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamagedError(f"Its safetensors header is corrupt ({error}).") from error
    check_size(size, promised)
    if size > promised:
        evidence = f"It has {size - promised:,} bytes more than its header describes."
        raise DamagedError(f"{evidence} Unsure: a resumed download may have appended a part twice.")
    return tensors
