"""What the chat panel is made of. Every text from a user or a model is made inert here."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

import ipywidgets as widgets

from aidemo.chat import ChatSession, Piece, Reply
from aidemo.chat.content.calls import calls_of, written
from aidemo.chat.content.messages import Message, images_of, plain_messages, text_of
from aidemo.chat.handlers import pieces_html
from aidemo.chat.sampling import checked_sampling

SLIDERS = {"temperature": (0, 2), "top_p": (0, 1), "min_p": (0, 1), "repeat_penalty": (1, 2)}
NUMBERS = {"top_k": "top_k (0: off)", "max_tokens": "max_tokens (0: off)"}
# See-through greys suit both light and dark themes.
STYLE = """<style>
.aidemo-log .widget-html { flex: none; }
.aidemo-log .widget-html-content { line-height: 1.5; min-width: 0; overflow-wrap: anywhere; }
.aidemo-log p, .aidemo-log ol, .aidemo-log ul { margin: 0.4em 0; }
.aidemo-log pre { background: #8882; padding: 0.5em; overflow-x: auto; line-height: 1.3; }
.aidemo-log td, .aidemo-log th { border: 1px solid #8886; padding: 0.1em 0.5em; }
.aidemo-log a { text-decoration: underline; }
.aidemo-log details, .aidemo-note { opacity: 0.7; font-size: 0.9em; }
.aidemo-question { background: #2b7de926; border-radius: 0.7em; padding: 0.4em 0.8em;
  margin: 0.6em 0 0.3em auto; width: fit-content; max-width: 80%; white-space: pre-wrap; }
.aidemo-error { border-left: 3px solid #d33; background: #d332; padding: 0.3em 0.6em;
  line-height: 1.5; }
</style>"""


@dataclass
class Exchange:
    """A question and as much of its answer as has arrived."""

    question: str
    images: int = 0
    pieces: list[Piece] = field(default_factory=list)

    def html(self, streaming: bool = False) -> str:
        question = "[image] " * self.images + escape(self.question)
        page = f'<div class="aidemo-question">{question}</div>' if question else ""
        return f'{page}<div class="aidemo-answer">{pieces_html(self.pieces, streaming)}</div>'


def exchanges(messages: list[Message]) -> list[Exchange]:
    """A conversation as the panel shows it. The system prompt has its own place."""
    found: list[Exchange] = []
    for message in plain_messages(messages):
        if message["role"] == "user":
            found.append(Exchange(text_of(message), len(images_of(message))))
        elif message["role"] != "system":
            found = found or [Exchange("")]
            kind: Any = "tool_result" if message["role"] == "tool" else "text"
            found[-1].pieces.append(Piece(kind, text_of(message) + "\n\n"))
            for call in calls_of(message):
                found[-1].pieces.append(Piece("tool_call", written(**call["function"])))
    return found


def note(text: str) -> str:
    return f'<div class="aidemo-note">{escape(text)}</div>'


def problem(error: BaseException) -> str:
    return f'<div class="aidemo-error">{escape(str(error) or type(error).__name__)}</div>'


def meter(reply: Reply | None, context_size: int | None) -> str:
    """How full the context was after the last reply, and how fast that reply came."""
    if reply is None or reply.prompt_tokens is None:
        return note("The server gave no token counts.") if reply else ""
    used = reply.prompt_tokens + (reply.new_tokens or 0)
    bar = f'<meter value="{used}" max="{context_size}"></meter> ' if context_size else ""
    whole = f" of {context_size:,}" if context_size else ""
    speed = f" · {reply.tokens_per_s:.1f} tokens/s" if reply.tokens_per_s else ""
    return f'<div class="aidemo-note">{bar}Context: {used:,}{whole} tokens{speed}</div>'


class Settings:
    """The folded controls. Each one writes straight into the ChatSession."""

    def __init__(self, chat: ChatSession) -> None:
        self.chat = chat
        look = {"style": {"description_width": "12em"}, "layout": {"width": "95%"}}
        self.controls = {"system": widgets.Textarea(description="System prompt", rows=2, **look)}
        for name, (low, high) in SLIDERS.items():
            span = {"min": low, "max": high, "step": 0.01}
            self.controls[name] = widgets.FloatSlider(description=name, **span, **look)
        for name, label in NUMBERS.items():
            self.controls[name] = widgets.BoundedIntText(max=10**6, description=label, **look)
        self.refresh()
        for name, control in self.controls.items():
            control.continuous_update = False
            control.observe(lambda change, name=name: self._write(name, change["new"]), "value")
        self.view = widgets.Accordion([widgets.VBox(list(self.controls.values()))])
        self.view.set_title(0, "Settings")
        self.view.selected_index = None

    def refresh(self) -> None:
        """Show the chat's values, which code in another cell may have changed."""
        sampling = checked_sampling(self.chat.sampling)
        self._refreshing = True  # a slider clamps a value, and that must not be written back
        self.controls["system"].value = self.chat.system or ""
        for name in (*SLIDERS, *NUMBERS):
            self.controls[name].value = getattr(sampling, name) or self.controls[name].min
        self._refreshing = False

    def _write(self, name: str, value: object) -> None:
        if self._refreshing:
            return
        if name == "system":
            self.chat.system = str(value)
        else:
            self.chat.sampling[name] = (value or None) if name == "max_tokens" else value
