"""KV caches of chats that are waiting for their next turn, in memory and on disk."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .saved import write_atomically

SHELF_BYTES = 1024**3  # for each model


class State(NamedTuple):
    tokens: list[int]
    cache: Any
    size: int


class Shelf:
    """One state for each chat. The oldest go when it is full, and a deleted chat's at once."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[object, State] = WeakKeyDictionary()

    def get(self, chat: object) -> State | None:
        return self._states.get(chat)

    def take(self, chat: object) -> State | None:
        return self._states.pop(chat, None)

    def make_room(self, size: int) -> bool:
        """Clear space for a state of this size. False if it is larger than the whole shelf."""
        for chat in list(self._states):
            if size + sum(state.size for state in self._states.values()) > SHELF_BYTES:
                self.take(chat)
        return size <= SHELF_BYTES

    def put(self, chat: object, state: State) -> None:
        self.take(chat)
        self.make_room(state.size)
        self._states[chat] = state


def _checksum(tokens: list[int], cache: Any) -> int:
    return zlib.crc32(cache, zlib.crc32(repr(tokens).encode()))


def write_state(path: Path, model: str, state: State) -> None:
    """One line of JSON that says what this is, then the engine's own bytes."""
    checksum = _checksum(state.tokens, state.cache)
    header = {"model": model, "tokens": state.tokens, "checksum": checksum}
    write_atomically(path, json.dumps(header) + "\n", state.cache)


def read_state(path: Path, model: str) -> State | None:
    """None for a missing, damaged or foreign file: reading the chat again gives the same."""
    import numpy as np

    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(2**24))
            if header["model"] != model:
                return None
            cache = np.fromfile(file, np.uint8)
        sound = header["checksum"] == _checksum(header["tokens"], cache)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return State(header["tokens"], cache, cache.size) if sound else None
