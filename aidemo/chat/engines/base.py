"""What a ChatSession asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from pathlib import Path

from ..forks import new_lock
from ..turn import Turn

Steps = Generator[None, None, None]  # work that pauses, so that its caller can show or stop it


class Engine(ABC):
    """One chat's way to a model. Several engines may share the same model."""

    context_size: int | None = None  # how much of the context this chat uses
    longest_context: int | None = None
    thinking: bool | None = None

    def __init__(self) -> None:
        self.lock = new_lock()

    @abstractmethod
    def steps(self, turn: Turn) -> Steps:
        """Write the reply into `turn`, pausing whenever there may be something to show."""

    @abstractmethod
    def run_many(self, turns: list[Turn]) -> Steps:
        """Finish all these turns, as many at once as the engine allows, pausing now and then.

        A turn that can never fit is ended with `turn.fail`, and the others go on.
        """

    @property
    @abstractmethod
    def knows_tools(self) -> bool:
        """Whether the model's template has a place for tools, in a syntax that can be read."""

    def thinks(self, turn: Turn) -> bool | None:
        # A grammar binds the reply from its first token, which leaves no place for reasoning.
        return False if turn.schema is not None else self.thinking

    def prompt(self, turn: Turn) -> str:
        raise ValueError("A server builds the prompt itself, so it cannot be shown here.")

    def save_state(self, turn: Turn, path: Path) -> None:  # noqa: B027
        """Write the KV cache of the history before this turn, if this engine can."""

    def load_state(self, path: Path) -> None:  # noqa: B027
        """Take a saved KV cache, if it is sound and comes from this very model."""
