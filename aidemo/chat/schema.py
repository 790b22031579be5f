"""Structured output: a JSON Schema or pydantic model in, a checked value out."""

import json
import re
from importlib.util import find_spec
from typing import Any

from .errors import SchemaError
from .reply import Reply

DEEPEST = 128
_TOO_DEEP = f"The schema is nested over {DEEPEST} levels deep. Flatten it, or recurse with $ref."
# llama.cpp's grammar enforces a schema's shape but not these, which need a check afterwards.
_BEYOND_GRAMMAR = re.compile(
    r'"((exclusiveM|m)(in|ax)imum|multipleOf|uniqueItems|contains|not|if|oneOf|allOf'
    r'|(min|max|pattern)Properties|propertyNames|dependent\w+)":|"max(Length|Items)": \d{3}'
)


def json_schema(schema: Any) -> dict[str, Any]:
    if hasattr(schema, "model_json_schema"):
        try:
            return _not_too_deep(schema.model_json_schema())
        except RecursionError:
            raise SchemaError(_TOO_DEEP) from None
    if not isinstance(schema, dict):
        raise SchemaError(f"schema must be a JSON Schema dict or a pydantic model, not {schema!r}.")
    found = _BEYOND_GRAMMAR.search(json.dumps(_not_too_deep(schema)))
    if found and not find_spec("jsonschema"):
        raise SchemaError(f"Checking {found[0]} needs a library: pip install jsonschema")
    return schema


def _not_too_deep(value: Any, depth: int = 0) -> Any:
    if isinstance(value, dict | list):
        if depth == DEEPEST:
            raise SchemaError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _not_too_deep(item, depth + 1)
    return value


def parse(reply: Reply, schema: Any) -> Any:
    """The reply's value. It is checked here too, because a server may ignore the schema."""
    if reply.finish_reason != "stop":
        raise SchemaError(
            f"The reply was cut short ({reply.finish_reason}) before its JSON was complete: "
            f"{reply.text[:200]!r}. Raise max_tokens, or bound the schema with maxLength "
            "and maxItems."
        )
    try:
        if hasattr(schema, "model_validate_json"):
            return schema.model_validate_json(reply.text)
        value = json.loads(reply.text)
        if find_spec("jsonschema"):
            from jsonschema import exceptions, validators

            errors = validators.validator_for(schema)(schema).iter_errors(value)
            if error := exceptions.best_match(errors):
                raise ValueError(error.message)
        return value
    except (ValueError, RecursionError) as error:
        raise SchemaError(
            f"The reply {reply.text[:200]!r} does not satisfy the schema: {error}\n"
            "The engine did not enforce that part. Say it in the question too, or list the "
            "allowed values with enum."
        ) from error
