"""Choosing the next token with llama.cpp's samplers."""

import ctypes
import secrets
import weakref
from typing import Any

import llama_cpp as lib
import numpy as np

from ...sampling import PENALTY_WINDOW, Sampling
from ..local import Job


def _stages(options: Sampling, size: int) -> list[Any]:
    top_k = options.top_k if options.temperature else 1
    stages = []
    if options.repeat_penalty and options.repeat_penalty != 1:
        if top_k and options.repeat_penalty > 1:
            # The penalty lowers at most PENALTY_WINDOW tokens, so the winners are among these.
            # That spares it a pass over the whole vocabulary, the slowest part of sampling.
            stages.append(lib.llama_sampler_init_top_k(top_k + PENALTY_WINDOW))
        penalty = (PENALTY_WINDOW, options.repeat_penalty, 0.0, 0.0)
        penalize: Any = lib.llama_sampler_init_penalties
        older = len(penalize.argtypes) == len(penalty)  # 0.3.30 takes no vocabulary size
        stages.append(penalize(*penalty) if older else penalize(size, *penalty))
    if not options.temperature:
        return [*stages, lib.llama_sampler_init_greedy()]
    seed = secrets.randbits(31) if options.seed is None else options.seed
    return [
        *stages,
        lib.llama_sampler_init_top_k(top_k),
        lib.llama_sampler_init_top_p(options.top_p, 1),
        lib.llama_sampler_init_min_p(options.min_p, 1),
        lib.llama_sampler_init_temp(options.temperature),
        lib.llama_sampler_init_dist(seed),
    ]


class Sampler:
    """The random choices of one reply."""

    def __init__(self, vocab: Any, job: Job) -> None:
        assert job.turn
        self._job, options = job, job.turn.sampling
        self._size = lib.llama_vocab_n_tokens(vocab)
        self._row = ctypes.c_float * self._size
        self._chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        weakref.finalize(self, lib.llama_sampler_free, self._chain)
        for stage in _stages(options, self._size):
            lib.llama_sampler_chain_add(self._chain, stage)

    def sample(self, ctx: Any, row: int) -> int:
        """Choose what follows the token in this row of the batch that was just decoded."""
        address = ctypes.addressof(lib.llama_get_logits_ith(ctx, row).contents)
        self._job.steer(np.frombuffer(self._row.from_address(address), np.float32))
        return lib.llama_sampler_sample(self._chain, ctx, row)
