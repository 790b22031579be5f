"""A chat panel for notebooks, on ipywidgets 7.7 and 8.

A loop that runs to the end of a reply never hears Stop, and Colab does not paint what a
background thread changes. So the reply is read in short steps on the kernel's event loop.
"""

import asyncio
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from aidemo.machine.extras import require

try:
    import ipywidgets as widgets
except ImportError:
    require("notebook")  # gives the install command
    raise

from aidemo.chat import ChatSession, Piece
from aidemo.chat.content.messages import Message, images_of, plain_messages, text_of
from aidemo.chat.saved import unused_path, user_path
from aidemo.course import panel_html
from aidemo.course.panel_settings import Settings

STEP_S = 0.1  # decode this long, then let the kernel handle clicks
PAUSE_S = 0.001  # handling one click takes the event loop several rounds
PAINT_SHARE = 0.015  # a long reply takes longer to render, so it is painted less often


@dataclass
class _Running:
    """The turn under way."""

    events: Generator[Piece, None, None]
    exchange: panel_html.Exchange
    view: Any
    replaced: list[Message]  # what Retry removed; put back if no answer comes
    next_paint: float = 0.0


class ChatPanel:
    """Shows a ChatSession. End a cell with it. Save writes its files into `folder`.

    panel = ChatPanel(ChatSession(llm))
    panel.send("Hello")   # as if typed; returns at once
    panel.wait()          # reads the reply to its end; needs no browser
    """

    def __init__(self, chat: ChatSession, folder: str | Path = ".") -> None:
        self.chat, self.folder = chat, user_path(folder)
        self._running: _Running | None = None
        self._shown: list[Message] = []
        self._failed = ""
        self._cleared: list[Message] = []
        self._entered = False
        try:
            self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None
        self._build()
        self._settle()

    def send(self, text: str) -> None:
        """Begin a turn, unless one is under way. The reply streams once the cell has ended."""
        if not self._running and text.strip():
            self.settings.refresh()
            self._begin(text.strip(), replaced=[])

    def wait(self) -> None:
        """Read the reply under way to its end, now."""
        while self._running:
            self._step(self._running)

    def stop(self) -> None:
        """End the reply under way, and keep what has arrived."""
        if self._running:
            self._end(self._running)

    def retry(self) -> None:
        """Ask again: the message that failed, or else the last one, in place of its answer.

        After Clear, it brings the chat back instead.
        """
        self.stop()
        if self._failed:
            self._begin(self._failed, replaced=[])
            return
        if self._cleared and not self._conversation():
            self.chat.messages += self._cleared
            self._cleared, self.status.value = [], ""
            self._settle()
            return
        before = list(self.chat.messages)
        if (question := self.chat.undo()) is not None:
            self._begin(question, replaced=before[len(self.chat.messages) :])

    def clear(self) -> None:
        self.stop()
        before = list(self.chat.messages)
        self.chat.reset()
        self._cleared = before[len(self.chat.messages) :] or self._cleared
        self._failed = ""
        self.status.value = panel_html.note("Retry brings the chat back.") if self._cleared else ""
        self._settle()

    def save(self) -> Path:
        path = unused_path(self.folder / time.strftime("chat-%Y%m%d-%H%M%S.json"))
        self.chat.save(path)
        self.status.value = panel_html.note(f"Saved to {path.absolute()}")
        return path

    def close(self) -> None:
        """Remove the panel. ipywidgets keeps every open widget alive, and with it the model."""
        self.stop()
        _close(self.view)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        state = {"model_id": self.view.model_id, "version_major": 2, "version_minor": 0}
        plain = "[The chat panel appears here when the notebook is running.]"
        display({"application/vnd.jupyter.widget-view+json": state, "text/plain": plain}, raw=True)

    def _build(self) -> None:
        self.box = widgets.Text(
            placeholder="Type a message and press Enter",
            continuous_update=False,
            layout={"flex": "1", "width": "auto"},
        )
        self.box.on_msg(lambda _box, message, _buffers: self._soon(self._on_box_message, message))
        self.box.observe(lambda _change: self._soon(self._send_if_entered), "value")
        actions: dict[str, Any] = {"Send": self._send_typed, "Stop": self.stop}
        actions |= {"Retry": self.retry, "Clear": self.clear, "Save": self.save}
        self.buttons = {name: self._button(name, action) for name, action in actions.items()}
        self.buttons["Send"].button_style = "primary"
        self.log = widgets.VBox(layout={"flex": "none"}).add_class("aidemo-log")
        self.status, self.meter = widgets.HTML(), widgets.HTML()
        self.settings = Settings(self.chat)
        # A reversed column stays scrolled to its end, with no script.
        window = {"flex_flow": "column-reverse", "max_height": "26em", "overflow": "auto"}
        rows = [
            widgets.HTML(panel_html.STYLE, layout={"display": "none"}),
            widgets.Box([self.log], layout=window),
            self.status,
            widgets.HBox([self.box, *self.buttons.values()]),
            self.meter,
            self.settings.view,
        ]
        self.view = widgets.VBox(rows, layout={"max_width": "56em"})

    def _button(self, name: str, action: Callable[[], object]) -> Any:
        button = widgets.Button(description=name, layout={"width": "5em", "flex": "none"})
        button.on_click(lambda _button: self._soon(action))
        return button

    def _soon(self, action: Callable[..., object], *arguments: object) -> None:
        """JupyterLab may deliver clicks on another thread; the model is used on the cells' own."""

        def guarded() -> None:
            try:
                action(*arguments)
            except Exception as error:  # raised in a callback, it would reach no cell
                self.status.value = panel_html.problem(error)

        if self._loop:
            self._loop.call_soon_threadsafe(guarded)
        else:
            guarded()

    def _on_box_message(self, message: dict[str, str]) -> None:
        # The browser sends "submit" on a keypress of Enter, and an input method that is
        # composing makes no keypress. Watching the value alone would also send on leaving the box.
        if message.get("event") == "submit" and not self._running:
            self._entered = True
            # New text arrives just after the Enter. If none does, the box has not changed.
            if self._loop:
                self._loop.call_later(0.5, self._soon, self._send_if_entered)

    def _send_if_entered(self) -> None:
        if self._entered:
            self._send_typed()

    def _send_typed(self) -> None:
        self._entered = False
        self.send(self.box.value)

    def _begin(self, text: str, replaced: list[Message]) -> None:
        self._failed = self.status.value = ""
        self._catch_up()
        exchange = panel_html.Exchange(text)
        view = widgets.HTML(exchange.html(streaming=True))
        self._running = _Running(_events(self.chat, text, replaced), exchange, view, replaced)
        self.log.children += (view,)
        if self.box.value.strip() == text:
            self.box.value = ""
        self._enable_buttons()
        self._continue(self._running)

    def _continue(self, turn: _Running) -> None:
        def resume() -> None:
            if turn is self._running:
                self._step(turn)
                self._continue(turn)

        if self._loop and turn is self._running:
            self._loop.call_later(PAUSE_S, self._soon, resume)

    def _step(self, turn: _Running) -> None:
        deadline = time.perf_counter() + STEP_S
        try:
            for piece in turn.events:
                turn.exchange.pieces.append(piece)
                if time.perf_counter() >= deadline:
                    self._paint(turn)
                    return
        except KeyboardInterrupt:
            self._end(turn)
            raise
        except Exception as error:
            self._end(turn, error)
        else:
            self._end(turn)

    def _paint(self, turn: _Running) -> None:
        """Only the newest exchange is sent to the browser, however long the chat is."""
        if (start := time.perf_counter()) >= turn.next_paint:
            turn.view.value = turn.exchange.html(streaming=True)
            turn.next_paint = start + min((time.perf_counter() - start) / PAINT_SHARE, 2)

    def _end(self, turn: _Running, error: Exception | None = None) -> None:
        self._running = None
        turn.events.close()
        added = self._conversation()[len(self._shown) :]
        if error is None and added and text_of(added[0]) == turn.exchange.question:
            if self.chat.last_reply and self.chat.last_reply.finish_reason == "interrupted":
                turn.exchange.pieces.append(Piece("notice", "Stopped."))
            turn.view.value = turn.exchange.html()
            self._shown += takewhile(lambda m: m is added[0] or m["role"] != "user", added)
        else:  # nothing was added to the chat, so give back what the turn took
            self.log.children = self.log.children[:-1]
            _close(turn.view)
            self.chat.messages += turn.replaced
            if not turn.replaced:
                self._failed = turn.exchange.question
                self.box.value = self.box.value or self._failed
        if error:
            self.status.value = panel_html.problem(error)
        self._settle()

    def _conversation(self) -> list[Message]:
        return [
            message for message in plain_messages(self.chat.messages) if message["role"] != "system"
        ]

    def _catch_up(self) -> None:
        """Redraw from the first exchange that was undone, or changed by code in another cell."""
        now = self._conversation()
        if now == self._shown:
            return
        old, new = panel_html.exchanges(self._shown), panel_html.exchanges(now)
        pairs = enumerate(zip(old, new, strict=False))
        same = next((i for i, (a, b) in pairs if a != b), min(len(old), len(new)))
        kept, stale = self.log.children[:same], self.log.children[same:]
        self.log.children = (*kept, *(widgets.HTML(each.html()) for each in new[same:]))
        self._shown = now
        for view in stale:
            _close(view)

    def _settle(self) -> None:
        self._enable_buttons()
        self._catch_up()
        self.meter.value = panel_html.meter(self.chat.last_reply, self.chat.context_size)

    def _enable_buttons(self) -> None:
        self.buttons["Send"].disabled = self._running is not None
        self.buttons["Stop"].disabled = self._running is None


def _events(chat: ChatSession, text: str, replaced: list[Message]) -> Generator[Piece, None, None]:
    """Puts off even the checks of a turn until its first step, where errors are shown."""
    yield from chat.events(text, images=images_of(replaced[0]) if replaced else [])


def _close(widget: Any) -> None:
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    parts += getattr(widget, "children", ())
    widget.close()
    for part in filter(None, parts):
        _close(part)
