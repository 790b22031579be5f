"""Choosing the next token with llama.cpp's samplers and, for a schema, its grammar."""

import ctypes
import math
import secrets
import weakref
from typing import Any

import llama_cpp as lib
import numpy as np

from ...errors import NonFiniteLogitsError, SchemaError
from ...sampling import PENALTY_WINDOW, Sampling
from ..local import Job
from .grammar import grammar_rules

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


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
        self._job, options, schema = job, job.turn.sampling, job.turn.schema
        self._size = lib.llama_vocab_n_tokens(vocab)
        self._row = ctypes.c_float * self._size
        self._chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        weakref.finalize(self, lib.llama_sampler_free, self._chain)
        for stage in _stages(options, self._size):
            lib.llama_sampler_chain_add(self._chain, stage)
        self._grammar: Any = None
        if schema is not None:
            rules = grammar_rules(schema).encode()
            self._grammar = lib.llama_sampler_init_grammar(vocab, rules, b"root")
            if not self._grammar:
                raise SchemaError("llama.cpp cannot make a grammar of this. Simplify its patterns.")
            weakref.finalize(self, lib.llama_sampler_free, self._grammar)

    def sample(self, ctx: Any, row: int) -> int:
        """Choose what follows the token in this row of the batch that was just decoded."""
        address = ctypes.addressof(lib.llama_get_logits_ith(ctx, row).contents)
        logits = np.frombuffer(self._row.from_address(address), np.float32)
        if not math.isfinite(logits[logits.argmax()]):  # argmax stops at the first NaN
            raise NonFiniteLogitsError
        self._job.discourage_circles(logits)
        if not self._grammar:
            return lib.llama_sampler_sample(self._chain, ctx, row)
        self._forbid_bad_json(logits)
        token = lib.llama_sampler_sample(self._chain, ctx, row)
        lib.llama_sampler_accept(self._grammar, token)
        return token

    def _forbid_bad_json(self, logits: np.ndarray) -> None:
        # Asking the grammar about every token is slow, so the likeliest are tried first.
        for count in (min(256, self._size), self._size):
            candidates = np.zeros(count, _CANDIDATE)
            candidates["id"] = np.argpartition(logits, -count)[-count:]
            candidates["logit"] = logits[candidates["id"]]
            pointer = candidates.ctypes.data_as(lib.llama_token_data_p)
            array: Any = ctypes.byref(lib.llama_token_data_array(pointer, count, -1, False))
            lib.llama_sampler_apply(self._grammar, array)
            if np.isfinite(candidates["logit"]).any():
                logits[:] = -np.inf
                logits[candidates["id"]] = candidates["logit"]
                return
        raise SchemaError("No token can continue this JSON: the schema allows no value.")
