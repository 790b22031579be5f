"""The engine for a plain llama_cpp.Llama, which stays usable directly between turns."""

import codecs
import ctypes
import hashlib
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import llama_cpp as lib
from llama_cpp.llama_chat_format import guess_chat_format_from_gguf_metadata

from ...content.messages import Message
from ...errors import TemplateError, library
from ...forks import new_lock
from ...shelf import read_state, write_state
from ...turn import Turn
from .. import Steps
from ..local import Job, LocalEngine, shared_start
from ..prompter import Prompter, Vocabulary
from .cache import SharedCache
from .draft import Drafter
from .loop import SLOTS, Loop, Slot, decode_together, second_context
from .sampler import Sampler


def own_template(llm: lib.Llama) -> str | None:
    """The template in the file. A format that the user chose is never silently replaced by it."""
    template, chosen = llm.metadata.get("tokenizer.chat_template"), llm.chat_format
    # When the user chooses nothing, the library itself fills chat_format with one of these.
    automatic = guess_chat_format_from_gguf_metadata(llm.metadata) if template else "llama-2"
    if llm.chat_handler is None:
        if chosen in (None, automatic, "chat_template.default"):
            return template
        if named := llm.metadata.get(f"tokenizer.{chosen}"):
            return named
    choice = "a chat_handler" if llm.chat_handler else f"chat_format={chosen!r}"
    raise TemplateError(
        f"This Llama was made with {choice}, which a ChatSession cannot follow. Load it without "
        "that to use the model's own template, or pass the format as Jinja text with template=."
    )


def read_vocabulary(llm: lib.Llama) -> Vocabulary:
    vocab: Any = lib.llama_model_get_vocab(llm.model)

    def text(token: int) -> str:
        return lib.llama_vocab_get_text(vocab, token).decode(errors="replace") if token >= 0 else ""

    def encode(prompt: str) -> list[int]:
        data = prompt.encode()
        tokens = (lib.llama_token * (2 * len(data) + 8))()
        count = lib.llama_tokenize(vocab, data, len(data), tokens, len(tokens), False, True)
        return tokens[:count]

    @lru_cache(maxsize=1)
    def for_grammars() -> Any:
        module = library("llguidance.llamacpp", "Schemas need", "llguidance")
        return module.lltokenizer_from_vocab(vocab)

    control, added = {}, {}
    for token in range(llm.n_vocab()):
        attributes = lib.llama_vocab_get_attr(vocab, token)
        if attributes & (lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN):
            control[text(token)] = token
        elif attributes & lib.LLAMA_TOKEN_ATTR_USER_DEFINED:
            added[text(token)] = token
    bos = llm.token_bos()
    variables = {"bos_token": text(bos), "eos_token": text(llm.token_eos())}
    adds_bos = lib.llama_vocab_get_add_bos(vocab)
    first = bos if bos >= 0 else None
    return Vocabulary(encode, control, added, variables, first, adds_bos, for_grammars)


def identity(llm: lib.Llama) -> str:
    """Everything that a saved KV cache depends on: the files, the library and the settings."""
    paths: Any = [llm.model_path, llm.lora_path, getattr(llm, "projector", None)]
    paths = [path for path in paths if path and os.path.exists(path)]
    files = [(os.path.realpath(p), os.path.getsize(p), os.path.getmtime(p)) for p in paths]
    names = [field[0] for field in llm.context_params._fields_]
    names = [name for name in names if name.startswith(("rope", "yarn", "type_", "att", "flash"))]
    settings = [getattr(llm.context_params, name) for name in names]
    settings += [getattr(llm, "image_tokens", None), llm.model_params.n_gpu_layers != 0]
    facts = (lib.__version__, files, settings, llm.lora_scale, llm.kv_overrides, llm.metadata)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


_models: WeakKeyDictionary[lib.Llama, tuple[SharedCache, Vocabulary, str]] = WeakKeyDictionary()
_models_lock = new_lock()


