"""Plain functions as tools: described to the model, and given only arguments that fit."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from ..errors import library

_SECTION = r"^(Args|Arguments|Parameters|Returns|Raises):?$|^:(param|return)"


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        pydantic = library("pydantic", "Tools need")
        self.function, self.name = function, getattr(function, "__name__", "")
        if not inspect.isroutine(function) or not re.fullmatch(r"\w{1,64}", self.name, re.ASCII):
            raise TypeError(
                f"A tool is a function made with def, named in ASCII, not {function!r}."
            )
        try:
            # pydantic reads the function's signature, and calls this stand-in with what fits it.
            self._checker = pydantic.TypeAdapter(wraps(function)(lambda **checked: checked))
            self.parameters = self._checker.json_schema()
            named = self.parameters["properties"]
        except (pydantic.PydanticUserError, NameError, KeyError):
            fix = "Give it named parameters of types that JSON can hold, such as str or list[int]."
            raise TypeError(f"The tool {self.name} cannot be described. {fix}") from None
        docstring = inspect.getdoc(function) or ""
        for name, schema in named.items():
            schema.pop("title", None)
            if line := re.search(rf"^\s*(?::param )?{name}(?: \(.*?\))?: (.+)", docstring, re.M):
                schema["description"] = line[1]
        self.description = re.split(_SECTION, docstring, flags=re.M)[0].strip()

    def described(self) -> dict[str, Any]:
        """In the form that chat templates and servers take."""
        about = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": about}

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
