"""The text that a model is calibrated on and the text that it is scored on: ours, or the user's."""

import io
from pathlib import Path

from aidemo.machine.platforms import DATA

# Tokenizers hold a whole text in memory, many times over. This is half a million tokens.
MAX_BYTES = 2 * 2**20


def calibration_text(path: str | Path | None = None) -> str:
    """What GPTQ and AWQ see while they quantize. It shares no passage with the evaluation text."""
    return _read(Path(path or DATA / "calibration.txt"))


def evaluation_text(path: str | Path | None = None) -> str:
    """What models are scored on."""
    return _read(Path(path or DATA / "evaluation.txt"))


def _read(path: Path) -> str:
    path = path.expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no text file at {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**20} MiB. Use a part of it.")
    return decode(path.read_bytes(), str(path))


def decode(data: bytes, what: str) -> str:
    """A user's text, without its byte-order mark and with plain line ends."""
    not_text = f"{what} is not UTF-8 text (is it UTF-16 or GBK?). Save it as plain UTF-8 text."
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read().strip()
    except UnicodeDecodeError:
        raise ValueError(not_text) from None
    if "\0" in text:
        raise ValueError(not_text)
    if not text:
        raise ValueError(f"{what} is empty. Give some text.")
    return text
