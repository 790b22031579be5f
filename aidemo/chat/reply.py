"""What a turn gives back: pieces while it runs, and a Reply at the end."""

import sys
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "interrupted", "loop"]
PieceKind = Literal["text", "reasoning", "notice", "tool_call", "tool_result"]


class Piece(NamedTuple):
    """Part of the answer or of the reasoning, a notice for the user, or a call or its result."""

    kind: PieceKind
    text: str


def running_cell() -> int | None:
    """The number of the notebook cell that is running, or None outside a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.execution_count if shell and hasattr(shell, "kernel") else None


class ShownOnce:
    """A notebook prints a cell's last value, unless it is a reply that the cell just streamed."""

    streamed_in: int | None = None

    def _ipython_display_(self) -> None:
        if self.streamed_in is None or self.streamed_in != running_cell():
            sys.modules["IPython"].display.display({"text/plain": repr(self)}, raw=True)


@dataclass
class ToolCall:
    """A call that the model asked for. If it failed, `result` is what the model was told."""

    name: str
    arguments: dict[str, Any]
    result: Any = None
    error: Exception | None = None


@dataclass
class Reply(ShownOnce):
    """One answer and what it cost. A count that a server does not give is None."""

    text: str = ""
    reasoning: str = ""
    finish_reason: FinishReason = "interrupted"
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    new_tokens: int | None = None
    dropped_turns: int = 0
    first_token_s: float | None = None
    tokens_per_s: float | None = None
    data: Any = None
    error: str | None = None  # only ask_many sets this; a ChatSession raises instead
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text
