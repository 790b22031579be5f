"""How the package talks to its user: notes, sizes, lists, and errors that name their fix."""

import re
import sys
import unicodedata
from collections.abc import Iterable


class FixableError(Exception):
    """Has its cause and its fix apart, so that a caller can offer a better fix."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}"


def printable(text: str) -> str:
    """Text from a model's file or from a log must not be able to steer a terminal."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)  # colours
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c)[0] != "C")


def size(count: float) -> str:
    """Bytes in the units that llama.cpp and nvidia-smi use."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def say(message: str) -> None:
    # A script's standard output may be a pipe that should hold only the reply. In a notebook,
    # standard error is painted red.
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    print(message, file=sys.stdout if in_notebook else sys.stderr, flush=True)


def some(names: Iterable[object], shown: int = 3) -> str:
    """The first few of many names: "a, b, c and 27 more"."""
    texts = [str(name)[:300] for name in names]
    rest = f" and {len(texts) - shown:,} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + rest
