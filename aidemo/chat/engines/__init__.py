"""What writes the reply: llama.cpp, a transformers pipeline or a server."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ..turn import Turn

Steps = Generator[None, None, None]  # work that pauses, so that its caller can show or stop it


class Engine(ABC):
    """One chat's way to a model. Several engines may share the same model."""

    lock: Any  # held while it uses the model
    context_size: int | None = None  # how much of the context this chat uses
    longest_context: int | None = None
    thinking: bool | None = None
    knows_tools: Any = False  # whether the template has a place for them that we can read

    @abstractmethod
    def steps(self, turn: Turn) -> Steps:
        """Write the reply into `turn`, pausing whenever there may be something to show."""

    @abstractmethod
    def run_many(self, turns: list[Turn]) -> Steps:
        """Finish all these turns, as many at once as the engine allows, pausing now and then.

        A turn that can never fit is ended with `turn.fail`, and the others go on.
        """

    def thinks(self, turn: Turn) -> bool | None:
        # A grammar binds the reply from its first token, which leaves no place for reasoning.
        return False if turn.schema is not None else self.thinking

    def prompt(self, turn: Turn) -> str:
        raise ValueError("A server builds the prompt itself, so it cannot be shown here.")

    def save_state(self, turn: Turn, path: Path) -> None:  # noqa: B027
        """Write the KV cache of the history before this turn, if this engine can."""

    def load_state(self, path: Path) -> None:  # noqa: B027
        """Take a saved KV cache, if it is sound and comes from this very model."""


def engine_for(llm: Any, template: str | None, thinking: bool | None) -> Engine:
    # A library that was never imported cannot have made this object, so none is imported here.
    if "llama_cpp" in sys.modules and isinstance(llm, sys.modules["llama_cpp"].Llama):
        from .llama import LlamaEngine

        return LlamaEngine(llm, template, thinking)
    if getattr(llm, "task", None) == "text-generation":
        from .pipeline import PipelineEngine

        return PipelineEngine(llm, template, thinking)
    from .connection import Server
    from .server import ServerEngine

    if isinstance(llm, Server):
        return ServerEngine(llm, template, thinking)
    raise TypeError(
        "Expected a llama_cpp.Llama, a transformers text-generation pipeline or connect(url), "
        f"not {type(llm).__name__}. Load a model name first: llm = aidemo.load(name)."
    )
