"""The turn under way in a chat, as its reader and any other thread see it."""

import inspect
import threading
from collections.abc import Generator
from time import monotonic
from typing import Any

from .reply import Piece

PATIENCE_S = 2  # a web server never says that its client has gone; it just stops reading


class Stream(Generator[Piece, None, None]):
    def __init__(self, pieces: Generator[Piece, None, None], lock: threading.RLock) -> None:
        self._pieces, self._lock = pieces, lock
        self._readers = {threading.current_thread()}
        self.read_for: threading.Thread | None = None  # under asyncio, the event loop's thread
        self._last_read = monotonic()
        self._cut_off = False

    def send(self, value: None) -> Piece:
        with self._lock:
            if self._cut_off:
                raise RuntimeError(
                    f"This reply went unread for {PATIENCE_S} s, so another thread's turn ended "
                    "it. Give each conversation its own ChatSession."
                )
            self._readers.add(threading.current_thread())
            piece = next(self._pieces)
            self._last_read = monotonic()
            return piece

    def throw(self, *error: Any) -> Piece:
        with self._lock:
            return self._pieces.throw(*error)

    def give_way(self) -> bool:
        """End this turn for the sake of another, unless some other thread is still reading it."""
        readers = {self.read_for} if self.read_for else self._readers
        others = readers - {threading.current_thread()}
        if others and inspect.getgeneratorstate(self._pieces) != inspect.GEN_CLOSED:
            if monotonic() - self._last_read < PATIENCE_S:
                return False
            self._cut_off = True
        self.close()
        return True
