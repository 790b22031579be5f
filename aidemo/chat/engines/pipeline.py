"""The engine for a transformers text-generation pipeline: safetensors, GPTQ or AWQ.

It calls the model one step at a time instead of running `generate` in a thread, so an error
or an interrupt reaches the caller like any other, and the KV cache is ours to keep.
"""

import inspect
import secrets
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers

from ..errors import NonFiniteLogitsError, SchemaError
from ..forks import new_lock
from ..sampling import Sampling
from ..shelf import Shelf, State
from ..turn import Turn
from .base import Steps
from .local import Job, LocalEngine, shared_start
from .prompter import Prompter, Vocabulary

BATCH_ROWS = 16
USUAL_CONTEXT = 8192  # the KV cache of a full trained context seldom fits in memory
PREFILL_TOKENS = 512  # a long prompt is read in parts, to bound memory


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    tokens = tokenizer.added_tokens_decoder.items()
    control = {token.content: index for index, token in tokens if token.special}
    added = {token.content: index for index, token in tokens if not token.special}
    bos = tokenizer.bos_token_id
    adds_bos = tokenizer.encode("a")[:1] == [bos]
    return Vocabulary(encode, control, added, dict(tokenizer.special_tokens_map), bos, adds_bos)


def sampler(options: Sampling) -> Callable[[Job, Any], int]:
    """The same stages in the same order as llama.cpp's, so that the options mean the same."""
    stages = []
    if options.repeat_penalty and options.repeat_penalty != 1:
        stages.append(transformers.RepetitionPenaltyLogitsProcessor(float(options.repeat_penalty)))
    if options.temperature:
        stages += [transformers.TopKLogitsWarper(options.top_k)] if options.top_k else []
        stages += [
            transformers.TopPLogitsWarper(options.top_p),
            transformers.MinPLogitsWarper(options.min_p),
            transformers.TemperatureLogitsWarper(float(options.temperature)),
        ]
    seed = secrets.randbits(31) if options.seed is None else options.seed
    random = torch.Generator().manual_seed(seed)

    def sample(job: Job, logits: Any) -> int:
        if not logits.max().isfinite():
            raise NonFiniteLogitsError
        job.discourage_circles(logits)
        scores, seen = logits[None], torch.tensor([job.recent()], dtype=torch.long)
        for stage in stages:
            scores = stage(seen, scores)
        if not options.temperature:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=random))

    return sample


_models: WeakKeyDictionary[Any, tuple[Shelf, threading.RLock]] = WeakKeyDictionary()


