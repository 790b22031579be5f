"""The engine for an OpenAI-compatible server, through the common protocol alone."""

import re
import secrets
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any

from ..content.calls import OPENINGS, calls_of, decoded, described, in_words
from ..content.messages import Message, every_text, images_of, text_of, with_text
from ..errors import ContextOverflowError, SchemaError, ServerError, TemplateError
from ..forks import new_lock
from ..turn import Turn
from . import Engine, Steps
from .connection import Server

PARALLEL_REQUESTS = 16
_ABOUT_SCHEMA = re.compile(r"response_format|schema|grammar", re.I)
# Fields that a reply can do without. The last two are in the standard, but not on every server.
_OPTIONAL = re.compile(
    r"\b(top_k|min_p|repeat_penalty|repetition_penalty|chat_template_kwargs|seed|stream_options)\b"
)
# Only the server knows its control tokens, but they have these shapes.
_CONTROL_START = re.compile(
    r"<(?=[|｜][^<>\s]{1,40}>|\w{1,40}\|>|/?s>|[be]os>|(start|end)_of_\w+>|seed:|SPECIAL_"
    r"|/?tool_(call|response)>)"
    r"|\[(?=/?(INST|SYSTEM_PROMPT|TOOL_\w+|AVAILABLE_TOOLS)]|gMASK])"
)
_BREAK = "\u200b"  # a space of no width
# Each of these is at least one token: a word, or three Chinese or Japanese characters.
_TOKEN_OR_MORE = re.compile(r"[\u3040-\u9fff]{1,3}|[^\s\u3040-\u9fff]+")


class ServerEngine(Engine):
    def __init__(self, server: Server, template: str | None, thinking: bool | None) -> None:
        if template is not None:
            raise TemplateError("A server applies its own template. Set it when you start it.")
        self.server, self.thinking, self.lock = server, thinking, new_lock()
        self._last: list[Message] = []
        self._counted: tuple[list[Message], Any, int] = ([], None, 0)
        self._told: set[str] = set()

    @property
    def knows_tools(self) -> bool:
        tool = described("now", "The time.", {"type": "object", "properties": {}})
        return self.server.shows("tool", tools=[tool])

    def steps(self, turn: Turn) -> Steps:
        """Ask, and ask again if the server refuses in a way that another request can cure."""
        # Only the server can count tokens. So what was left out last time stays out while the
        # chat merely grows; after an undo, an edit or a load, all of it is offered again.
        if turn.window.messages[: len(self._last)] != self._last or not self._last:
            turn.reply.dropped_turns = 0
        self._last = turn.window.messages if turn.shown else self._last
        turn.begin(openings=OPENINGS["<tool_call>"])  # some servers leave calls in the text
        dropped, most = turn.reply.dropped_turns, turn.window.droppable
        unknown = set(self.server.unknown_fields)
        formats = [  # the ways to send a schema: the standard one, then an older one
            {"type": "json_schema", "json_schema": {"name": "reply", "schema": turn.schema}},
            {"type": "json_object", "schema": turn.schema},
        ]
        while True:
            wanted = request_options(turn, self.thinks(turn), formats[0])
            options = {name: value for name, value in wanted.items() if name not in unknown}
            try:
                yield from self._attempt(turn, dropped, options)
                break
            except (ContextOverflowError, ServerError) as error:
                if turn.reply.first_token_s is not None:
                    raise  # part of a reply has been shown, so it is too late to start again
                if isinstance(error, ContextOverflowError):
                    if dropped == most:
                        raise
                    dropped += (most - dropped + 1) // 2  # half, so that it is not needed each turn
                elif named := options.keys() & _OPTIONAL.findall(error.said):
                    unknown |= named
                elif turn.schema is not None and _ABOUT_SCHEMA.search(error.said):
                    formats.pop(0)
                    if not formats:
                        raise SchemaError(f"The schema cannot be enforced. {error}") from None
                else:
                    raise
        self.server.unknown_fields |= unknown  # only now is it proved that they were the cause
        if untold := (wanted.keys() & unknown) - self._told:
            self._told |= untold
            turn.notice(f"The server does not take {', '.join(sorted(untold))}: left out.")
        self._check_count(turn)

    def _check_count(self, turn: Turn) -> None:
        """Some servers trim a long prompt without a word. Only their token count shows it."""
        sent, counted = turn.window.without(turn.reply.dropped_turns), turn.reply.prompt_tokens
        if not counted or not turn.shown:
            return
        known, setting, least = self._counted
        if sent[: len(known)] != known or setting != (self.thinks(turn), turn.tools):
            known, least = [], 0
        least += sum(len(_TOKEN_OR_MORE.findall(text_of(m))) + 1 for m in sent[len(known) :])
        self._counted = sent, (self.thinks(turn), turn.tools), max(counted, least)
        if counted < least:
            message = (
                f"The server read only {counted} tokens of a prompt that has at least {least}, "
                "so the model did not see all of it. Start the server with a larger context."
            )
            turn.notice(message)
            if not turn.streamed:
                turn.reply.error = message

    def run_many(self, turns: list[Turn]) -> Steps:
        stopping = False

        def run(turn: Turn) -> None:
            try:
                with closing(self.steps(turn)) as steps:
                    for _ in steps:
                        if stopping:
                            return
            except ContextOverflowError as error:
                turn.fail(error)

        pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        try:
            pending = {pool.submit(run, turn) for turn in turns}
            while pending:
                done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                yield
        finally:
            stopping = True
            pool.shutdown(wait=False, cancel_futures=True)

    def _attempt(self, turn: Turn, dropped: int, options: dict[str, Any]) -> Steps:
        typed = turn.window.without(dropped)
        if any(map(calls_of, typed)) and not self.knows_tools:
            typed = in_words(typed)
        for message in filter(images_of, typed):
            if not self.server.shows("image", with_text(message, "Hi")["content"]):
                fix = "Serve a vision model, with its projector (llama-server --mmproj)."
                raise ValueError(f"This server's model cannot see images. {fix}")
        # A typed control token is broken, so that the server reads it as the text that it is.
        messages = every_text(typed, lambda text: _CONTROL_START.sub(rf"\g<0>{_BREAK}", text))
        try:
            with closing(self.server.stream(messages, options)) as chunks:
                yield from _read(chunks, turn, dropped, _BREAK if messages != typed else "")
        except ConnectionAbortedError:
            # A server that has begun a stream may have no way to refuse but to hang up.
            # Asked for one token with no stream, it says why.
            if turn.reply.first_token_s is None:
                options.pop("stream_options", None)
                self.server.count(messages, options)
            raise


