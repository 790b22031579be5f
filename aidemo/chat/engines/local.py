"""What the two engines that run in this process share: a turn as a job over token ids."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ..errors import ContextOverflowError
from ..sampling import ESCAPE_PENALTY, PENALTY_WINDOW
from ..turn import Turn
from ..window import Message, choose_dropped
from .base import Engine
from .prompter import Prompter, is_reasoning_token

MOST_CHARACTERS_PER_TOKEN = 32  # real text has 1 to 5; far longer input is refused unread
SHORTEST_ANSWER = 16


@dataclass(eq=False)
class Job:
    """A row of tokens that a model reads and, if it belongs to a turn, continues."""

    tokens: list[int]  # the prompt, then the reply so far
    turn: Turn | None = None
    limit: int = 0  # the length at which the reply is cut
    ends: frozenset[int] = frozenset()
    to_text: Callable[[int], str] = str
    read: int = 0  # how many of the tokens are in the KV cache
    prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def running(self) -> bool:
        return self.turn is not None and not self.turn.finished

    def reuse(self, count: int) -> None:
        """The first `count` tokens are in the cache already."""
        self.read = count
        if self.turn and self.turn.reply.cached_tokens is None:
            self.turn.reply.cached_tokens = count

    def recent(self) -> list[int]:
        """The tokens that a repetition penalty applies to."""
        return self.tokens[max(self.prompt_tokens, len(self.tokens) - PENALTY_WINDOW) :]

    def discourage_circles(self, logits: Any) -> None:
        """A penalty from the first token on would spoil copies and edits, so the default waits."""
        if self.turn and self.turn.loop.circling and self.turn.sampling.repeat_penalty is None:
            for token in set(self.recent()):
                logits[token] *= 1 / ESCAPE_PENALTY if logits[token] > 0 else ESCAPE_PENALTY

    def add(self, token: int) -> None:
        """Take the token that was sampled next."""
        assert self.turn
        if token in self.ends:
            self.turn.finish("stop")
            return
        self.tokens.append(token)
        self.turn.reply.new_tokens = len(self.tokens) - self.prompt_tokens
        self.turn.write(self.to_text(token))
        if len(self.tokens) >= self.limit:
            self.turn.finish("length")


def shared_start(a: list[int], b: list[int]) -> int:
    """How many tokens two rows have in common from the start."""
    different = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(different, min(len(a), len(b)))


class LocalEngine(Engine):
    context_size: int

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
    def decoder(self) -> Callable[[int], str]:
        """A function that turns one reply's tokens into text, keeping split characters whole."""

    def prompt(self, turn: Turn) -> str:
        self.fit(turn)
        messages = turn.window.without(turn.reply.dropped_turns)
        return self.prompter.text(messages, self.thinks(turn))

    def job(self, turn: Turn) -> Job:
        tokens, tag = self.fit(turn)
        turn.begin_inside(tag, self.prompter.template)
        turn.reply.prompt_tokens, turn.reply.new_tokens = len(tokens), 0
        wanted = turn.sampling.max_tokens or self.context_size
        limit = min(len(tokens) + wanted, self.context_size)
        return Job(tokens, turn, limit, self.ends, self.decoder())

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
            return self.prompter.tokens(messages, self.thinks(turn))

        def size(dropped: int) -> int:
            return len(made[0]) if (made := prompt(dropped)) else context + 1

        most = turn.sampling.max_tokens  # `room` is kept free of history; a reply may use more
        room = min(most, context // 2) if most else min(1024, context // 4)
        dropped = choose_dropped(size, window.droppable, turn.reply.dropped_turns, context - room)
        made, least = prompt(dropped), min(room, SHORTEST_ANSWER)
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
    return sum(len(message["content"]) for message in messages)
