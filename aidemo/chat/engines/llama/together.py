"""Many prompts on llama.cpp. A step of 16 tokens costs about four steps of one."""

from collections import deque
from collections.abc import Callable
from typing import Any

import llama_cpp as lib

from .. import Steps
from ..local import Job
from .loop import Loop, Slot

SLOTS = 16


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
