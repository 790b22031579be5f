"""Jinja's sandbox, with limits on time and size.

A template is a program that came with a downloaded file. Jinja keeps it away from Python and
from files, but lets it loop for ever or fill the memory.
"""

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from time import monotonic, thread_time
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

_BUILDERS = (nodes.Add, nodes.Concat, nodes.Call, nodes.Filter, nodes.List, nodes.Tuple, nodes.Dict)


class Budget:
    """What one rendering may use. Both limits grow with the chat, far above any real need."""

    def __init__(self, messages: list[Any]) -> None:
        self.characters = 2**21 + 32 * _size(messages, 2**40)
        self.written = 0
        self._seconds = 2 + len(messages) / 100
        self._clock, self._cpu = monotonic(), thread_time()

    def check(self, size: int = 0) -> None:
        if size > self.characters:
            raise SecurityError(f"it builds a text of over {self.characters:,} characters")
        # The CPU's clock is the fair one on a busy machine, but is slower to read.
        if monotonic() - self._clock > self._seconds and thread_time() - self._cpu > self._seconds:
            raise SecurityError(f"it was still running after {self._seconds:.0f} seconds")


budget: ContextVar[Budget] = ContextVar("budget")


def _size(value: Any, enough: int) -> int:
    """About how long the value is as text. Counting stops once it is over `enough`."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() ** 2 // 64  # arithmetic on huge numbers is slow
    total = 0
    if isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            if (total := total + 1 + _size(item, enough - total)) > enough:
                break
    return total


def _foresee(operation: str, *arguments: Any) -> None:
    """Refuse beforehand what would make a huge value of small ones in a single step."""
    limit = budget.get()
    match operation, arguments:
        case "*", [int(times), value] | [value, int(times)] if not isinstance(value, int):
            limit.check(times * _size(value, limit.characters))
        case "**", [int(base), int(power)]:
            limit.check((base.bit_length() * power) ** 2 // 64)
        case "replace", [str(text), str(old), str(new), *_]:
            limit.check(text.count(old) * len(new))
        case "join", [str() | list() as first, str() | list() as second]:
            limit.check(len(first) * len(second))
        case "%" | "format", [str(text), *_]:
            limit.check(max(map(int, re.findall(r"[%:][^\d\s]{0,3}(\d+)", text)), default=0))
        case "center" | "ljust" | "rjust" | "zfill" | "indent" | "batch" | "slice", _:
            limit.check(max((n for n in arguments if isinstance(n, int)), default=0))


def _foreseen(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    hidden = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja's own first argument

    @wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        _foresee(name, *arguments[hidden:], *options.values())
        return function(*arguments, **options)

    return checked


@jinja2.pass_context  # which keeps Jinja from running it while it compiles
def _built(_context: Any, value: Any, written: bool) -> Any:
    limit = budget.get()
    size = _size(value, limit.characters)
    if written:
        size = limit.written = limit.written + size
    limit.check(size)
    return value


def _timed(items: Any) -> Iterator[Any]:
    for item in items:
        budget.get().check()
        yield item


def _through(name: str, node: Any, *arguments: Any) -> nodes.Filter:
    constants = [nodes.Const(argument) for argument in arguments]
    return nodes.Filter(node, name, constants, [], None, None, lineno=node.lineno)


class _Metered(NodeTransformer):
    """Rewrites a template so that its loops, and all that it builds or writes, are checked."""

    def visit(self, node: Any, *arguments: Any, **options: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_timed", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("_built", part, True) for part in node.nodes]
        elif isinstance(node, nodes.CallBlock):
            node.call = node.call.node  # type: ignore[assignment]  # it must stay a bare call
        elif isinstance(node, _BUILDERS) and getattr(node, "ctx", "load") == "load":
            return _through("_built", node, False)
        return node


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def metered(self, source: str) -> jinja2.Template:
        """Compile a template, which can then be rendered while `budget` is set."""
        self.filters = {name: _foreseen(name, function) for name, function in self.filters.items()}
        self.filters.update(_built=_built, _timed=_timed)
        del self.globals["lipsum"]
        return self.from_string(_Metered().visit(self.parse(source)).set_environment(self))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        _foresee(operator, left, right)
        return _built(context, super().call_binop(context, operator, left, right), False)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        if isinstance(text := getattr(method, "__self__", None), str):
            _foresee(method.__name__, text, *arguments)
        return super().call(context, function, *arguments, **options)