class LlamaEngine(LocalEngine):
    def __init__(self, llm: lib.Llama, template: str | None, thinking: bool | None) -> None:
        self.llm = llm
        with _models_lock:
            if llm not in _models:
                with (shared := SharedCache(llm)).in_use():
                    _models[llm] = shared, read_vocabulary(llm), identity(llm)
        self.cache, vocabulary, self._identity = _models[llm]
        self.lock, self.can_cut = self.cache.lock, self.cache.can_cut
        special = [*vocabulary.control.values(), *vocabulary.added.values()]
        with self.cache.in_use():
            self.context_size = self.longest_context = llm.n_ctx()
            self._vocab: Any = lib.llama_model_get_vocab(llm.model)
            ends = [token for token in special if lib.llama_vocab_is_eog(self._vocab, token)]
            ends.append(llm.token_eos())
        prompter = Prompter(own_template(llm) if template is None else template, vocabulary)
        super().__init__(prompter, ends, thinking)

    def tokens(self, messages: list[Message], turn: Turn) -> tuple[list[int], str]:
        with self.cache.in_use():
            return super().tokens(messages, turn)

    def image_tokens(self, url: str) -> list[int]:
        if not getattr(self.llm, "projector", None):
            fix = "Load a vision model, or name its mmproj file: load(model, projector=FILE)."
            raise ValueError(f"This model cannot see images: it has no projector. {fix}")
        from .vision import Vision

        self.cache.vision = self.cache.vision or Vision(self.llm)
        return self.cache.vision.tokens(url)

    def decoder(self, hidden: set[int]) -> Callable[[int], str]:
        vocab, buffer = self._vocab, ctypes.create_string_buffer(1024)
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # waits for a whole character

        def to_text(token: int) -> str:
            length = lib.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
            return "" if token in hidden else utf8.decode(buffer.raw[: max(length, 0)])

        return to_text

    def steps(self, turn: Turn) -> Steps:
        yield from self._alone(self.job(turn))

    def run_many(self, turns: list[Turn]) -> Steps:
        jobs = self.jobs(turns)
        if not jobs:
            return
        prefix = jobs[0].tokens
        for job in jobs:
            prefix = prefix[: shared_start(prefix, job.tokens[:-1])]
        needs = sorted((job.limit - len(prefix) for job in jobs), reverse=True)
        cells = min(len(prefix) + sum(needs[:SLOTS]), 2 * self.context_size)
        with self.cache.in_use():
            ctx = second_context(self.llm, cells) if len(jobs) > 1 else None
            if not ctx:
                for job in jobs:
                    yield from self._alone(job)
                return
            try:
                for _ in decode_together(Loop(ctx), cells, prefix, jobs, self._slot):
                    with self.cache.in_use():
                        yield
            finally:
                lib.llama_free(ctx)

    def save_state(self, turn: Turn, path: Path) -> None:
        with self.cache.in_use():
            prompt, _ = self.fit(turn)
            # Stop before the next question, whatever it is: some caches cannot be cut back.
            *history, _ = turn.window.without(turn.reply.dropped_turns)
            history.append({"role": "user", "content": "?"})
            other, _ = self.tokens(history, turn)
            if tokens := prompt[: shared_start(prompt, other)]:
                slot = Slot(Job(tokens))
                while slot.job.read < len(tokens):
                    self.cache.step(self.llm, self, slot)
                write_state(path, self._identity, self.cache.snapshot(tokens))

    def load_state(self, path: Path) -> None:
        if state := read_state(path, self._identity):
            with self.lock:
                self.cache.shelf.put(self, state)

    def _alone(self, job: Job) -> Steps:
        slot = self._slot(job)
        while job.running:
            self.cache.step(self.llm, self, slot)
            yield

    def _slot(self, job: Job) -> Slot:
        assert job.turn
        with self.cache.in_use():
            sampler = Sampler(self._vocab, job)
            self.start_guide(job)
        drafter = Drafter() if job.turn.sampling.draft else job.guide
        # A wrong guess must be cut from the cache, and an image cannot be guessed at all.
        return Slot(job, 0, sampler, drafter if self.can_cut and min(job.tokens) >= 0 else None)
