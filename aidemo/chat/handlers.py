"""Showing a reply while it streams. Whatever the model writes stays text."""

import html
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache, partialmethod
from importlib.util import find_spec
from itertools import groupby
from time import perf_counter
from typing import Any, TextIO

from .reply import Piece, PieceKind, Reply, ShownOnce, running_cell
from .turn import ENDING_NOTICES

PAINT_EVERY_S = 0.1
_NOTE = '<p class="tex2jax_ignore mathjax_ignore"><small><i>{}</i></small></p>'
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text without the control characters that would give orders to a terminal."""
    return _CONTROL.sub("", text)


@cache
def _markdown() -> Any:
    from markdown_it import MarkdownIt

    # An image would make the reader's browser call an address of the model's choosing.
    return MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")


def safe_html(markdown: str) -> str:
    """Markdown as HTML, with no raw HTML, no images and no TeX commands left live."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{_markdown().render(markdown)}</div>'


def as_note(piece: Piece) -> str:
    """A notice, a call or its result, as one short line."""
    line = " ".join(piece.text[:2000].split())
    label = {"tool_call": "Call: ", "tool_result": "Result: "}.get(piece.kind, "")
    return label + (line if len(line) <= 300 else f"{line[:300]}...")


def pieces_html(pieces: list[Piece], streaming: bool = False) -> str:
    """A reply as a notebook shows it."""
    page, cursor = "", [Piece("text", " ▌")] if streaming else []
    for kind, group in groupby(pieces + cursor, lambda piece: piece.kind):
        if kind == "text":
            page += safe_html("".join(piece.text for piece in group))
        elif kind == "reasoning":
            # Each repaint would shut a fold that the reader opened, so it is held open meanwhile.
            fold = "details open" if streaming and pieces[-1].kind == kind else "details"
            thought = safe_html("".join(piece.text for piece in group))
            page += f"<{fold}><summary>Reasoning</summary>{thought}</details>"
        else:
            page += "".join(_NOTE.format(html.escape(as_note(piece))) for piece in group)
    return page


class Handler:
    """Shows nothing. Override the methods for the parts that you want to see."""

    def text(self, piece: str) -> None:
        """The next piece of the answer."""

    def reasoning(self, piece: str) -> None:
        """The next piece of a thinking model's reasoning."""

    def notice(self, message: str) -> None:
        """Something that the user should know, such as that history was left out."""

    def tool_call(self, call: str) -> None:
        """A call that is about to run, such as "weather(city='Oslo')"."""

    def tool_result(self, result: str) -> None:
        """What the model is told of that call."""

    def finish(self, reply: Reply) -> None:
        """The turn is over, however it ended."""


class PlainHandler(Handler):
    """For terminals and pipes: the answer goes to `out`, and everything else to `err`."""

    def __init__(self, out: TextIO | None = None, err: TextIO | None = None) -> None:
        self._out, self._err = out, err
        self._mid_line = self._thinking = False

    def text(self, piece: str) -> None:
        out = self._out or sys.stdout
        encoding = getattr(out, "encoding", None) or "utf-8"  # one emoji must not fail a turn
        out.write(printable(piece).encode(encoding, "replace").decode(encoding))
        out.flush()
        self._mid_line = not piece.endswith("\n")

    def reasoning(self, piece: str) -> None:
        if not self._thinking:
            self._thinking = True
            self.notice("Thinking...")

    def notice(self, message: str) -> None:
        self._end_line()
        print(f"[{printable(message)}]", file=self._err or sys.stderr, flush=True)

    def tool_call(self, call: str) -> None:
        self.notice(as_note(Piece("tool_call", call)))

    def tool_result(self, result: str) -> None:
        self.notice(as_note(Piece("tool_result", result)))

    def finish(self, reply: Reply) -> None:
        self._end_line()
        self._thinking = False

    def _end_line(self) -> None:
        if self._mid_line:
            self.text("\n")


class NotebookHandler(Handler):
    """Live Markdown in one output, which is updated in place."""

    def __init__(self) -> None:
        self._clear()

    def finish(self, reply: Reply) -> None:
        if self._pieces:
            self._paint()
        reply.streamed_in = running_cell()
        self._clear()

    def _clear(self) -> None:
        self._pieces: list[Piece] = []
        self._output: Any = None
        self._next_paint = 0.0

    def _add(self, kind: PieceKind, text: str) -> None:
        self._pieces.append(Piece(kind, text))
        if (start := perf_counter()) >= self._next_paint or kind == "tool_call":
            first = self._output is None
            self._paint()
            # Painting takes a core from the model. A long reply costs more, so it is done less.
            cost = 0 if first else perf_counter() - start  # the first one also imports
            self._next_paint = start + min(PAINT_EVERY_S + 100 * cost, 1)

    text: Any = partialmethod(_add, "text")
    reasoning: Any = partialmethod(_add, "reasoning")
    notice: Any = partialmethod(_add, "notice")
    tool_call: Any = partialmethod(_add, "tool_call")
    tool_result: Any = partialmethod(_add, "tool_result")

    def _paint(self) -> None:
        from IPython.display import display

        said = [piece for piece in self._pieces if piece.kind != "reasoning"]
        plain = "".join(p.text if p.kind == "text" else f"\n[{as_note(p)}]\n" for p in said)
        plain = printable(plain.replace("]\n\n[", "]\n[").strip("\n"))
        bundle = {"text/html": pieces_html(self._pieces), "text/plain": plain}
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)


def as_handler(handler: Handler | Callable[[str], object] | None) -> Handler:
    """The handler given, or the one that suits where this code runs."""
    if isinstance(handler, Handler):
        return handler
    if handler is None:
        live = running_cell() is not None and find_spec("markdown_it")
        return NotebookHandler() if live else PlainHandler()
    if not callable(handler) or isinstance(handler, type):
        raise TypeError("handler must be a Handler object, or a function that takes text.")
    plain: Any = PlainHandler()  # the user is still told of notices
    plain.text = handler
    return plain


class _ShownText(ShownOnce, str):
    pass


def shown_text(reply: Reply) -> str:
    """The reply's text, which a notebook that has just streamed it does not print again."""
    if reply.streamed_in is None:
        return reply.text
    text = _ShownText(reply.text)
    text.streamed_in = reply.streamed_in
    return text


def handle_stream_output(
    chunks: Iterable[Any], handler: Handler | Callable[[str], object] | None = None
) -> str:
    """Show and collect a raw `llm.create_chat_completion(..., stream=True)`."""
    show = as_handler(handler)
    parts, reason = [], None
    try:
        for chunk in chunks:
            for choice in chunk["choices"][:1]:
                reason = choice.get("finish_reason") or reason
                if piece := choice.get("delta", {}).get("content"):
                    parts.append(piece)
                    show.text(piece)
        if reason == "length":
            show.notice(ENDING_NOTICES["length"])
    finally:
        reply = Reply("".join(parts), finish_reason=reason or "interrupted")
        show.finish(reply)
    return shown_text(reply)
