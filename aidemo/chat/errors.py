"""What can go wrong in a turn. Each error is also the built-in that a caller would catch."""

from importlib import import_module
from typing import Any


def library(module: str, who: str, package: str = "") -> Any:
    """Import what only some turns need, so that a copy of this folder can do without it."""
    try:
        return import_module(module)
    except ImportError:
        raise ImportError(f"{who} a library: pip install {package or module}") from None


class ContextOverflowError(ValueError):
    """The message cannot fit the model's context, even with all history left out."""


class TemplateError(ValueError):
    """There is no chat template, or it cannot render this conversation."""


class SchemaError(ValueError):
    """A schema cannot be enforced, or the reply does not satisfy it."""


class ServerError(RuntimeError):
    """A server reported an error. `said` is the whole of it, in the server's own words."""

    said = ""


class NonFiniteLogitsError(RuntimeError):
    """The model computed NaN, infinity or one score for all tokens, so any choice is garbage."""

    def __init__(self) -> None:
        super().__init__(
            "The model computed NaN or infinite logits, or equal ones, so its reply would be "
            "garbage such as '!!!!'. Its weights are damaged, or float16 overflowed: try float32 "
            "or bfloat16. `aidemo doctor MODEL --run` finds the cause."
        )
