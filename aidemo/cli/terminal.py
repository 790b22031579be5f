"""A conversation in a terminal: read a line, answer it or obey it, and save."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from aidemo.chat import ChatSession, Reply
from aidemo.chat.content.messages import Message, plain_messages
from aidemo.chat.handlers import printable
from aidemo.chat.saved import read_chat, unused_path, user_path
from aidemo.files.corpus import decode

MOST_PIPED_BYTES = 16 * 1024**2
LEAVE = ("exit", "quit", "bye", "/exit", "/quit", "/bye")
HELP = """\
/reset        forget everything but the system prompt
/undo         remove the last exchange, or take back /reset
/save FILE    save the chat as JSON
/stats        tokens and speed of the last reply
//text        send a message that begins with a slash
Ctrl-C stops a reply. exit, quit, bye or Ctrl-D leaves."""


def read_pipe() -> str:
    """All of standard input, as one message."""
    data = sys.stdin.buffer.read(MOST_PIPED_BYTES + 1)
    if len(data) > MOST_PIPED_BYTES:
        raise ValueError(f"The piped input is over {MOST_PIPED_BYTES >> 20} MiB. Send less.")
    return decode(data, "The piped input")


class Terminal:
    def __init__(self, llm: Any, history: Path | None, **options: Any) -> None:
        self.history = user_path(history) if history else None
        self._llm, self._options = llm, options
        self._on_file: list[Message] | None = None  # the history's messages, as last seen
        self._before_reset: list[Message] = []
        if self.history and self.history.exists():
            self._load(self.history)
            # A folder that cannot be written should fail now, not after a long reply.
            tempfile.TemporaryFile(dir=self.history.resolve().parent).close()
        else:
            self.chat = ChatSession(llm, **options)
        self.save()

    def run(self) -> None:
        """Talk until the user leaves. Neither Ctrl-C nor a failed turn ends the program."""
        with suppress(ImportError):  # Windows has no readline, but its console edits lines itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        resumed = f"Resumed after {count} exchanges. " if (count := self._exchanges()) else ""
        say(f"{resumed}Type a message. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                line = input(">>> ").strip()
                if line.lower() in LEAVE:
                    return
                self.handle(line)
            except EOFError:
                say("")
                return
            except KeyboardInterrupt:
                say("\n[Stopped. Ctrl-D leaves.]")
            except (OSError, ValueError, MemoryError, RuntimeError) as error:
                say(f"Error: {error}")

    def handle(self, line: str) -> None:
        name, _, argument = line.partition(" ")
        if line.startswith("/") and name[1:].isalpha():  # so /etc/hosts is a message
            say(self.obey(name.lower(), argument.strip()))
            self.save()
        elif line:
            self.answer(line[1:] if line.startswith("//") else line)

    def answer(self, text: str) -> None:
        self._catch_up()
        self._before_reset = []
        try:
            self.chat.ask(text)
        finally:  # an interrupted reply is part of the chat too
            self.save()

    def obey(self, command: str, argument: str) -> str:
        if self._catch_up() and command == "/undo":
            return "The last exchange is not the one that you saw. /undo again removes it."
        match command:
            case "/help":
                return HELP
            case "/reset":
                kept = ""
                if self._exchanges():
                    self._before_reset = list(self.chat.messages)
                    if self.history:
                        self.chat.save(copy := unused_path(self.history))
                        kept = f" It is also kept in {copy}"
                self.chat.reset()
                return f"The chat is empty again. /undo brings it back.{kept}"
            case "/undo" if self._before_reset and not self._exchanges():
                self.chat.messages, self._before_reset = self._before_reset, []
                return "The chat is back."
            case "/undo":
                if (question := self.chat.undo()) is None:
                    return "There is nothing to undo."
                return f"The last exchange is removed: {question[:60]!r}"
            case "/save":
                if not (path := argument.strip("'\"") or self.history):
                    return "Name a file: /save chat.json"
                self.chat.save(path)
                return f"Saved to {path}"
            case "/stats":
                reply, context_size = self.chat.last_reply, self.chat.context_size
                return statistics(reply, context_size) if reply else "There is no reply yet."
        return f"There is no command {command}.\n{HELP}"

    def save(self) -> None:
        if self.history and self.chat.messages != self._on_file:
            self.chat.save(self.history)
            self._on_file = plain_messages(self.chat.messages)

    def _load(self, history: Path) -> None:
        self._on_file = read_chat(history).messages
        self.chat = ChatSession.load(history, self._llm, **self._options)

    def _catch_up(self) -> bool:
        """Go on from what another terminal has saved, unless we have unsaved turns ourselves."""
        if self.history and self.chat.messages == self._on_file:
            with suppress(OSError, ValueError):  # the next save says what is wrong with the file
                if read_chat(self.history).messages != self._on_file:
                    self._load(self.history)
                    say(f"[Going on from the {self._exchanges()} exchanges now in {self.history}]")
                    return True
        return False

    def _exchanges(self) -> int:
        return sum(message["role"] == "user" for message in self.chat.messages)


def statistics(reply: Reply, context_size: int | None) -> str:
    rows = {
        "finish reason": reply.finish_reason,
        "prompt tokens": reply.prompt_tokens,
        "of them cached": reply.cached_tokens,
        "new tokens": reply.new_tokens,
        "context size": context_size,
        "exchanges left out": reply.dropped_turns,
        "first token, s": reply.first_token_s and round(reply.first_token_s, 2),
        "tokens/s": reply.tokens_per_s and round(reply.tokens_per_s, 1),
    }
    return "\n".join(f"{name:20}{'unknown' if n is None else n}" for name, n in rows.items())


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)
