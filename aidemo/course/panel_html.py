"""What the chat panel shows, as HTML. Every text from a user or a model is made inert here."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

from aidemo.chat import Piece, Reply
from aidemo.chat.content.calls import calls_of, written
from aidemo.chat.content.messages import Message, images_of, text_of
from aidemo.chat.handlers import pieces_html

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
    pieces: list[Piece] = field(default_factory=list)

    def html(self, streaming: bool = False) -> str:
        question = escape(self.question)
        page = f'<div class="aidemo-question">{question}</div>' if question else ""
        return f'{page}<div class="aidemo-answer">{pieces_html(self.pieces, streaming)}</div>'


def exchanges(messages: list[Message]) -> list[Exchange]:
    """A conversation as the panel shows it. The system prompt has its own place."""
    found: list[Exchange] = []
    for message in messages:
        if message["role"] == "user":
            found.append(Exchange("[image] " * len(images_of(message)) + text_of(message)))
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
    if reply is None:
        return ""
    if reply.prompt_tokens is None:
        return note("The server gave no token counts.")
    used = reply.prompt_tokens + (reply.new_tokens or 0)
    text = f"Context: {used:,} tokens"
    if context_size:
        bar = f'<meter value="{used}" max="{context_size}"></meter>'
        text = f"{bar} Context: {used:,} of {context_size:,} tokens"
    if reply.tokens_per_s:
        text += f" · {reply.tokens_per_s:.1f} tokens/s"
    return f'<div class="aidemo-note">{text}</div>'
