"""A JSON Schema as a llama.cpp grammar: the library's converter, with its slips put right."""

import copy
import json
import re
from typing import Any

from llama_cpp.llama_grammar import SchemaConverter

from ...errors import SchemaError

LARGEST_BOUND = 200  # each optional item nests the grammar one deeper, and llama.cpp stops at 256
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": " "}


class _Converter(SchemaConverter):
    def visit(self, schema: Any, name: str) -> str:
        # A larger bound is left to the check that follows every reply.
        loose = [key for key in ("maxLength", "maxItems") if schema.get(key, 0) > LARGEST_BOUND]
        schema = {key: value for key, value in schema.items() if key not in loose}
        if "pattern" in schema:
            schema["pattern"] = re.sub(r"\[(?:\\.|[^]])*]|\\.", _spelled_out, schema["pattern"])
        return super().visit(schema, name)

    def _generate_constant_rule(self, value: Any) -> str:
        """The library's own garbles emoji, quotes and backslashes."""
        return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)


def _spelled_out(match: re.Match[str]) -> str:
    """A grammar has no shorthand for digits, word characters or spaces."""
    text = re.sub(r"\\(.)", lambda escape: _CLASSES.get(escape[1], escape[0]), match[0])
    return text if text == match[0] or match[0].startswith("[") else f"[{text}]"


def grammar_rules(schema: dict[str, Any]) -> str:
    schema = copy.deepcopy(schema)
    if "$ref" in schema:  # as pydantic writes a recursive model; the converter would stop there
        schema["anyOf"] = [{"$ref": schema.pop("$ref")}]
    converter = _Converter(prop_order={}, allow_fetch=False, dotall=False, raw_pattern=False)
    try:
        converter.visit(converter.resolve_refs(schema, "schema"), "")
    except Exception as error:  # it reports with assert, KeyError and others
        raise SchemaError(f"llama.cpp cannot enforce this schema: {error}") from error
    # The library's rule for strings lets raw line breaks through, which JSON forbids.
    return converter.format_grammar().replace(r'[^"\\]', r'[^"\\\x00-\x1F]')