def _read(chunks: Any, turn: Turn, dropped: int, added: str) -> Steps:
    reason, calls = None, dict[Any, tuple[str, str]]()
    for chunk in chunks:
        if usage := chunk.get("usage"):
            turn.reply.prompt_tokens = usage.get("prompt_tokens")
            turn.reply.new_tokens = usage.get("completion_tokens")
            details = usage.get("prompt_tokens_details") or {}
            turn.reply.cached_tokens = details.get("cached_tokens")
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            text = (delta.get("content") or "").replace(added, "")  # the model may copy it
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            for part in delta.get("tool_calls") or []:
                index, function = part.get("index", len(calls)), part.get("function") or {}
                name, arguments = calls.get(index, ("", ""))
                calls[index] = (
                    function.get("name") or name,
                    arguments + (function.get("arguments") or ""),
                )
            if text or reasoning or calls:
                turn.drop(dropped)
                turn.write(text, reasoning)
            reason = choice.get("finish_reason") or reason
        if turn.finished:  # a stop string or a loop; hanging up stops the server's work too
            return
        yield
    if reason is None:
        raise ConnectionAbortedError(
            "The server ended its stream without a finish reason, so the reply is incomplete. "
            "Look in its log. llama_cpp.server needs --interrupt_requests false to serve "
            "more than one user."
        )
    if reason in ("abort", "error", "content_filter"):
        raise RuntimeError(f"The server gave up on the reply ({reason}). Look in its log.")
    if reason == "length" and turn.reply.first_token_s is None and not turn.reply.new_tokens:
        fix = "Shorten the message, or give it a larger context."
        raise ContextOverflowError(f"The server had no room to answer. {fix}")
    turn.drop(dropped)
    if turn.tools and reason != "length":  # half a call must not run
        turn.calls += [(name, decoded(text.replace(added, ""))) for name, text in calls.values()]
    turn.finish("length" if reason == "length" else "stop")


def request_options(turn: Turn, thinking: bool | None, form: Any) -> dict[str, Any]:
    """Every setting is sent, as servers' defaults differ. Most ignore names they do not know.

    Stop strings are not sent: the turn applies them, to the answer and not to the reasoning.
    """
    sampling = turn.sampling
    options = {
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repeat_penalty or 1.0,
        "repetition_penalty": sampling.repeat_penalty or 1.0,
        # Left to itself, a server may give the same "random" reply after every start.
        "seed": secrets.randbelow(2**31) if sampling.seed is None else sampling.seed,
        "chat_template_kwargs": None if thinking is None else {"enable_thinking": thinking},
        "response_format": None if turn.schema is None else form,
        "tools": turn.tools or None,
        "stream_options": {"include_usage": True},
    }
    return {name: value for name, value in options.items() if value is not None}
