"""ChatSession: the conversation, and the ways to take a turn in it.

What a turn adds is the exchange's business, tokens and caches the engine's, display the handler's.
"""

import sys
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .content.images import image_part
from .content.messages import Message, plain_messages, text_of
from .content.tools import as_tools
from .engines import engine_for
from .exchange import Exchange
from .forks import new_lock
from .handlers import Handler, as_handler, shown_text
from .reply import Piece, Reply
from .sampling import checked_sampling
from .saved import SavedChat, read_chat, user_path, write_chat
from .stream import PATIENCE_S, Stream
from .turn import Turn


class ChatSession:
    """A conversation with a Llama, a transformers pipeline or a server.

    chat = ChatSession(llm, system="Answer briefly.")
    reply = chat.ask("Why is the sky blue?")
    chat.ask("And at sunset?", max_tokens=80)
    """

    tool_rounds = 8  # how often in one turn the model may call tools before it must answer

    def __init__(
        self,
        llm: Any,
        system: str | None = None,
        *,
        template: str | None = None,
        thinking: bool | None = None,
        handler: Handler | Callable[[str], object] | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        **sampling: Any,
    ) -> None:
        checked_sampling(sampling)
        as_handler(handler)
        self._llm, self.handler, self.sampling = llm, handler, sampling
        self.tools = [tool.function for tool in as_tools(tools).values()]
        self.messages: list[Message] = []
        self.last_reply: Reply | None = None
        self._engine = engine_for(llm, template, thinking)
        self._dropped = 0
        # Weak, so that a stream which its reader lets go of is ended at once.
        self._open: weakref.ref[Stream] | None = None
        self._lock = new_lock()
        self._loop_thread: threading.Thread | None = None  # where aask or astream last ran
        self._files: dict[Path, SavedChat] = {}  # what this chat last read or wrote in each
        self._other_keys: dict[str, Any] = {}
        self.system = system

    @property
    def llm(self) -> Any:
        """The model. To go on with another, give these messages to a new ChatSession."""
        return self._llm

    @property
    def system(self) -> str | None:
        first = self.messages[0] if self.messages else {}
        return first["content"] if first.get("role") in ("system", "developer") else None

    @system.setter
    def system(self, text: str | None) -> None:
        if self.system is not None:
            del self.messages[0]
        if text:
            self.messages.insert(0, {"role": "system", "content": text})

    @property
    def context_size(self) -> int | None:
        """How many tokens the model can see at once. A server does not say."""
        return self._engine.context_size

    @context_size.setter
    def context_size(self, tokens: int) -> None:
        if (longest := self._engine.longest_context) is None:
            raise ValueError("A server's context is set when the server is started.")
        if not isinstance(tokens, int) or not 64 <= tokens <= longest:
            raise ValueError(f"context_size must be from 64 to {longest} here, not {tokens!r}.")
        self._engine.context_size = tokens

    def ask(self, text: str | None = None, **options: Any) -> Reply:
        """Take one turn, showing the reply as it streams. Options are `images` and the sampling's.

        With no question, the model answers `messages` as they stand.
        """
        return self._ask(text, options)

    def stream(self, text: str | None = None, **options: Any) -> Generator[str, None, None]:
        """Take one turn, giving the answer's text piece by piece and showing nothing."""
        return (piece.text for piece in self.events(text, **options) if piece.kind == "text")

    def events(self, text: str | None = None, **options: Any) -> Generator[Piece, None, None]:
        """Like `stream`, with reasoning, notices, and calls of tools and their results too."""
        return self._begin(text, options)[1]

    async def aask(self, text: str | None = None, **options: Any) -> Reply:
        """`ask` for asyncio. Cancelling it acts like Ctrl-C."""
        from .background import Background

        background, self._loop_thread = Background(), threading.current_thread()
        return await background.run(self._ask, text, options, background)

    async def astream(self, text: str | None = None, **options: Any) -> AsyncGenerator[str, None]:
        """`stream` for asyncio."""
        from .background import Background

        background, self._loop_thread = Background(), threading.current_thread()
        _, events = await background.run(self._begin, text, options, background)
        events.read_for = threading.current_thread()
        try:
            while piece := await background.run(next, events, None):
                if piece.kind == "text":
                    yield piece.text
        finally:
            background.thread.submit(events.close)

    def prompt(self, text: str = "", images: Iterable[Any] = ()) -> str:
        """The exact prompt that asking `text` now would give the model."""
        return self._engine.prompt(self._turn(text, images))

    def add_message(self, role: str, content: str) -> None:
        """Add to the conversation without asking the model."""
        with self._between_turns():
            self.messages += plain_messages([{"role": role, "content": content}])

    def get_response_stream(self, text: str) -> str:
        """`ask`, under the name and with the result that llama-cpp-python tutorials use."""
        return shown_text(self.ask(text))

    def undo(self) -> str | None:
        """Remove the last exchange, and give back its question. None if there is none."""
        with self._between_turns():
            for index in reversed(range(len(self.messages))):
                if self.messages[index]["role"] == "user":
                    question, self.last_reply = plain_messages([self.messages[index]])[0], None
                    del self.messages[index:]
                    return text_of(question)
        return None

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        with self._between_turns():
            del self.messages[0 if self.system is None else 1 :]
            self.last_reply, self._dropped = None, 0

    def save(self, path: str | Path, cache: bool = False) -> None:
        """Write the chat as JSON. `cache=True` adds llama.cpp's KV cache, for a quick reopening.

        If the file holds anything that this chat has not read, it is kept under another name.
        """
        path, options = user_path(path), checked_sampling(self.sampling)
        sampling = {name: getattr(options, name) for name in self.sampling if name != "schema"}
        with self._locked():
            messages, thinking = plain_messages(self.messages), self._engine.thinking
            saved = SavedChat(messages, sampling, thinking, self._dropped, self._other_keys)
            if kept := write_chat(path, saved, self._files.get(path.resolve())):
                print(f"[What {path.name} held before is kept in {kept}]", file=sys.stderr)
            self._files[path.resolve()] = saved
            if cache:
                self._engine.save_state(self._turn(""), Path(f"{path}.kv"))

    @classmethod
    def load(cls, path: str | Path, llm: Any, **options: Any) -> "ChatSession":
        """Open a saved chat on any model. The constructor's `options` win over the file's."""
        path = user_path(path)
        saved, system = read_chat(path), options.pop("system", None)
        chat = cls(llm, **{"thinking": saved.thinking, **saved.sampling, **_given(options)})
        chat.messages, chat._dropped = plain_messages(saved.messages), saved.dropped_turns
        chat._files[path.resolve()], chat._other_keys = saved, saved.other_keys
        if system is not None:
            chat.system = system
        chat._engine.load_state(Path(f"{path}.kv"))
        return chat

    def _turn(self, text: str, images: Iterable[Any] = ()) -> Turn:
        messages = [*self.messages, *_question(text, images)]
        turn = Turn(messages, checked_sampling(self.sampling), self._dropped)
        turn.tools = [tool.described for tool in as_tools(self.tools).values()]
        return turn

    def _ask(self, text: str | None, options: dict[str, Any], background: Any = None) -> Reply:
        handler = as_handler(self.handler)
        with self._between_turns():
            exchange, events = self._begin(text, options, background)
            # Threads that share a model take whole turns, which is faster than token by token.
            exchange.lock = self._engine.lock
            try:
                for kind, piece in events:
                    getattr(handler, kind)(piece)
            except BaseException as error:
                events.throw(error)  # the turn must learn whether this was an interrupt or an error
            finally:
                handler.finish(exchange.reply)
        return exchange.reply

    def _begin(
        self, text: str | None, options: dict[str, Any], background: Any = None
    ) -> tuple[Exchange, Stream]:
        question, tools = _question(text, options.pop("images", None)), as_tools(self.tools)
        sampling = checked_sampling({**self.sampling, **_given(options)})
        with self._between_turns():
            history = question or plain_messages(self.messages)
            if not history or history[-1]["role"] not in ("user", "tool"):
                raise ValueError("There is nothing to answer. Give a question.")
            reply = Reply(dropped_turns=self._dropped)
            exchange = Exchange(self._engine, self.messages, question, sampling, tools, reply)
            exchange.background = background
            events = Stream(self._run(exchange), self._lock)
            self._open = weakref.ref(events)
        return exchange, events

    def _run(self, exchange: Exchange) -> Generator[Piece, None, None]:
        before, self.last_reply = self.last_reply, exchange.reply
        try:
            yield from exchange.pieces(self.tool_rounds)
        except (KeyboardInterrupt, GeneratorExit):
            exchange.reply.finish_reason = "interrupted"
            raise
        except BaseException as error:
            exchange.take_back(error)
            self.last_reply = before
            raise
        finally:
            if exchange.added and self.last_reply is exchange.reply:
                self._dropped = exchange.reply.dropped_turns

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """An event loop must not wait for a turn, which may itself be waiting for that loop."""
        on_loop = threading.current_thread() is self._loop_thread
        if not self._lock.acquire(timeout=PATIENCE_S if on_loop else -1):
            raise RuntimeError("A turn is under way in this chat. Await it or cancel it first.")
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _between_turns(self) -> Iterator[None]:
        """Have the chat to ourselves, once the turn under way has ended or been abandoned."""
        while True:
            with self._locked():
                events = self._open() if self._open else None
                if events is None or events.give_way():
                    yield
                    return
            del events
            time.sleep(0.01)


def _question(text: str | None, images: Any) -> list[Message]:
    """The user's new message, if there is one."""
    if not isinstance(text, str | None):
        raise TypeError(f"A message must be a string, not {type(text).__name__}.")
    if isinstance(images, str | bytes) or not isinstance(images, Iterable | None):
        images = [images]
    parts = [*map(image_part, images or ()), *([] if text is None else [text])]
    return plain_messages([{"role": "user", "content": parts}] if parts else [])


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
