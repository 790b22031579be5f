"""Which part of a conversation is sent when all of it no longer fits.

The system prompt always stays, and old exchanges leave whole. They leave many at a time:
every drop changes the start of the prompt and so makes the model read all of it again.
"""

from bisect import bisect_left
from collections.abc import Callable

from .content.messages import Message


class Window:
    """A conversation that ends in a new question, seen as a system prompt and exchanges."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        first = next(i for i, message in enumerate(messages) if message["role"] != "system")
        later = [i for i in range(first + 1, len(messages)) if messages[i]["role"] == "user"]
        self._starts = [first, *later]
        self.droppable = len(later)

    def without(self, dropped: int) -> list[Message]:
        """The messages to send when the oldest `dropped` exchanges are left out."""
        return self.messages[: self._starts[0]] + self.messages[self._starts[dropped] :]


def choose_dropped(size: Callable[[int], int], most: int, before: int, budget: int) -> int:
    """How many exchanges to leave out, given the prompt's `size` for each choice.

    Keeps the choice made `before` while it fills between half and all of the budget.
    Otherwise cuts back to just over half. Only the newest exchanges are ever measured,
    so the cost does not grow with the length of the chat.
    """
    before = min(before, most)
    if before <= most - before and size(0) <= budget:
        return 0
    if budget / 2 <= size(before) <= budget:
        return before
    kept = 1
    while kept < most and size(most - kept) <= budget:
        kept *= 2
    oldest = max(most - kept, 0)
    if oldest == 0 and size(0) <= budget:
        return 0
    under_half = bisect_left(range(most + 1), True, oldest, key=lambda n: size(n) < budget / 2)
    dropped = max(under_half - 1, oldest)
    return dropped if size(dropped) <= budget else min(dropped + 1, most)
