"""The engine for a transformers text-generation pipeline: safetensors, GPTQ or AWQ.

It calls the model one step at a time instead of running `generate` in a thread, so an error
or an interrupt reaches the caller like any other, and the KV cache is ours to keep.
"""

import copy
import inspect
import secrets
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers

from ..errors import library
from ..forks import new_lock
from ..sampling import Sampling
from ..shelf import Shelf, State
from ..turn import Turn
from . import Steps
from .local import Job, LocalEngine, shared_start
from .processor import Processor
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
    bos, variables = tokenizer.bos_token_id, dict(tokenizer.special_tokens_map)
    adds_bos, for_grammars = tokenizer.encode("a")[:1] == [bos], partial(_for_grammars, tokenizer)
    return Vocabulary(encode, control, added, variables, bos, adds_bos, for_grammars)


@lru_cache(maxsize=4)
def _for_grammars(tokenizer: Any) -> Any:
    return library("llguidance.hf", "Schemas need", "llguidance").from_tokenizer(tokenizer)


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
        job.steer(logits.numpy())
        scores, seen = logits[None], torch.tensor([job.recent()], dtype=torch.long)
        for stage in stages:
            scores = stage(seen, scores)
        if not options.temperature:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=random))

    return sample


class _Stoppable(torch.overrides.TorchFunctionMode):
    """A CPU takes seconds over a prompt, so it looks before each operation whether to stop."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._turn.check_cancelled()
        return function(*args, **kwargs or {})


_models: WeakKeyDictionary[Any, tuple[Shelf, Shelf, threading.RLock]] = WeakKeyDictionary()


class PipelineEngine(LocalEngine):
    longest_context: int

    def __init__(self, pipe: Any, template: str | None, thinking: bool | None) -> None:
        self.pipe, self.model, self.tokenizer = pipe, pipe.model, pipe.tokenizer
        shared = _models.setdefault(self.model, (Shelf(), Shelf(), new_lock()))
        self.shelf, self.checkpoints, self.lock = shared
        config = self.model.config.get_text_config()
        self.longest_context = getattr(config, "max_position_embeddings", None) or USUAL_CONTEXT
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this length, every cached position changes
            self.longest_context = rope["original_max_position_embeddings"]
        self.context_size = min(self.longest_context, USUAL_CONTEXT)
        self._recurrent = not hasattr(config, "num_attention_heads")
        self.can_cut = not self._recurrent and _can_cut(transformers.DynamicCache(config=config))
        # Given several tokens at once, transformers' first-generation Mamba layers forget the past.
        self._one_by_one = any(hasattr(module, "dt_proj") for module in self.model.modules())
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        self._accepts = inspect.signature(base.forward).parameters
        # Recent transformers calls it `cache`; older releases and repository code do not.
        names = [name for name in ("cache", "cache_params") if name in self._accepts]
        self._cache_name = names[0] if names else "past_key_values"
        if template is None and self.tokenizer.chat_template:
            template = self.tokenizer.get_chat_template()
        template = template or getattr(pipe.processor, "chat_template", None)
        listed = self.model.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        super().__init__(Prompter(template, read_vocabulary(self.tokenizer)), ends, thinking)

    @cached_property
    def processor(self) -> Processor:
        if "pixel_values" not in self._accepts:
            raise ValueError("This model cannot see images. Load a vision model.")
        return Processor(self.pipe)

    def image_tokens(self, url: str) -> list[int]:
        return self.processor.tokens(url)

    def decoder(self, hidden: set[int]) -> Callable[[int], str]:
        # A token's text can depend on its neighbours, so the piece before it is decoded too.
        before: list[int] = []
        pending: list[int] = []
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)

        def to_text(token: int) -> str:
            if token in hidden:
                return ""
            pending.append(token)
            text = decode(before + pending)
            if text.endswith("\ufffd") and len(pending) < 32:  # only part of a character so far
                return ""
            piece = text[len(decode(before)) :]
            before[:], pending[:] = pending, []
            return piece

        return to_text

    def steps(self, turn: Turn) -> Steps:
        job = self.job(turn)
        with self.lock:
            kept = [self.shelf.take(self), self.checkpoints.get(self)]
        cache = None
        for state in filter(None, kept):
            keep = shared_start(state.tokens, job.tokens[:-1])
            # Some models place an image only when they read the prompt from its start.
            same_images = min(state.tokens[keep:] + job.tokens[keep:]) >= 0
            if keep and same_images and (keep == len(state.tokens) or _can_cut(state.cache)):
                cache = copy.deepcopy(state.cache) if state is kept[1] else state.cache
                if keep < len(state.tokens):
                    cache.crop(keep - len(state.tokens))
                job.reuse(keep)
                break
        yield from self._decode([job], cache)

    def run_many(self, turns: list[Turn]) -> Steps:
        jobs = sorted(self.jobs(turns), key=lambda job: len(job.tokens))  # alike lengths pad least
        while jobs:
            batch = [jobs.pop()]
            rows = min(BATCH_ROWS, 2 * self.context_size // batch[0].limit)
            batch += [jobs.pop() for _ in range(min(rows - 1, len(jobs)))]
            yield from self._decode(batch, None)

    def _decode(self, jobs: list[Job], cache: Any) -> Steps:
        """Continue these jobs side by side. Shorter prompts are padded on the left."""
        for job in jobs:
            job.reuse(job.read)
            self.start_guide(job)
        samplers = {job: sampler(job.turn.sampling) for job in jobs if job.turn}
        width, alone, turn = max(len(job.tokens) for job in jobs), len(jobs) == 1, jobs[0].turn
        padding = {job: [0] * (width - len(job.tokens)) for job in jobs}
        jobs, start = [job for job in jobs if job.running], jobs[0].read
        while jobs:
            # A schema forces runs of different lengths, and a batch has one width.
            end = min(len(padding[job]) + job.pause for job in jobs)
            if self._one_by_one and start:
                end = start + 1
            elif not self._one_by_one and min(jobs[0].tokens[jobs[0].read :]) >= 0:
                end = min(end, start + PREFILL_TOKENS)
            rows = [(padding[job] + job.tokens)[start:end] for job in jobs]
            mask = torch.tensor([(padding[job] + [1] * end)[:end] for job in jobs])
            stoppable = _Stoppable(turn) if end > start + 1 and turn and turn.cancelled else None
            with self.lock, torch.inference_mode():
                self.shelf.take(self)  # an error in the middle would leave the cache half updated
                with stoppable or nullcontext():
                    logits, cache = self._forward(rows, mask.to(self.model.device), cache)
                if alone:
                    self.shelf.put(self, state := State(jobs[0].tokens[:end], cache, _size(cache)))
                    if end == jobs[0].checkpoint:
                        self.checkpoints.put(self, state._replace(cache=copy.deepcopy(cache)))
                for job, row in zip(jobs, logits, strict=True):
                    job.read = max(end - len(padding[job]), 0)
                    if job.read == len(job.tokens):
                        job.add(samplers[job](job, row))
                live = [row for row, job in enumerate(jobs) if job.running]
                if 0 < len(live) < len(jobs):
                    cache.reorder_cache(torch.tensor(live))
            jobs, start = [jobs[row] for row in live], end
            yield

    def _forward(self, rows: list[list[int]], mask: Any, cache: Any) -> tuple[Any, Any]:
        """Read the tokens, and give the logits for what follows each row."""
        ids, has_images = torch.tensor(rows, device=mask.device), min(rows[0]) < 0
        # Qwen's vision models give an image fewer positions than it has tokens.
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -len(rows[0]) :] + getattr(
            cache, "shift", 0
        )
        optional = {"position_ids": None if has_images else positions, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._accepts}
        if self._recurrent:  # it looks back at no tokens, so its mask covers only the new ones
            mask = mask[:, -len(rows[0]) :]
        inputs |= {"input_ids": ids, "attention_mask": mask, self._cache_name: cache}
        inputs |= self.processor.inputs(rows[0]) if has_images else {}
        output = self.model(**inputs, use_cache=True)
        if (cache := getattr(output, self._cache_name, None)) is None:
            raise RuntimeError("This model returns no KV cache, so ChatSession cannot run it.")
        if has_images:
            cache.shift = getattr(self.model.base_model, "rope_deltas", 0)
        return output.logits[:, -1].float().cpu(), cache


def _can_cut(cache: Any) -> bool:
    """Sliding-window and recurrent layers have already forgotten what they would need."""
    layers = getattr(cache, "layers", [None])
    return all(type(layer) is transformers.cache_utils.DynamicLayer for layer in layers)


def _size(cache: Any) -> int:
    values = (value for layer in getattr(cache, "layers", []) for value in vars(layer).values())
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
