"""The options of one turn, with defaults that suit chat and mean the same on every engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

PENALTY_WINDOW = 64  # repeat_penalty looks at this many of the reply's latest tokens
ESCAPE_PENALTY = 1.3  # the default, for a reply that has begun to go in circles

# name: (kind, lowest, highest). llama.cpp reads the seed 2**32 - 1 as "random".
_RANGES = {
    "max_tokens": (Integral, 1, math.inf),
    "temperature": (Real, 0, 100),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, 0, 2**30),
    "min_p": (Real, 0, 1),
    "repeat_penalty": (Real, 0.01, 100),
    "seed": (Integral, 0, 2**32 - 2),
}


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None  # None: until the model stops or the context is full
    temperature: float = 0.7  # 0 always takes the likeliest token
    top_p: float = 0.95
    top_k: int = 40  # 0 switches it off
    min_p: float = 0.05
    repeat_penalty: float | None = None  # None: only once the reply goes in circles; 1: never
    seed: int | None = None  # None: a different reply each time
    stop: Sequence[str] = ()
    draft: bool = False
    schema: Any = None


def checked_sampling(options: dict[str, Any]) -> Sampling:
    """Turn keyword options into a Sampling. An option that is None takes its default."""
    known = [field.name for field in fields(Sampling)]
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"Unknown option {unknown[0]!r}. The options are {', '.join(known)}.")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & _RANGES.keys():
        kind, low, high = _RANGES[name]
        value: Any = given[name]
        if not (isinstance(given[name], kind) and low <= value <= high):
            what = "a whole number" if kind is Integral else "a number"
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{name} must be {what} {span}, not {value!r}.")
        given[name] = int(value) if kind is Integral else float(value)
    stop = given.get("stop", ())
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list | tuple) or not all(isinstance(s, str) and s for s in stop):
        raise ValueError(f"stop must be a non-empty string or a list of them, not {stop!r}.")
    return Sampling(**{**given, "stop": tuple(stop)})
