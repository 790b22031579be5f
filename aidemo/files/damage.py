"""Reads one file, or says how it is damaged: empty, cut short, a Git LFS pointer, a web page."""

import json
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 200_000_000  # the largest real tokenizers are a fifth of this
CUT = "It was cut short, by an interrupted download or copy, a full disk, or its publisher."


class DamagedError(ValueError):
    """The message gives the evidence and the cause."""


def check_start(path: Path) -> None:
    """Refuse what downloads leave in place of a file of any format."""
    if not path.is_file():
        raise DamagedError("It is a link to nothing, or not a regular file.")
    with path.open("rb") as file:
        start = file.read(512)
    if not start.strip(b"\0"):
        found = "starts with zeros" if start else "is empty (0 bytes)"
        raise DamagedError(f"It {found}. A download or a save stopped before it began.")
    if start.startswith(b"version https://git-lfs"):
        cause = f"It is a Git LFS pointer of {path.stat().st_size} bytes, not the file itself."
        raise DamagedError(f"{cause} `git lfs pull` in the clone fetches the file.")
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        cause = "a login or error page, or a /blob/ address saved where /resolve/ was needed"
        raise DamagedError(f"It is a web page, not the file itself: {cause}.")


def read_bytes(path: Path, most: int = MAX_TEXT_BYTES) -> bytes:
    check_start(path)
    if (size := path.stat().st_size) > most:
        raise DamagedError(f"It has {size:,} bytes; no more than {most:,} are read.")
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


def check_size(size: int, promised: int) -> None:
    if size < promised:
        raise DamagedError(f"It has {size:,} bytes, but its header promises {promised:,}. {CUT}")
