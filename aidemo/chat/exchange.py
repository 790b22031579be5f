"""All that follows from one question: calls of tools, their results, and the answer.

Each time the model writes is a Turn. Without tools there is just one.
"""

import inspect
import json
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from .content.calls import Call, Described, own_offer, written
from .content.messages import Message, followed_by
from .content.tools import Tool
from .engines.base import Engine
from .errors import ContextOverflowError
from .reply import Piece, Reply, ToolCall
from .sampling import Sampling
from .turn import Turn

LONGEST_RESULT = 2**20  # characters
CUT = "\n[The rest was cut: it is too long for the context.]"


@dataclass
class Exchange:
    engine: Engine
    history: list[Message]  # up to and with the question
    sampling: Sampling
    tools: dict[str, Tool]
    rounds: int  # how often the model may call tools
    reply: Reply  # that of the latest turn
    background: Any = None  # under asyncio
    lock: AbstractContextManager[Any] = nullcontext()  # held while the model writes
    added: list[Message] = field(default_factory=list)  # true to date before each piece
    ran: list[ToolCall] = field(default_factory=list)

    def pieces(self) -> Generator[Piece, None, None]:
        described = [tool.described() for tool in self.tools.values()]
        for _ in range(self.rounds if described else 0):
            turn = yield from self._offer(described)
            if not turn.calls and turn.shown:
                return
            if not turn.calls:
                break
            if not (turn.shown and turn.reply.text):
                message = {"role": "assistant", "content": ""}
            else:
                message = self.added[-1]
                yield Piece("text", "\n\n")
            for call in turn.calls:
                yield from self._call(call, message)
        else:
            if described:
                yield Piece("notice", f"After {self.rounds} rounds of calls, it must now answer.")
        turn = yield from self._write(self.sampling, [])
        turn.parsed_result()

    def _offer(self, tools: Described) -> Generator[Piece, None, Turn]:
        """A turn in which the model may call. It is not shown if it could not be the answer."""
        if self.engine.knows_tools:
            free = replace(self.sampling, schema=None)
            return (yield from self._write(free, tools, shown=self.sampling.schema is None))
        words, schema = own_offer(tools)
        bound = replace(self.sampling, schema=schema, stop=(), temperature=0)
        turn = yield from self._write(bound, [], shown=False, words=words)
        # A model that was never taught to call tools asks for the same thing again and again.
        seen = [(call.name, call.arguments) for call in self.reply.tool_calls]
        for call in turn.parsed_result().data if turn.reply.finish_reason == "stop" else []:
            if (new := (call["name"], call["arguments"])) not in seen + turn.calls:
                turn.calls.append(new)
        return turn

    def _write(
        self, sampling: Sampling, tools: Described, shown: bool = True, words: str = ""
    ) -> Generator[Piece, None, Turn]:
        """One turn. While it does not fit, the longest result of a tool is cut shorter."""
        while True:
            *earlier, last = self.history + self.added
            messages = [*earlier, followed_by(last, words) if words else last]
            turn = Turn(messages, sampling, self.reply.dropped_turns, tools=tools, shown=shown)
            turn.cancelled = self.background and self.background.cancelled
            turn.reply.tool_calls = self.reply.tool_calls
            try:
                yield from self._stream(turn)
                return turn
            except ContextOverflowError:
                results = [message for message in self.added if message["role"] == "tool"]
                longest = max(results, key=lambda message: len(message["content"]), default=None)
                if not longest or len(longest["content"]) < 4 * len(CUT) or turn.reply.text:
                    raise
                yield from _cut(longest, len(longest["content"]) * 2 // 3)

    def _stream(self, turn: Turn) -> Generator[Piece, None, None]:
        answer = {"role": "assistant", "content": ""}

        def record() -> None:
            if not answer["content"]:
                self.added.append(answer)
            answer["content"] = turn.reply.text

        if turn.shown:
            self.reply = turn.reply
        try:
            with self.lock, closing(self.engine.steps(turn)) as steps:
                turn.check_cancelled()
                for _ in chain(steps, [None]):  # once more, for what the last step wrote
                    if turn.shown and turn.reply.text:
                        record()
                    yield from turn.take()
                    turn.check_cancelled()
        finally:
            turn.result()
            if turn.shown and (turn.reply.text or turn.finished and not turn.calls):
                record()
        self.reply.dropped_turns = turn.reply.dropped_turns

    def _call(self, asked: Call, message: Message) -> Generator[Piece, None, None]:
        """Run one call. It is recorded first, so that an interrupt cannot hide that it ran."""
        name, arguments = asked
        yield Piece("tool_call", written(name, arguments))
        call = ToolCall(name, arguments if isinstance(arguments, dict) else {})
        number = sum(each["role"] == "tool" for each in self.history + self.added)
        id_ = f"call{number:05}"  # Mistral's templates insist on nine letters or digits
        function = {"name": name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        if "tool_calls" not in message and not message["content"]:
            self.added.append(message)
        message.setdefault("tool_calls", []).append(
            {"id": id_, "type": "function", "function": function}
        )
        result = {"role": "tool", "tool_call_id": id_, "name": name, "content": "Interrupted."}
        self.added.append(result)
        self.reply.tool_calls.append(call)
        try:
            text = self._run(call, arguments)
        except Exception as error:
            call.result, call.error = f"Error: {type(error).__name__}: {error}", error
            text = call.result
        # Qwen2.5 closes a result with plain text, so the rule for control tokens misses it.
        text = (
            text.encode(errors="replace").decode().replace("</tool_response", r"<\/tool_response")
        )
        result["content"] = text
        yield Piece("tool_result", text[:LONGEST_RESULT])
        if len(text) > LONGEST_RESULT:
            yield from _cut(result, LONGEST_RESULT)

    def _run(self, call: ToolCall, arguments: Any) -> str:
        if call.name not in self.tools:
            raise LookupError(f"There is no such tool. There are: {', '.join(self.tools)}.")
        tool = self.tools[call.name]
        checked = tool.checked(arguments)
        self.ran.append(call)
        call.result = tool.function(**checked)
        if inspect.iscoroutine(call.result):
            from . import background

            call.result = (self.background or background).result_of(call.result)
        if isinstance(call.result, str):
            return call.result
        try:
            return json.dumps(call.result, ensure_ascii=False, default=str)
        except (TypeError, ValueError):  # such as a dict with dates for keys
            return str(call.result)


def _cut(result: Message, length: int) -> Generator[Piece, None, None]:
    if not result["content"].endswith(CUT):
        yield Piece("notice", f"The result of {result['name']} is too long, so its end was cut.")
    result["content"] = result["content"][:length] + CUT
