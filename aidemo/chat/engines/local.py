"""What the two engines that run in this process share: a turn as a job over token ids."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ..content.calls import MARKERS
from ..content.messages import Message, text_of
from ..errors import ContextOverflowError, NonFiniteLogitsError
from ..sampling import ESCAPE_PENALTY, PENALTY_WINDOW
from ..turn import Turn
from ..window import choose_dropped
from . import Engine
from .guide import Guide
from .prompter import Prompter, is_reasoning_token

MOST_CHARACTERS_PER_TOKEN = 32  # real text has 1 to 5; far longer input is refused unread
SHORTEST_ANSWER = 16
CPU_IMAGE_TOKENS = 256  # a model's own, finer cut of a photograph takes a CPU minutes


class ImageToken(int):
    """Stands in a prompt for part of a picture. No real token is negative, and each tile has
    its own number, so a cache is reused for pictures just as it is for text."""

    url: str
    tile: int
    cells: float  # some models put several cells of the KV cache at one position

    def __new__(cls, url: str, tile: int = 0, cells: float = 1) -> "ImageToken":
        digest = hashlib.sha256(f"{tile} {url}".encode()).hexdigest()
        token = super().__new__(cls, -1 - int(digest[:12], 16))
        token.url, token.tile, token.cells = url, tile, cells
        return token


def cells_for(tokens: list[int]) -> int:
    return len(tokens) + round(sum(t.cells - 1 for t in tokens if isinstance(t, ImageToken)))


@dataclass(eq=False)
class Job:
    """A row of tokens that a model reads and, if it belongs to a turn, continues."""

    tokens: list[int]  # the prompt, then the reply so far
    turn: Turn | None = None
    limit: int = 0  # the length at which the reply is cut
    ends: frozenset[int] = frozenset()
    to_text: Callable[[int], str] = str
    read: int = 0  # how many of the tokens are in the KV cache
    checkpoint: int = 0  # where to keep a copy of a cache that cannot be cut back
    guide: Guide | None = None
    prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = self._written = len(self.tokens)

    @property
    def running(self) -> bool:
        return self.turn is not None and not self.turn.finished

    def reuse(self, count: int) -> None:
        """The first `count` tokens are in the cache already."""
        self.read = count
        if self.turn and self.turn.reply.cached_tokens is None:
            self.turn.reply.cached_tokens = count

    @property
    def pause(self) -> int:
        """How far the model may read now."""
        return self.checkpoint if self.read < self.checkpoint else len(self.tokens)

    def recent(self) -> list[int]:
        """The tokens that a repetition penalty applies to."""
        return self.tokens[max(self.prompt_tokens, len(self.tokens) - PENALTY_WINDOW) :]

    def steer(self, logits: Any) -> None:
        """Change the logits, a numpy array, before a token is sampled from them."""
        best = logits[logits.argmax()]  # argmax stops at the first NaN
        if not math.isfinite(best) or (best == logits[0] and best == logits.min()):
            raise NonFiniteLogitsError
        # A penalty from the first token on would spoil copies and edits, so the default waits.
        if self.turn and self.turn.loop.circling and self.turn.sampling.repeat_penalty is None:
            for token in set(self.recent()):
                logits[token] *= 1 / ESCAPE_PENALTY if logits[token] > 0 else ESCAPE_PENALTY
        if self.guide:
            self.guide.forbid(logits, self.ends)

    def add(self, token: int) -> None:
        """Take the token that was sampled next, and those that a schema forces after it."""
        assert self.turn
        ended = token in self.ends
        if not ended:
            self.tokens += [token, *(self.guide.follow([token]) if self.guide else [])]
        while self._written < min(len(self.tokens), self.limit) and self.running:
            self._written += 1
            self.turn.reply.new_tokens = self._written - self.prompt_tokens
            self.turn.write(self.to_text(self.tokens[self._written - 1]))
        if len(self.tokens) <= self.limit and (ended or (self.guide and self.guide.complete())):
            self.turn.finish("stop")
        elif len(self.tokens) >= self.limit:
            self.turn.finish("length")


def shared_start(a: list[int], b: list[int]) -> int:
    """How many tokens two rows have in common from the start."""
    different = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(different, min(len(a), len(b)))


class LocalEngine(Engine):
    context_size: int
    can_cut = True  # False for a recurrent or hybrid model

    def __init__(self, prompter: Prompter, ends: Iterable[int], thinking: bool | None) -> None:
        self.prompter, self.thinking = prompter, thinking
        self.ends = frozenset(t for t in (*ends, prompter.end_of_turn) if t is not None)
        # Control tokens are not for the reader, but those around reasoning must reach the filter.
        self.hidden = {
            token
            for text, token in prompter.vocabulary.control.items()
            if not is_reasoning_token(text, prompter.template)
        }

    @abstractmethod
    def decoder(self, hidden: set[int]) -> Callable[[int], str]:
        """A function that turns one reply's tokens into text, keeping split characters whole."""

    @abstractmethod
    def image_tokens(self, url: str) -> list[int]:
        """What stands for this picture in a prompt. A model that cannot see raises ValueError."""

    @property
    def knows_tools(self) -> bool:
        return self.prompter.syntax is not None

    def prompt(self, turn: Turn) -> str:
        self.fit(turn)
        messages = turn.window.without(turn.reply.dropped_turns)
        return self.prompter.text(messages, self.thinks(turn), turn.tools)

    def tokens(self, messages: list[Message], turn: Turn) -> tuple[list[int], str]:
        return self.prompter.tokens(messages, self.thinks(turn), turn.tools, self.image_tokens)

    def job(self, turn: Turn) -> Job:
        tokens, tag = self.fit(turn)
        syntax = self.prompter.syntax if turn.tools else None
        turn.begin(tag, self.prompter.template, syntax.openings if syntax else ())
        control = self.prompter.vocabulary.control
        hidden = self.hidden - {control.get(text) for text in MARKERS.split() if syntax}
        turn.reply.prompt_tokens, turn.reply.new_tokens = cells_for(tokens), 0
        free = self.context_size - turn.reply.prompt_tokens
        limit = len(tokens) + min(turn.sampling.max_tokens or free, free)
        job = Job(tokens, turn, limit, self.ends, self.decoder(hidden))
        if not self.can_cut and turn.shown and turn.streamed:
            # The next prompt may differ from here on, as when it leaves out an opening <think>.
            chat = turn.window.without(turn.reply.dropped_turns)
            chat += [{"role": "assistant", "content": "."}, {"role": "user", "content": "?"}]
            job.checkpoint = shared_start(tokens[:-1], self.tokens(chat, turn)[0])
        return job

    def start_guide(self, job: Job) -> None:
        """The JSON's opening is known, so it is read together with the prompt."""
        if job.turn and job.turn.schema is not None:
            job.guide = Guide(self.prompter.vocabulary.for_grammars(), job.turn.schema)
            job.tokens = (job.tokens + job.guide.follow([]))[: job.limit]
            if len(job.tokens) == job.limit:
                job.turn.finish("length")
            job.turn.schema_enforced = True

    def jobs(self, turns: list[Turn]) -> list[Job]:
        """The jobs of those turns that fit. The others are marked as failed."""
        jobs = []
        for turn in turns:
            try:
                jobs.append(self.job(turn))
            except ContextOverflowError as error:
                turn.fail(error)
        return jobs

    def fit(self, turn: Turn) -> tuple[list[int], str]:
        """The turn's prompt, with as much history as leaves room for the answer."""
        context, window = self.context_size, turn.window

        @cache
        def prompt(dropped: int) -> tuple[list[int], str] | None:
            messages = window.without(dropped)
            if _characters(messages) > context * MOST_CHARACTERS_PER_TOKEN:
                return None
            return self.tokens(messages, turn)

        @cache
        def size(dropped: int) -> int:
            return cells_for(made[0]) if (made := prompt(dropped)) else context + 1

        most = turn.sampling.max_tokens  # `room` is kept free of history; a reply may use more
        room = min(most, context // 2) if most else min(1024, context // 4)
        dropped = choose_dropped(size, window.droppable, turn.reply.dropped_turns, context - room)
        # A tool's result can be cut to leave all of that room. What the user wrote cannot.
        least = room if window.messages[-1]["role"] == "tool" else min(room, SHORTEST_ANSWER)
        made = prompt(dropped)
        if made is None or size(dropped) + least > context:
            characters = _characters(window.without(dropped))
            length = f"{size(dropped)} tokens" if made else f"{characters} characters"
            raise ContextOverflowError(
                f"This message, with the system prompt and no history, is {length} long. The "
                f"context holds {context} tokens, and the answer needs at least {least} of them. "
                "Shorten the message, or use a larger context: n_ctx= when loading a GGUF model, "
                "chat.context_size on a pipeline."
            )
        turn.drop(dropped)
        return made


def _characters(messages: list[Message]) -> int:
    return sum(len(text_of(message)) for message in messages)
