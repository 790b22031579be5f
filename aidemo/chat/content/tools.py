"""Plain functions as tools: described to the model, and given only arguments that fit."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from ..errors import library
from .calls import described

_SECTION = r"^(Args|Arguments|Parameters|Returns|Raises):?$|^:(param|return)"


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        pydantic = library("pydantic", "Tools need")
        self.function, self.name = function, getattr(function, "__name__", "")
        try:
            # pydantic reads the function's signature, and calls this stand-in with what fits it.
            self._checker = pydantic.TypeAdapter(wraps(function)(lambda **checked: checked))
            parameters = self._checker.json_schema()
        except (pydantic.PydanticUserError, KeyError, NameError, TypeError, ValueError):
            parameters = {}
        if "properties" not in parameters or not re.fullmatch(r"\w{1,64}", self.name, re.ASCII):
            fix = "Write it with def, with named parameters of types such as str or list[int]."
            raise TypeError(f"{function!r} cannot be described as a tool. {fix}")
        docstring = inspect.getdoc(function) or ""
        for name, schema in parameters["properties"].items():
            schema.pop("title", None)
            if line := re.search(rf"^\s*(?::param )?{name}(?: \(.*?\))?: (.+)", docstring, re.M):
                schema["description"] = line[1]
        summary = re.split(_SECTION, docstring, flags=re.M)[0].strip()
        self.described = described(self.name, summary, parameters)

    def checked(self, arguments: Any) -> dict[str, Any]:
        """The arguments as the function's own types, or a ValueError that the model can act on."""
        if not isinstance(arguments, dict):
            raise ValueError("The arguments are not a valid JSON object.")
        try:
            return self._checker.validate_json(json.dumps(arguments), strict=True)
        except library("pydantic", "Tools need").ValidationError as error:
            faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors()]
            raise ValueError(" ".join(faults)) from None


def as_tools(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    if callable(functions):
        raise TypeError("tools is a list of functions: tools=[function].")
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"Two tools are called {tool.name}. Rename one.")
    return tools


def as_result(value: Any) -> str:
    """What the model is told that a tool returned."""
    try:
        text = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )
    except (TypeError, ValueError):  # such as a dict with dates for keys
        text = str(value)
    # Qwen2.5 closes a result with plain text, which the rule for control tokens would miss.
    return text.encode(errors="replace").decode().replace("</tool_response", r"<\/tool_response")