class PipelineEngine(LocalEngine):
    longest_context: int

    def __init__(self, pipe: Any, template: str | None, thinking: bool | None) -> None:
        self.model, self.tokenizer = pipe.model, pipe.tokenizer
        self.shelf, self.lock = _models.setdefault(self.model, (Shelf(), new_lock()))
        config = self.model.config.get_text_config()
        self.longest_context = getattr(config, "max_position_embeddings", None) or USUAL_CONTEXT
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this length, every cached position changes
            self.longest_context = rope["original_max_position_embeddings"]
        self.context_size = min(self.longest_context, USUAL_CONTEXT)
        self._recurrent = not hasattr(config, "num_attention_heads")
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        self._accepts = inspect.signature(base.forward).parameters
        # Recent transformers calls it `cache`; older releases and repository code do not.
        names = [name for name in ("cache", "cache_params") if name in self._accepts]
        self._cache_name = names[0] if names else "past_key_values"
        if template is None and self.tokenizer.chat_template:
            template = self.tokenizer.get_chat_template()
        listed = self.model.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        super().__init__(Prompter(template, read_vocabulary(self.tokenizer)), ends, thinking)

    def decoder(self) -> Callable[[int], str]:
        # A token's text can depend on its neighbours, so the piece before it is decoded too.
        before: list[int] = []
        pending: list[int] = []

        def decode(tokens: list[int]) -> str:
            return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

        def to_text(token: int) -> str:
            if token in self.hidden:
                return ""
            pending.append(token)
            text = decode(before + pending)
            if text.endswith("\ufffd") and len(pending) < 32:  # only part of a character so far
                return ""
            piece = text[len(decode(before)) :]
            before[:], pending[:] = pending, []
            return piece

        return to_text

    def job(self, turn: Turn) -> Job:
        if turn.schema is not None:
            fix = "Use a GGUF model, such as aidemo.load('NAME:Q8_0'), or a server."
            raise SchemaError(f"A transformers pipeline cannot enforce a schema. {fix}")
        return super().job(turn)

    def steps(self, turn: Turn) -> Steps:
        job = self.job(turn)
        with self.lock:
            state = self.shelf.take(self)
        keep = shared_start(state.tokens, job.tokens[:-1]) if state else 0
        cache = _cut(state, keep) if state and keep else None
        job.reuse(keep if cache is not None else 0)
        yield from self._decode([job], cache)

    def run_many(self, turns: list[Turn]) -> Steps:
        jobs = sorted(self.jobs(turns), key=lambda job: len(job.tokens))  # alike lengths pad least
        while jobs:
            batch = [jobs.pop()]
            rows = min(BATCH_ROWS, 2 * self.context_size // batch[0].limit)
            batch += [jobs.pop() for _ in range(min(rows - 1, len(jobs)))]
            for job in batch:
                job.reuse(0)
            yield from self._decode(batch, None)

    def _decode(self, jobs: list[Job], cache: Any) -> Steps:
        """Continue these jobs side by side. Shorter prompts are padded on the left."""
        samplers = {job: sampler(job.turn.sampling) for job in jobs if job.turn}
        width, alone = max(len(job.tokens) for job in jobs), len(jobs) == 1
        mask = torch.tensor([[0] * (width - len(j.tokens)) + [1] * len(j.tokens) for j in jobs])
        unread = [[0] * (width - len(job.tokens)) + job.tokens[job.read :] for job in jobs]
        while jobs:
            with self.lock, torch.inference_mode():
                self.shelf.take(self)  # an error in the middle would leave the cache half updated
                logits, cache = self._forward(torch.tensor(unread), mask, cache)
                if alone:
                    self.shelf.put(self, State(jobs[0].tokens[:], cache, _size(cache)))
                for job, row in zip(jobs, logits, strict=True):
                    job.add(samplers[job](job, row))
                live = [row for row, job in enumerate(jobs) if job.running]
                if 0 < len(live) < len(jobs):
                    cache.reorder_cache(torch.tensor(live))
            jobs = [jobs[row] for row in live]
            mask = torch.nn.functional.pad(mask[live], (0, 1), value=1)
            unread = [job.tokens[-1:] for job in jobs]
            yield

    def _forward(self, unread: Any, mask: Any, cache: Any) -> tuple[Any, Any]:
        """Read the tokens, and give the logits for what follows each row."""
        device, end = self.model.device, mask.shape[1] - unread.shape[1]
        name = self._cache_name
        for part in unread.split(PREFILL_TOKENS, dim=1):
            end += part.shape[1]
            seen = mask[:, :end].to(device)
            positions = (seen.cumsum(1) - 1).clamp(min=0)[:, -part.shape[1] :]
            optional = {"position_ids": positions, "logits_to_keep": 1}
            inputs = {k: v for k, v in optional.items() if k in self._accepts}
            if self._recurrent:  # it looks back at no tokens, so its mask covers only the new ones
                seen = seen[:, -part.shape[1] :]
            inputs |= {"input_ids": part.to(device), "attention_mask": seen, name: cache}
            output = self.model(**inputs, use_cache=True)
            cache = getattr(output, name, None)
            if cache is None:
                raise RuntimeError("This model returns no KV cache, so ChatSession cannot run it.")
        return output.logits[:, -1].float().cpu(), cache


def _cut(state: State, keep: int) -> Any:
    """The cache with only its first `keep` tokens, or None if it cannot be cut back."""
    if keep == len(state.tokens):
        return state.cache
    # Sliding-window and recurrent layers have already forgotten what they would need.
    layers = getattr(state.cache, "layers", [None])
    if any(type(layer) is not transformers.cache_utils.DynamicLayer for layer in layers):
        return None
    state.cache.crop(keep - len(state.tokens))
    return state.cache


def _size(cache: Any) -> int:
    values = (value for layer in getattr(cache, "layers", []) for value in vars(layer).values())
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
