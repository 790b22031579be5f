"""Keeps a reply to a JSON Schema while it is written, with llguidance."""

import json
from functools import lru_cache
from typing import Any

from ..errors import SchemaError, library

# With the spaces fixed, all that lies between two values is known, and need not be sampled.
# Leaving them out would save tokens, but small models then lose their way.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class Guide:
    def __init__(self, tokenizer: Any, schema: dict[str, Any]) -> None:
        self._matcher = _matcher(tokenizer, json.dumps(schema)).deep_copy()
        self._tokenizer = tokenizer
        self.complete = self._matcher.is_stopped

    def forbid(self, logits: Any, ends: frozenset[int]) -> None:
        """Rule out each token that cannot come next."""
        import numpy as np

        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).copy()
        allowed[[end for end in ends if 0 <= end < len(allowed)]] = self._matcher.is_accepting()
        logits[len(allowed) :] = -np.inf  # rows that only pad the vocabulary
        np.putmask(logits[: len(allowed)], allowed[: len(logits)] == 0, -np.inf)

    def follow(self, tokens: list[int]) -> list[int]:
        """Take these tokens, and give those that must come after them."""
        self._matcher.consume_tokens(tokens)
        forced = self._matcher.compute_ff_tokens()
        self._matcher.consume_tokens(forced)
        if self._matcher.is_error():
            raise SchemaError(f"The schema cannot be followed: {self._matcher.get_error()[:300]}")
        return forced

    def guess(self, tokens: list[int], room: int) -> list[int]:
        """The end of what is forced. It might join the next token, so it is only a draft."""
        return self._tokenizer.tokenize_bytes(self._matcher.compute_ff_bytes())[:room]

    def learn(self, guessed: int, accepted: int) -> None:
        """Unlike a Drafter, it guesses the same after a miss."""


@lru_cache(maxsize=8)
def _matcher(tokenizer: Any, schema: str) -> Any:
    matchers = library("llguidance", "Schemas need").LLMatcher
    # Closing the objects can make a sound schema impossible, as under allOf.
    for form in (_closed(json.loads(schema)), json.loads(schema)):
        grammar = matchers.grammar_from_json_schema(form, overrides=_LAYOUT | {"lenient": False})
        matcher = matchers(tokenizer, grammar, log_level=0)
        if not matcher.is_error():
            return matcher
    cause = matcher.get_error().partition("\n<")[0][:300]
    raise SchemaError(f"The model cannot be held to this schema: {cause}\nLeave that part out.")


def _closed(schema: Any) -> Any:
    """JSON Schema lets an object have keys that it does not list. Nobody wants them invented."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            schema[key] = {name: _closed(each) for name, each in value.items()}
        elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            schema[key] = _closed(value)
    return {"additionalProperties": False, **schema} if "properties" in schema else schema
