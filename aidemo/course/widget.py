"""A chat panel for notebooks, on ipywidgets 7.7 and 8.

A loop that runs to the end of a reply never hears Stop, and Colab does not paint what a
background thread changes. So the reply is read in short steps on the kernel's event loop.
"""

import asyncio
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from aidemo.machine.extras import require

try:
    import ipywidgets as widgets
except ImportError:
    require("notebook")  # gives the install command
    raise

from aidemo.chat import ChatSession, Piece
from aidemo.chat.content.messages import Message, images_of, plain_messages
from aidemo.chat.saved import unused_path, user_path
from aidemo.course import panel_parts as parts

STEP_S = 0.1  # decode this long, then let the kernel handle clicks
PAUSE_S = 0.001  # handling one click takes the event loop several rounds
PAINT_SHARE = 0.015  # a long reply takes longer to render, so it is painted less often


class ChatPanel:
    """Shows a ChatSession. End a cell with it. Save writes its files into `folder`."""

    def __init__(self, chat: ChatSession, folder: str | Path = ".") -> None:
        self.chat, self.folder = chat, user_path(folder)
        self._running: Generator[None, None, None] | None = None  # the turn under way
        self._shown: list[parts.Exchange] = []  # the chat, when the log was last drawn
        self._failed = ""
        self._cleared: list[Message] = []
        self._entered = False
        self._loop: asyncio.AbstractEventLoop | None = None
        with suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()
        self._build()
        self._refresh()

    def send(self, text: str) -> None:
        """Begin a turn, unless one is under way. The reply streams once the cell has ended."""
        self._entered = False
        if not self._running and text.strip():
            self.settings.refresh()
            self._begin(text.strip(), replaced=[])

    def wait(self) -> None:
        """Read the reply under way to its end, now."""
        while self._running:
            next(self._running, None)

    def stop(self) -> None:
        """End the reply under way, and keep what has arrived."""
        if self._running:
            self._running.close()

    def retry(self) -> None:
        """Ask the message that failed, or else the last one, again. After Clear, undo that."""
        self.stop()
        before = list(self.chat.messages)
        if self._failed:
            self._begin(self._failed, replaced=[])
        elif self._cleared and not parts.exchanges(before):
            self.chat.messages += self._cleared
            self._cleared, self.status.value = [], ""
            self._refresh()
        elif (question := self.chat.undo()) is not None:
            self._begin(question, replaced=before[len(self.chat.messages) :])

    def clear(self) -> None:
        self.stop()
        before = list(self.chat.messages)
        self.chat.reset()
        self._cleared = before[len(self.chat.messages) :] or self._cleared
        self._failed = ""
        self.status.value = parts.note("Retry brings the chat back.") if self._cleared else ""
        self._refresh()

    def save(self) -> Path:
        path = unused_path(self.folder / time.strftime("chat-%Y%m%d-%H%M%S.json"))
        self.chat.save(path)
        self.status.value = parts.note(f"Saved to {path.absolute()}")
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
        self.box = widgets.Text(continuous_update=False, layout={"flex": "1", "width": "auto"})
        self.box.placeholder = "Type a message and press Enter"
        self.box.on_msg(lambda _box, message, _buffers: self._soon(self._on_box_message, message))
        self.box.observe(lambda _change: self._soon(self._send_if_entered), "value")
        actions: dict[str, Any] = {"Send": lambda: self.send(self.box.value), "Stop": self.stop}
        actions |= {"Retry": self.retry, "Clear": self.clear, "Save": self.save}
        size = {"width": "5em", "flex": "none"}
        self.buttons = {name: widgets.Button(description=name, layout=size) for name in actions}
        for name, action in actions.items():
            self.buttons[name].on_click(lambda _button, action=action: self._soon(action))
        self.buttons["Send"].button_style = "primary"
        self.log = widgets.VBox(layout={"flex": "none"}).add_class("aidemo-log")
        self.status, self.meter = widgets.HTML(), widgets.HTML()
        self.settings = parts.Settings(self.chat)
        # A reversed column stays scrolled to its end, with no script.
        window = {"flex_flow": "column-reverse", "max_height": "26em", "overflow": "auto"}
        history = widgets.Box([self.log], layout=window)
        entry = widgets.HBox([self.box, *self.buttons.values()])
        style = widgets.HTML(parts.STYLE, layout={"display": "none"})
        rows = [style, history, self.status, entry, self.meter, self.settings.view]
        self.view = widgets.VBox(rows, layout={"max_width": "56em"})

    def _soon(self, action: Callable[..., object], *arguments: object) -> None:
        """JupyterLab may deliver clicks on another thread; the model is used on the cells' own."""

        def guarded() -> None:
            try:
                action(*arguments)
            except Exception as error:  # raised in a callback, it would reach no cell
                self.status.value = parts.problem(error)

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
            self.send(self.box.value)

    def _begin(self, text: str, replaced: list[Message]) -> None:
        self._failed = self.status.value = ""
        self._refresh(running=True)
        if self.box.value.strip() == text:
            self.box.value = ""
        self._running = self._turn(text, replaced)
        self._step(self._running)

    def _step(self, turn: Generator[None, None, None]) -> None:
        with suppress(StopIteration):
            next(turn)
            if self._loop:
                self._loop.call_later(PAUSE_S, self._soon, self._step, turn)

    def _turn(self, text: str, replaced: list[Message]) -> Generator[None, None, None]:
        """Pauses after each step, and closing it is Stop. `replaced` is what Retry removed."""
        images = images_of(plain_messages(replaced)[0]) if replaced else []
        exchange = parts.Exchange(text, len(images))
        view = widgets.HTML(exchange.html(streaming=True))
        self.log.children += (view,)
        try:
            yield
            deadline, next_paint = time.perf_counter() + STEP_S, 0.0
            with closing(self.chat.events(text, images=images)) as events:
                for piece in events:
                    exchange.pieces.append(piece)
                    if (now := time.perf_counter()) < deadline:
                        continue
                    if now >= next_paint:  # only this exchange is sent, however long the chat is
                        view.value = exchange.html(streaming=True)
                        next_paint = now + min((time.perf_counter() - now) / PAINT_SHARE, 2)
                    yield
                    deadline = time.perf_counter() + STEP_S
        except Exception as error:
            self.status.value = parts.problem(error)
        finally:
            self._end(exchange, view, replaced)

    def _end(self, exchange: parts.Exchange, view: Any, replaced: list[Message]) -> None:
        self._running = None
        added = parts.exchanges(self.chat.messages)[len(self._shown) :]
        if added and added[0].question == exchange.question:
            if self.chat.last_reply and self.chat.last_reply.finish_reason == "interrupted":
                exchange.pieces.append(Piece("notice", "Stopped."))
            view.value = exchange.html()
            self._shown.append(added[0])
        else:  # nothing was added to the chat, so give back what the turn took
            self.log.children = self.log.children[:-1]
            _close(view)
            self.chat.messages += replaced
            if not replaced:
                self._failed = exchange.question
                self.box.value = self.box.value or self._failed
        self._refresh()

    def _refresh(self, running: bool = False) -> None:
        """Redraw from the first exchange that was undone, or changed by code in another cell."""
        old, new = self._shown, parts.exchanges(self.chat.messages)
        pairs = enumerate(zip(old, new, strict=False))
        same = next((i for i, (a, b) in pairs if a != b), min(len(old), len(new)))
        kept, stale = self.log.children[:same], self.log.children[same:]
        self.log.children = (*kept, *(widgets.HTML(each.html()) for each in new[same:]))
        self._shown = new
        for view in stale:
            _close(view)
        self.buttons["Send"].disabled, self.buttons["Stop"].disabled = running, not running
        self.meter.value = parts.meter(self.chat.last_reply, self.chat.context_size)


def _close(widget: Any) -> None:
    owned = [getattr(widget, name, None) for name in ("layout", "style")]
    for part in filter(None, [*owned, *getattr(widget, "children", ())]):
        _close(part)
    widget.close()
