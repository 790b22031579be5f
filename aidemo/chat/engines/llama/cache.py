"""Sharing a Llama's one KV cache between chats, and with code that uses the Llama directly."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import llama_cpp as lib
import numpy as np

from ...forks import new_lock
from ...shelf import Shelf, State
from ..local import ImageToken, Job, shared_start
from .loop import Loop, Slot

_WORTH_KEEPING = 32  # fewer tokens than this are quick to read again


def _pointer(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


class SharedCache:
    """Knows whose tokens are in the cache. It holds no reference to the Llama itself."""

    def __init__(self, llm: lib.Llama) -> None:
        self.lock, self._closed = new_lock(), llm.ctx is None
        with self.in_use():
            llm._stack.callback(self._close)  # llm.close() runs this before it frees anything
            self.loop = Loop(llm.ctx)
            kinds = lib.llama_model_is_recurrent, lib.llama_model_is_hybrid
            self.can_cut = not any(is_kind(llm.model) for is_kind in kinds)
        self.shelf, self.checkpoints = Shelf(), Shelf()
        self.vision: Any = None  # made for the first image
        self._job: Job | None = None  # job.tokens[: job.read] are in the cache
        self._chat: weakref.ref[object] | None = None
        self._mark = -1  # left in llm.input_ids[0], which the Llama overwrites when it is used
        self._length = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Goes around every call into llama.cpp, which crashes on a model that was freed."""
        with self.lock:
            if self._closed:
                raise ValueError("This model has been closed. Load it again.")
            yield

    def _close(self) -> None:
        self._closed = True  # a turn in another thread fails at its next step
        with self.lock:  # and until then, the model must stay
            self.vision = None

    def step(self, llm: lib.Llama, chat: object, slot: Slot) -> None:
        """Advance one chat. Anything else may have used the model since its last step."""
        with self.in_use():
            if llm.input_ids[0] != self._mark or self.loop.length(0) != self._length:
                self._job = None
            if self._job is not slot.job:
                self._mark -= 1  # a new one, because llm.load_state can bring an old one back
                # The Llama is told that its cache is empty, so it never relies on our tokens.
                llm.n_tokens, llm.input_ids[0] = 0, self._mark
                self._switch(chat, slot.job)
            job = slot.job
            try:
                if isinstance(token := job.tokens[job.read], ImageToken):
                    self.vision.read(self.loop.ctx, token, job.read)
                    job.read += sum(1 for _ in takewhile(token.__eq__, job.tokens[job.read :]))
                else:
                    self.loop.step([slot])
                if job.read == job.checkpoint:
                    self.checkpoints.put(chat, self.snapshot(job.tokens[: job.read]))
            finally:
                self._length = self.loop.length(0)

    def snapshot(self, tokens: list[int]) -> State:
        ctx = self.loop.ctx
        cache = np.empty(lib.llama_state_seq_get_size(ctx, 0), np.uint8)
        size = lib.llama_state_seq_get_data(ctx, _pointer(cache), cache.size, 0)
        return State(tokens, cache[:size], size)

    def _switch(self, chat: object, job: Job) -> None:
        held = self._job.tokens[: self._job.read] if self._job else []
        last_chat = self._chat() if self._chat else None
        self._job = None  # an interrupt from here on leaves the cache marked as unknown
        wanted = job.tokens[:-1]  # the last token is always read, to get its logits

        def usable(tokens: list[int]) -> int:
            shared = shared_start(tokens, wanted)
            return shared if self.can_cut or shared == len(tokens) else 0

        keep, kept = usable(held), [self.shelf.take(chat), self.checkpoints.get(chat)]
        own = max(filter(None, kept), key=lambda state: usable(state.tokens), default=None)
        if (
            last_chat not in (None, chat)
            and len(held) - keep >= _WORTH_KEEPING
            and self.shelf.make_room(lib.llama_state_seq_get_size(self.loop.ctx, 0))
        ):
            self.shelf.put(last_chat, self.snapshot(held))
        if own and (reusable := usable(own.tokens)) > keep:
            loaded = lib.llama_state_seq_set_data(self.loop.ctx, _pointer(own.cache), own.size, 0)
            keep = reusable if loaded else 0
        job.reuse(keep if self.loop.cut(0, keep) else 0)
        self._job, self._chat = job, weakref.ref(chat)
