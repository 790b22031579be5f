"""Structured output: a JSON Schema or pydantic model in, a checked value out."""

import json
from typing import Any

from ..errors import SchemaError, library
from ..reply import Reply

DEEPEST = 128
_TOO_DEEP = f"The schema is nested over {DEEPEST} levels deep. Flatten it, or recurse with $ref."


def json_schema(schema: Any) -> dict[str, Any]:
    try:
        found = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    except RecursionError:
        raise SchemaError(_TOO_DEEP) from None
    if not isinstance(found, dict):
        raise SchemaError(f"schema must be a JSON Schema dict or a pydantic model, not {schema!r}.")
    return _not_too_deep(found)


def _not_too_deep(value: Any, depth: int = 0) -> Any:
    if isinstance(value, dict | list):
        if depth == DEEPEST:
            raise SchemaError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _not_too_deep(item, depth + 1)
    return value


def parse(reply: Reply, schema: Any, enforced: bool) -> Any:
    """The reply's value. Unless we enforced the schema, it is checked: a server may ignore it."""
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
        if not enforced:
            checker = library("jsonschema", "Checking a server's JSON needs")
            for error in checker.validators.validator_for(schema)(schema).iter_errors(value):
                raise ValueError(error.message)
        return value
    except (ValueError, RecursionError) as error:
        cause = f"The reply {reply.text[:200]!r} does not satisfy the schema: {error}"
        fix = "The engine did not enforce that part. Say it in the question too, or use an enum."
        raise SchemaError(f"{cause}\n{fix}") from error
