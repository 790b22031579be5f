"""Many independent prompts, decoded together."""

import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any

from .engines import engine_for
from .errors import SchemaError
from .reply import Reply
from .sampling import checked_sampling
from .turn import Turn

MAX_TOKENS = 512  # every running prompt reserves room for its whole reply


def ask_many(
    llm: Any,
    prompts: Iterable[str],
    *,
    system: str | None = None,
    template: str | None = None,
    thinking: bool | None = None,
    progress: bool = True,
    **sampling: Any,
) -> list[Reply]:
    """Answer each prompt on its own, and give the replies in the same order.

        replies = ask_many(llm, ["Name a fruit.", "Name a river."], max_tokens=20)

    A prompt that cannot be answered gets a Reply whose `.error` says why, and the others go
    on. An interrupt or a failure is raised with the replies so far in its `.replies`.
    """
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of strings. For one prompt, use ChatSession.ask.")
    options = checked_sampling(sampling)
    options = replace(options, max_tokens=options.max_tokens or MAX_TOKENS)
    engine = engine_for(llm, template, thinking)
    head = [{"role": "system", "content": system}] if system else []
    chats = ([*head, {"role": "user", "content": prompt}] for prompt in prompts)
    turns = [Turn(messages, options, streamed=False) for messages in chats]
    started = shown = perf_counter() + 0.5  # work that takes under a second shows no progress

    def say(message: str, end: str = "\n") -> None:
        print(f"\r{message}" if shown > started else message, end=end, file=sys.stderr, flush=True)

    def count() -> str:
        return f"{sum(turn.finished for turn in turns)} of {len(turns)} prompts"

    try:
        with closing(engine.run_many(turns)) as steps:
            for _ in steps:
                if progress and perf_counter() >= shown + 0.5:
                    shown = perf_counter()
                    say(f"{count()} answered", end="")
    except BaseException as error:
        error.replies = _replies(turns)  # type: ignore[attr-defined]
        where = "the exception's .replies (in a notebook: sys.last_value.replies)"
        say(f"Stopped after {count()}. The replies are in {where}.")
        raise
    replies = _replies(turns)
    if failed := [index for index, reply in enumerate(replies) if reply.error]:
        say(f"{len(failed)} failed. replies[{failed[0]}].error: {replies[failed[0]].error}")
    elif shown > started:
        say(f"{count()} answered")
    return replies


def _replies(turns: list[Turn]) -> list[Reply]:
    for turn in turns:
        if turn.finished and not turn.reply.error:
            try:
                turn.parsed_result()
            except SchemaError as error:
                turn.reply.error = str(error)
    return [turn.result() for turn in turns]
