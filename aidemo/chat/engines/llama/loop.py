"""The one decoding loop for llama.cpp: a chat, a chat with drafts, or many prompts at once.

Each step gives the model every token that it has not read yet, and samples what comes next.
A long prompt, one new token, a guessed draft and sixteen replies side by side differ only in
which rows are in the batch.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import llama_cpp as lib

from .. import Steps
from ..guide import Guide
from ..local import Job
from .draft import Drafter
from .sampler import Sampler

SLOTS = 16  # a step of 16 tokens costs about four steps of one


@dataclass(eq=False)
class Slot:
    """A job and the sequence of the KV cache in which it runs."""

    job: Job
    sequence: int = 0
    sampler: Sampler | None = None
    drafter: Drafter | Guide | None = None


Row = tuple[Slot, int, int]  # whose token it is, its position, and the token


class Loop:
    def __init__(self, ctx: Any) -> None:
        self.ctx = ctx
        self.memory = lib.llama_get_memory(ctx)
        self._capacity = lib.llama_n_batch(ctx)
        self._batch = lib.llama_batch_init(self._capacity, 0, 1)
        weakref.finalize(self, lib.llama_batch_free, self._batch)

    def step(self, slots: list[Slot]) -> None:
        rows: list[Row] = []
        guesses = []
        for slot in slots:
            job, guess = slot.job, []
            if slot.drafter and len(job.tokens) > job.prompt_tokens:
                guess = slot.drafter.guess(job.tokens, room=job.limit - len(job.tokens) - 1)
            text = takewhile(lambda token: token >= 0, job.tokens[job.read : job.pause])
            unread = [*text, *guess]  # an image is read in a step of its own
            rows += [(slot, position, token) for position, token in enumerate(unread, job.read)]
            if guess:
                guesses.append((slot, len(job.tokens), len(guess)))
        for start in range(0, len(rows), self._capacity):
            batch = rows[start : start + self._capacity]
            self._decode(batch)
            self._sample(batch)
        for slot, known, guessed in guesses:
            assert slot.drafter
            slot.drafter.learn(guessed, accepted=slot.job.read - known)
            if not self.cut(slot.sequence, slot.job.read):
                slot.job.read, slot.drafter = 0, None

    def length(self, sequence: int) -> int:
        return lib.llama_memory_seq_pos_max(self.memory, sequence) + 1

    def cut(self, sequence: int, length: int) -> bool:
        """Keep only the first `length` tokens. A cache that cannot is emptied, giving False.

        Recurrent models refuse, and a sliding-window cache may have lost the tokens needed.
        """
        if self.length(sequence) == length:
            return True
        if (
            lib.llama_memory_seq_pos_min(self.memory, sequence) == 0
            and lib.llama_memory_seq_rm(self.memory, sequence, length, -1)
            and self.length(sequence) == length
        ):
            return True
        lib.llama_memory_seq_rm(self.memory, sequence, -1, -1)
        return False

    def _decode(self, rows: list[Row]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, (slot, position, token) in enumerate(rows):
            batch.token[index] = token
            batch.pos[index] = position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = slot.sequence
            batch.logits[index] = position >= len(slot.job.tokens) - 1
        turn = rows[0][0].job.turn
        if len(rows) > 1 and turn and turn.cancelled:
            # A CPU takes seconds over one batch, so it asks between operations whether to stop.
            ask: Any = lib.ggml_abort_callback(lambda _, asked=turn.cancelled: asked.is_set())
            lib.llama_set_abort_callback(self.ctx, ask, None)
            code = lib.llama_decode(self.ctx, batch)
            lib.llama_set_abort_callback(self.ctx, lib.ggml_abort_callback(), None)
            turn.check_cancelled()
        else:
            code = lib.llama_decode(self.ctx, batch)
        if code:
            raise RuntimeError(
                f"llama.cpp could not run the model (llama_decode returned {code}). Memory is "
                "the usual cause: load it with a smaller n_ctx or fewer n_gpu_layers."
            )

    def _sample(self, rows: list[Row]) -> None:
        for index, (slot, position, token) in enumerate(rows):
            job = slot.job
            # A guessed row counts only if the model has just chosen that very token itself.
            # So drafts change neither the distribution nor the random numbers of a seed.
            if position == job.read < len(job.tokens) and job.tokens[position] == token:
                job.read += 1
                if slot.sampler and job.running and job.read == len(job.tokens):
                    job.add(slot.sampler.sample(self.ctx, index))


def second_context(llm: lib.Llama, cells: int) -> Any:
    """A context for several sequences on the same weights, or None if it cannot be had."""
    if llm.lora_path:  # an adapter belongs to the Llama's own context
        return None
    params = lib.llama_context_params.from_buffer_copy(llm.context_params)
    params.n_ctx = max(cells, 256)  # with fewer cells than sequences, llama.cpp aborts
    params.n_seq_max, params.kv_unified = SLOTS + 1, True
    params.n_batch = max(params.n_batch, SLOTS + 1)
    return lib.llama_init_from_model(llm.model, params)


def decode_together(
    loop: Loop, cells: int, prefix: list[int], jobs: list[Job], make_slot: Callable[[Job], Slot]
) -> Steps:
    """Read the common `prefix` once, then keep every slot busy until the jobs are done."""
    if prefix:
        loop.step([Slot(Job(prefix), sequence=SLOTS)])
    waiting, running = deque(jobs), list[Slot]()
    jobs.clear()  # so that each job is freed as it ends
    while waiting or running:
        for sequence in sorted(set(range(SLOTS)) - {slot.sequence for slot in running}):
            used = len(prefix) + sum(slot.job.limit - len(prefix) for slot in running)
            if not waiting or used + waiting[0].limit - len(prefix) > cells:
                break
            slot = make_slot(waiting.popleft())
            slot.sequence = sequence
            lib.llama_memory_seq_cp(loop.memory, SLOTS, sequence, -1, -1)
            slot.job.reuse(len(prefix))
            running.append(slot)
        running.sort(key=lambda slot: slot.sequence)
        loop.step(running)
        for slot in running:
            if not slot.job.running:
                loop.cut(slot.sequence, 0)
        running = [slot for slot in running if slot.job.running]
        yield
