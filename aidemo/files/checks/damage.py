"""Reads one file, or says how it is damaged: empty, cut short, a Git LFS pointer, a web page.

Only headers of weight files are read. Whether the files agree with each other is left to the
other modules.
"""

import json
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 200_000_000  # the largest real tokenizers are a fifth of this
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
CUT = "It was cut short, by an interrupted download or copy, a full disk, or its publisher."
_WIDTHS = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2, "I64": 8, "I8": 1, "U8": 1}


class DamagedError(ValueError):
    """The message gives the evidence and the cause."""


@dataclass(frozen=True)
class Tensor:
    file: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int = 0


def check_start(path: Path) -> None:
    """Refuse what downloads leave in place of a file of any format."""
    if not path.is_file():
        raise DamagedError("It is a link to nothing, or not a regular file.")
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise DamagedError("It is empty (0 bytes). A download or a save stopped before it began.")
    if not start.strip(b"\0"):
        raise DamagedError("It starts with zeros: a download made room for it and never filled it.")
    if start.startswith(b"version https://git-lfs"):
        raise DamagedError(
            f"It is a Git LFS pointer of {path.stat().st_size} bytes, not the file itself. "
            "The repository was cloned without Git LFS; `git lfs pull` in the clone fetches it."
        )
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise DamagedError(
            "It is a web page, not the file itself: a login or error page, "
            "or a /blob/ address saved where /resolve/ was needed."
        )


def read_bytes(path: Path) -> bytes:
    check_start(path)
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise DamagedError(f"It has {size:,} bytes; no more than {MAX_TEXT_BYTES:,} are read.")
    return path.read_bytes()


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno:,}, column {error.colno}"
        rest = error.doc[error.pos :].strip()
        # A cut can fall inside a string, or inside a word such as `true`.
        ends_early = len(rest) < 6 and not rest.endswith(("}", "]"))
        if ends_early or error.msg.startswith("Unterminated"):
            message = f"The JSON stops unfinished at {where}, after {len(data):,} bytes. {CUT}"
        else:
            message = f"It is not valid JSON at {where}: {error.msg}. Often an edit by hand."
        raise DamagedError(message) from error
    except UnicodeDecodeError as error:
        cause = CUT if error.end >= len(data) else "It was saved in another encoding."
        raise DamagedError(f"It is not UTF-8 at byte {error.start:,}. {cause}") from error
    except (RecursionError, ValueError) as error:
        raise DamagedError("Its JSON is nested too deeply, or holds an absurd number.") from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The format is 8 bytes of header length, a JSON header, then the tensors' bytes."""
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
        tensors, data_bytes = _parse_header(file.read(length), path.name)
    check_size(size, 8 + length + data_bytes)
    if size > 8 + length + data_bytes:
        raise DamagedError(
            f"It has {size - 8 - length - data_bytes:,} bytes more than its header describes. "
            "Unsure: a resumed download may have appended a part twice."
        )
    return tensors


def check_size(size: int, promised: int) -> None:
    if size < promised:
        raise DamagedError(f"It has {size:,} bytes, but its header promises {promised:,}. {CUT}")


def _parse_header(text: bytes, file: str) -> tuple[dict[str, Tensor], int]:
    tensors, data_bytes = {}, 0
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = (int(n) for n in entry["data_offsets"])
            shape = tuple(int(n) for n in entry["shape"])
            tensor = Tensor(file, str(entry["dtype"]), shape, end - begin)
            width = _WIDTHS.get(tensor.dtype)
            if width and math.prod(tensor.shape) * width != end - begin:
                raise ValueError(f"the size of {name} does not fit its shape")
            tensors[name], data_bytes = tensor, max(data_bytes, end)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamagedError(f"Its safetensors header is corrupt ({error}).") from error
    return tensors, data_bytes


def check_pickle(path: Path) -> None:
    """A .bin file is a zip archive, whose index comes last. Unpickling it would run code."""
    check_start(path)
    with path.open("rb") as file:
        if file.read(2) == b"PK" and not zipfile.is_zipfile(file):
            raise DamagedError(f"It is a zip archive that lacks its index. {CUT}")
