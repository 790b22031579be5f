"""The model writing once. An engine writes raw text in; clean pieces come out."""

from collections import deque
from collections.abc import Iterator, Sequence
from threading import Event
from time import perf_counter

from .content import schema
from .content.calls import Call, Described, read_calls
from .content.messages import Message, plain_messages, text_of
from .filters import LoopDetector, ReasoningSplitter, Until
from .reply import FinishReason, Piece, PieceKind, Reply
from .sampling import Sampling
from .window import Window

ENDING_NOTICES = {
    "length": "The reply was cut short: it reached max_tokens or the end of the context.",
    "loop": "The reply was stopped because it kept repeating itself. Try a higher repeat_penalty.",
}


class Turn:
    def __init__(
        self, messages: list[Message], sampling: Sampling, dropped: int = 0, streamed: bool = True
    ) -> None:
        self._started = perf_counter()
        self.window = Window(plain_messages(messages))
        self.sampling, self.streamed = sampling, streamed
        self.schema = None if sampling.schema is None else schema.json_schema(sampling.schema)
        self.reply = Reply(dropped_turns=min(dropped, self.window.droppable))
        self.calls: list[Call] = []
        self.tools: Described = []
        self.shown = True  # False for a turn that only chooses calls
        self.finished = self.schema_enforced = False
        self.cancelled: Event | None = None  # set from another thread, under asyncio
        self._pieces: deque[Piece] = deque(maxlen=None if streamed else 0)
        self._splitter = ReasoningSplitter()
        self._stop, self._call = Until(sampling.stop), Until([])
        given = [text_of(m) for m in self.window.messages if m["role"] != "assistant"]
        questions = [text_of(m) for m in self.window.messages if m["role"] == "user"]
        self.loop = LoopDetector("".join(questions[-1:]), "\n".join(given))
        self._last_token = 0.0

    def check_cancelled(self) -> None:
        if self.cancelled and self.cancelled.is_set():
            raise KeyboardInterrupt

    def drop(self, dropped: int) -> None:
        """Record how many old exchanges are left out, and tell the user when that grows."""
        if dropped > self.reply.dropped_turns:
            oldest = "turn" if dropped == 1 else f"{dropped} turns"
            self.notice(f"The context is full, so the model no longer sees the oldest {oldest}.")
        self.reply.dropped_turns = dropped

    def notice(self, message: str) -> None:
        self._pieces.append(Piece("notice", message))

    def begin(self, tag: str = "", template: str = "", openings: Sequence[str] = ()) -> None:
        """The prompt ended with this opening tag, so the reply will not repeat it.

        From any of the `openings` on, the reply is held back, to be read as calls of tools.
        """
        self._call = Until(openings if self.tools else [])
        self._splitter = ReasoningSplitter(template)
        self._splitter.feed(tag)

    def write(self, text: str, reasoning: str = "") -> None:
        """Take the text of one token or chunk. A server may give reasoning separately."""
        self._last_token = perf_counter() - self._started
        if self.reply.first_token_s is None:
            self.reply.first_token_s = self._last_token
        thought, answer = self._splitter.feed(text)
        self._emit("reasoning", reasoning + thought)
        answer = self._before_calls(answer)
        if not (self._stop.held or self.reply.text):
            answer = answer.lstrip()  # such as the blank line after reasoning
        self._emit("text", self._stop.feed(answer))
        if self._stop.rest is not None:
            self._end("stop")
        elif self.loop.feed(reasoning + text):
            self.finish("loop")

    def finish(self, reason: FinishReason) -> None:
        """End the reply, letting out any text that the filters were still holding."""
        if not self.finished:
            thought, answer = self._splitter.flush()
            self._emit("reasoning", thought)
            answer = self._before_calls(answer) + self._call.held
            if self._call.rest is not None:
                held = self._call.found + self._call.rest
                calls = list(read_calls(held, self.tools))
                answer += "" if calls else held
                self.calls += calls if reason == "stop" else []  # half a call must not run
            self._emit("text", self._stop.feed(answer) + self._stop.held)
            self._end(reason)

    def fail(self, error: Exception) -> None:
        """End a turn of ask_many that cannot be answered, without stopping the others."""
        self.finished, self.reply.finish_reason, self.reply.error = True, "length", str(error)

    def take(self) -> Iterator[Piece]:
        """The pieces that have not been shown yet."""
        while self._pieces:
            yield self._pieces.popleft()

    def result(self) -> Reply:
        """The reply so far. Until the turn is finished it counts as interrupted."""
        reply = self.reply
        reply.reasoning = reply.reasoning.rstrip()
        decoding_s = self._last_token - (reply.first_token_s or 0)
        if reply.new_tokens and decoding_s > 0:
            reply.tokens_per_s = (reply.new_tokens - 1) / decoding_s
        return reply

    def parsed_result(self) -> Reply:
        reply = self.result()
        if self.schema is not None:
            reply.data = schema.parse(reply, self.sampling.schema, self.schema_enforced)
        return reply

    def _before_calls(self, text: str) -> str:
        if self._call.rest is None:
            return self._call.feed(text)
        self._call.rest += text
        return ""

    def _end(self, reason: FinishReason) -> None:
        self.finished, self.reply.finish_reason = True, reason
        self.result()
        if reason in ENDING_NOTICES:
            self.notice(ENDING_NOTICES[reason])
        elif self.reply.reasoning and not (self.reply.text or self.calls):
            self.notice("The model stopped after its reasoning, with no answer. Ask again.")

    def _emit(self, kind: PieceKind, text: str) -> None:
        written = getattr(self.reply, kind)
        text = text if written else text.lstrip()
        setattr(self.reply, kind, written + text)
        if text and self.shown:
            self._pieces.append(Piece(kind, text))
