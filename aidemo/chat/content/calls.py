"""How models write a call of a tool, and our own way for those that know none."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .messages import Message, text_of, with_text

Call = tuple[str, Any]  # a name and its arguments, which are a dict unless they were unreadable
Described = list[dict[str, Any]]  # tools, each as `described` gives it

# What marks a family's syntax, and each way in which its calls can start.
OPENINGS = {
    "<tool_call>": ["<tool_call>", "<function="],  # Granite, Qwen
    "<function=": ["<seed:tool_call>", "<function="],
    "[TOOL_CALLS]": ["[TOOL_CALLS]"],  # Mistral
    "to=functions.": ["to=functions.", "<|channel|>commentary to=", "<|channel|>analysis to="],
    '", "parameters":': ["<|python_tag|>", '{"name"', '{"type": "function"'],  # Llama 3
}
MARKERS = "<tool_call> <seed:tool_call> [TOOL_CALLS] [CALL_ID] [ARGS] <|python_tag|>"
_START = re.compile(r"(?:to=functions\.|\[TOOL_CALLS]\s*|<function=)([\w.-]+)|\{(?=\s*[\"'])")
_PARAMETER = r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>\s*"
_XML_ARGUMENTS = re.compile(r">\s*(?=<parameter=|</function>)(.*?)</function>", re.S)


def described(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """A tool in the form that chat templates and servers take."""
    about = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": about}


def call_entry(number: int, name: str, arguments: Any) -> dict[str, Any]:
    """A call as a message holds it. Mistral's templates insist on an id of nine characters."""
    function = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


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


class Syntax(NamedTuple):
    openings: list[str]
    several: bool  # whether one message can hold several calls


def find_syntax(render: Callable[..., str]) -> Syntax | None:
    """Have a template write calls, and try to read them back."""
    properties = {"text": {"type": "string"}, "number": {"type": "integer"}}
    tools = [described("probe", "Zq7tool", {"type": "object", "properties": properties})]
    arguments = {"text": "a", "number": 7}
    call = call_entry(0, "probe", arguments)
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Zq7result"}
    for count in (2, 1):
        asking = {"role": "assistant", "content": "", "tool_calls": [call] * count}
        chat = [{"role": "user", "content": "Zq7ask"}, asking, *[result] * count]
        with suppress(ValueError, StopIteration):  # the template fails, or has no opening
            prompt = render(chat, tools=tools)
            text = prompt[prompt.rindex("Zq7ask") : prompt.index("Zq7result")]
            openings = next(OPENINGS[mark] for mark in OPENINGS if mark in text)
            read = list(read_calls(text[min(text.find(o) for o in openings if o in text) :], tools))
            if "Zq7tool" in prompt and read[:count] == [("probe", arguments)] * count:
                return Syntax(openings, several=count > 1)
    return None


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
                calls.append(call_entry(0, name, decoded(arguments)) | {"id": call.get("id", "")})
            case _:
                raise ValueError("Each of tool_calls needs a function's name and arguments.")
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
            told += [{"role": "assistant", "content": text_of(message)}] if text_of(message) else []
        elif message["role"] == "tool" and asked:
            before = told.pop() if told and told[-1]["role"] == "user" else {"content": ""}
            result = f"{asked.pop(0)} gives: {text_of(message)}\nUse this to answer in a sentence."
            told.append(with_text(before, f"{text_of(before)}\n\n{result}".lstrip()))
        else:
            told.append(message)
    return told


def own_offer(messages: list[Message], tools: Described) -> list[Message]:
    """Our way to offer tools. A small model follows examples where it would miss a rule."""
    *earlier, last = in_words(messages)
    lines = ["Match the request to a function."]
    for name, description, parameters in (tool["function"].values() for tool in tools):
        blanks = ", ".join(f'"{key}": ...' for key in parameters["properties"])
        call = f'{{"name": "{name}", "arguments": {{{blanks}}}}}'
        lines.append(f"Request: {description or name}\nCall: {call}")
    other = "Anything else, such as small talk or general knowledge."
    lines += [f'Request: {other}\nCall: {{"name": "none"}}', f"Request: {text_of(last)}\nCall:"]
    return [*earlier, with_text(last, "\n\n".join(lines))]


def own_schema(tools: Described) -> dict[str, Any]:
    """Allows one call of one of these tools, or none."""
    choices, definitions = [{"name": {"const": "none"}}], dict[str, Any]()
    for name, _, parameters in (tool["function"].values() for tool in tools):
        definitions |= parameters.get("$defs", {})
        choices.append({"name": {"const": name}, "arguments": parameters})
    objects = [{"type": "object", "properties": each, "required": list(each)} for each in choices]
    return {"anyOf": objects, "$defs": definitions}
