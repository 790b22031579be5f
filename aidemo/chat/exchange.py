"""All that follows from one question: calls of tools, their results, and the answer.

Each time that the model writes is a Turn. The chat is brought up to date before each piece, so an
interrupted exchange stays as far as it got. A failed one leaves no trace.
"""

import inspect
import json
from collections.abc import Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from .content.calls import Described, call_entry, own_offer, own_schema, written
from .content.messages import Message, plain_messages
from .content.tools import Tool, as_result
from .engines import Engine
from .errors import ContextOverflowError
from .reply import Piece, Reply, ToolCall
from .sampling import Sampling
from .turn import Turn

LONGEST_RESULT = 2**20  # characters
CUT = "\n[The rest was cut: it is too long for the context.]"
Pieces = Generator[Piece, None, Any]


@dataclass
class Exchange:
    engine: Engine
    messages: list[Message]  # the chat's own list
    waiting: list[Message]  # the question, which joins it with the first part of the answer
    sampling: Sampling
    tools: dict[str, Tool]
    reply: Reply
    background: Any = None  # under asyncio
    lock: Any = nullcontext()  # held while the model writes
    added: list[Message] = field(default_factory=list)
    ran: list[ToolCall] = field(default_factory=list)

    def pieces(self, rounds: int) -> Pieces:
        """Let the model call tools for so many rounds, and then have it answer."""
        described = [tool.described for tool in self.tools.values()]
        for number in range(1, rounds + 1) if described else ():
            turn = yield from self._offer(described)
            if turn.shown and not turn.calls:
                return
            if not turn.calls:
                break
            asking = {"role": "assistant", "content": ""}
            if turn.shown and self.reply.text:
                asking = self.added[-1]
                yield Piece("text", "\n\n")
            for name, arguments in turn.calls:
                yield from self._call(name, arguments, asking)
            if number == rounds:
                yield Piece("notice", f"After {rounds} rounds of calls, the model must answer.")
        turn = yield from self._write(self.sampling, [])
        turn.parsed_result()

    def take_back(self, error: Any) -> None:
        """The messages can be removed. What the tools did cannot, so the error tells of it."""
        self.messages[:] = [m for m in self.messages if not any(m is own for own in self.added)]
        error.tool_calls = self.ran
        calls = ", ".join(written(call.name, call.arguments)[:200] for call in self.ran)
        note = f"These calls had already run: {calls}"
        if calls and error.args == (str(error),):
            error.args = (f"{error}\n{note}",)
        elif calls:
            error.__notes__ = [*getattr(error, "__notes__", []), note]

    def _add(self, message: Message) -> None:
        if not any(message is own for own in self.added):
            self.messages += [*self.waiting, message]
            self.added += [*self.waiting, message]
            self.waiting = []

    def _offer(self, tools: Described) -> Pieces:
        """A turn in which the model may call. It is not shown if it could not be the answer."""
        if self.engine.knows_tools:
            free = replace(self.sampling, schema=None)
            return (yield from self._write(free, tools, shown=self.sampling.schema is None))
        bound = replace(self.sampling, schema=own_schema(tools), stop=(), temperature=0)
        turn = yield from self._write(bound, tools, shown=False)
        choice = turn.parsed_result().data if turn.reply.finish_reason == "stop" else {}
        call = choice.get("name"), choice.get("arguments")
        # A model that was never taught to call tools asks for the same thing again and again.
        if "arguments" in choice and call not in [
            (c.name, c.arguments) for c in self.reply.tool_calls
        ]:
            turn.calls.append(call)
        return turn

    def _write(self, sampling: Sampling, tools: Described, shown: bool = True) -> Pieces:
        """One turn. While it does not fit, the longest result of a tool is cut shorter."""
        while True:
            messages, native = self.messages + self.waiting, not tools or self.engine.knows_tools
            messages = messages if native else own_offer(plain_messages(messages), tools)
            turn = Turn(messages, sampling, self.reply.dropped_turns)
            turn.tools = tools if native else []
            turn.shown, turn.cancelled = shown, self.background and self.background.cancelled
            if shown:  # the caller holds one Reply from start to end
                vars(self.reply).update(vars(turn.reply), tool_calls=self.reply.tool_calls)
                turn.reply = self.reply
            try:
                yield from self._stream(turn)
                self.reply.dropped_turns = turn.reply.dropped_turns
                return turn
            except ContextOverflowError:
                results = [message for message in self.added if message["role"] == "tool"]
                longest = max(results, key=lambda message: len(message["content"]), default=None)
                if not longest or len(longest["content"]) < 4 * len(CUT) or turn.reply.text:
                    raise
                yield from _cut(longest, len(longest["content"]) * 2 // 3)

    def _stream(self, turn: Turn) -> Pieces:
        answer = {"role": "assistant", "content": ""}

        def record() -> None:
            answer["content"] = turn.reply.text
            if turn.shown and (turn.reply.text or (turn.finished and not turn.calls)):
                self._add(answer)

        with self.lock, closing(self.engine.steps(turn)) as steps:
            try:
                for _ in chain([None], steps, [None]):  # and once more, for the last step's text
                    record()
                    yield from turn.take()
                    turn.check_cancelled()
            finally:
                turn.result()
                record()

    def _call(self, name: str, arguments: Any, asking: Message) -> Pieces:
        """Run one call. It is recorded first, so that an interrupt cannot hide that it ran."""
        yield Piece("tool_call", written(name, arguments))
        call = ToolCall(name, arguments if isinstance(arguments, dict) else {})
        number = sum(message["role"] == "tool" for message in self.messages)
        entry = call_entry(number, name, json.dumps(call.arguments, ensure_ascii=False))
        result = {"role": "tool", "tool_call_id": entry["id"], "content": "Interrupted."}
        asking.setdefault("tool_calls", []).append(entry)
        self._add(asking)
        self._add(result)
        self.reply.tool_calls.append(call)
        try:
            if name not in self.tools:
                raise LookupError(f"There is no such tool. There are: {', '.join(self.tools)}.")
            checked = self.tools[name].checked(arguments)
            self.ran.append(call)
            call.result = self.tools[name].function(**checked)
            if inspect.iscoroutine(call.result):
                from .background import result_of

                call.result = result_of(call.result, self.background)
        except Exception as error:
            call.result, call.error = f"Error: {type(error).__name__}: {error}", error
        result["content"] = as_result(call.result)
        if len(result["content"]) > LONGEST_RESULT:
            yield from _cut(result, LONGEST_RESULT)
        yield Piece("tool_result", result["content"])


def _cut(result: Message, length: int) -> Pieces:
    told, result["content"] = result["content"].endswith(CUT), result["content"][:length] + CUT
    if not told:
        yield Piece("notice", "A tool's result is too long for the context, so its end was cut.")
