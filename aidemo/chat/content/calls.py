"""How models write a call of a tool, and our own way for those that know none."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .messages import Message, followed_by, text_of

Call = tuple[str, Any]  # a name and its arguments, which are a dict unless they were unreadable
Described = list[dict[str, Any]]  # tools, as Tool.described gives them

# What marks a family's syntax, and each way in which its calls can start.
OPENINGS = {
    "<tool_call>": ["<tool_call>", "<function="],  # Granite, Qwen
    "<function=": ["<seed:tool_call>", "<function="],
    "[TOOL_CALLS]": ["[TOOL_CALLS]"],  # Mistral
    "to=functions.": ["to=functions.", "<|channel|>commentary to=", "<|channel|>analysis to="],
    '", "parameters":': ["<|python_tag|>", '{"name"', '{"type": "function"'],  # Llama 3
}
MARKERS = (
    "<tool_call>",
    "<seed:tool_call>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<|python_tag|>",
)
_START = re.compile(r"(?:to=functions\.|\[TOOL_CALLS]\s*|<function=)([\w.-]+)|\{(?=\s*[\"'])")
_PARAMETER = r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>\s*"
_XML_ARGUMENTS = re.compile(r">\s*(?=<parameter=|</function>)(.*?)</function>", re.S)


def read_calls(text: str, tools: Described) -> Iterator[Call]:
    """The calls in text that starts with one of the OPENINGS."""
    end = 0
    while start := _START.search(text, end):
        name = start[1]
        if name and (xml := _XML_ARGUMENTS.match(text, start.end())):
            end, found = xml.end(), re.findall(_PARAMETER, xml[1], re.S)
            yield name, {key: _typed(value, name, key, tools) for key, value in found}
            continue
        try:
            value, end = json.JSONDecoder().raw_decode(text, text.index("{", start.start()))
        except (ValueError, RecursionError):
            named = re.search(r"name\W+([\w.-]+)", text[start.start() :])
            if name or not text.startswith("{") or '"parameters"' in text:
                yield name or (named[1] if named else "unnamed"), text[start.start() :]
            return
        if name:
            yield name, value
        elif "parameters" in value or "arguments" in value or not text.startswith("{"):
            yield str(value.get("name")), decoded(value.get("arguments", value.get("parameters")))


def decoded(arguments: Any) -> Any:
    """OpenAI's shape holds the arguments as JSON text, and templates want them as a dict."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments


def _typed(text: str, name: str, key: str, tools: Described) -> Any:
    """XML has only text, so the tool's schema must say whether 7 is a number."""
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    schema = parameters.get(name, {}).get("properties", {}).get(key, {})
    kinds = [choice.get("type") for choice in schema.get("anyOf", [schema])]
    value = decoded({"True": "true", "False": "false", "None": "null"}.get(text, text) or '""')
    return text if "string" in kinds and not (value is None and "null" in kinds) else value


def calls_of(message: Message) -> list[dict[str, Any]]:
    """A message's calls as templates take them."""
    calls = []
    for call in message.get("tool_calls") or []:
        match call:
            case {"function": {"name": str(name), "arguments": arguments}}:
                function = {"name": name, "arguments": decoded(arguments)}
                calls.append({"id": "", **call, "type": "function", "function": function})
            case _:
                raise ValueError(
                    f"A tool call needs a function's name and arguments: {call!r:.200}"
                )
    return calls


def written(name: str, arguments: Any) -> str:
    """A call as Python would write it."""
    pairs = arguments.items() if isinstance(arguments, dict) else ()
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in pairs)})"


def one_call_each(messages: list[Message]) -> list[Message]:
    """For templates that take one call in a message: each further one moves up to its result."""
    spread, waiting = list[Message](), list[Any]()
    for message in messages:
        if message["role"] == "tool" and spread and spread[-1]["role"] == "tool" and waiting:
            spread.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        if calls := message.get("tool_calls"):
            message, waiting = {**message, "tool_calls": calls[:1]}, calls[1:]
        spread.append(message)
    return spread


def in_words(messages: list[Message]) -> list[Message]:
    """For templates that know no tools: each call and its result become the user's words."""
    told, asked = list[Message](), list[str]()
    for message in messages:
        if calls := calls_of(message):
            asked = [written(**call["function"]) for call in calls]
            told += (
                [{"role": "assistant", "content": message["content"]}] if text_of(message) else []
            )
        elif message["role"] == "tool" and asked:
            result = f"The function call {asked.pop(0)} returned: {text_of(message)}"
            if told and told[-1]["role"] == "user":
                told[-1] = followed_by(told[-1], result)
            else:
                told.append({"role": "user", "content": result})
        else:
            told.append(message)
    return told


def own_offer(tools: Described) -> tuple[str, dict[str, Any]]:
    """Our way to offer tools: words that list them, and a schema that allows only their calls."""
    lines, choices, definitions = ["Functions:"], [], dict[str, Any]()
    for tool in tools:
        name, description, parameters = tool["function"].values()
        lines.append(f"- {name}({', '.join(parameters['properties'])}): {description}")
        definitions |= parameters.get("$defs", {})
        fields = {"name": {"const": name}, "arguments": parameters}
        choices.append({"type": "object", "properties": fields, "required": list(fields)})
    schema = {"type": "array", "items": {"anyOf": choices}, "maxItems": 4, "$defs": definitions}
    return "\n".join([*lines, "List the calls that are still needed, as JSON."]), schema
