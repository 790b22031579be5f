"""Workloads that measure a wait. Each takes a contender, a model file and a seed."""

import asyncio
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import aidemo
from aidemo.chat import Handler
from benchmarks import peers
from benchmarks.inputs import Inputs, Messages

Ask = Callable[[str, int], Iterator[str]]


@contextmanager
def engine(who: str, model: str, n_ctx: int) -> Iterator[Any]:
    if who.startswith("llama-server"):
        tuned = ["-np", "16", "-kvu"] if who.endswith("tuned") else []
        with peers.server(model, n_ctx, *tuned) as server:
            yield server
    else:
        yield peers.library(model, n_ctx) if who == "library" else aidemo.load(model, n_ctx=n_ctx)


def chat_on(who: str, llm: Any, history: Messages, inputs: Inputs, budget: int = 10**6) -> Ask:
    """A ChatSession, or for a peer the usual class that drops just enough old exchanges."""
    if who == "aidemo":
        chat = aidemo.ChatSession(llm)
        chat.messages = history
        return lambda text, tokens: chat.stream(text, max_tokens=tokens, seed=0)

    def ask(text: str, tokens: int) -> Iterator[str]:
        history.append({"role": "user", "content": text})
        while inputs.size(history) > budget:
            del history[1:3]
        options = {**peers.SAMPLING, "max_tokens": tokens, "seed": 0}
        return recorded(peers.texts(llm.create_chat_completion(history, stream=True, **options)))

    def recorded(pieces: Iterator[str]) -> Iterator[str]:
        reply = {"role": "assistant", "content": ""}
        for piece in pieces:
            reply["content"] += piece
            yield piece
        history.append(reply)

    return ask


def first_token(ask: Ask, text: str, tokens: int) -> float:
    start = perf_counter()
    pieces = ask(text, tokens)
    next(pieces, None)
    wait = perf_counter() - start
    list(pieces)
    return wait


def outgrown_chat(who: str, model: str, seed: int) -> float:
    """Mean first token in a 2,048-token context that is already full.

    A peer reads its whole window again on every turn, so two turns give its mean. aidemo
    waits long only when it cuts, so it is timed over a whole cycle from one cut to the next.
    """
    inputs = Inputs(model, seed)
    with engine(who, model, 2048) as llm:
        if who != "aidemo":
            ask = chat_on(who, llm, inputs.chat(2100), inputs, budget=2048 - 64 - 16)
            first_token(chat_on(who, llm, inputs.chat(0), inputs), "Hello", 1)
            return statistics.mean(first_token(ask, inputs.question(), 64) for _ in range(2))
        chat = aidemo.ChatSession(llm, handler=Handler(), max_tokens=64, seed=0)
        chat.ask("Hello", max_tokens=1)
        chat.messages = inputs.chat(2100)
        replies = [chat.ask(inputs.question())]
        while replies[-1].dropped_turns == replies[0].dropped_turns:
            replies.append(chat.ask(inputs.question()))
        return statistics.mean(reply.first_token_s for reply in replies[1:])


def two_chats(who: str, model: str, seed: int) -> float:
    """First token when two chats of 1,800 tokens take turns."""
    inputs = Inputs(model, seed)
    with engine(who, model, 4608) as llm:
        chats = [chat_on(who, llm, inputs.chat(1800), inputs) for _ in range(2)]
        # The library keeps nothing of the other chat, so its first round is like any other.
        rounds, warm_up = (1, 0) if who == "library" else (5, 2)
        waits = [first_token(ask, inputs.question(), 8) for ask in chats * rounds]
    return statistics.median(waits[warm_up:])


def reopening(who: str, model: str, seed: int) -> float:
    """From ChatSession.load on a freshly loaded model to the first token."""
    inputs = Inputs(model, seed)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chat.json"
        # With the default room for an answer, 3,000 tokens would be on the edge of being cut.
        chat = aidemo.ChatSession(aidemo.load(model, n_ctx=4096), max_tokens=64)
        chat.messages = inputs.chat(3000)
        chat.save(path, cache=who == "aidemo")
        chat.llm.close()
        llm = aidemo.load(model, n_ctx=4096)

        def ask(text: str, tokens: int) -> Iterator[str]:
            return aidemo.ChatSession.load(path, llm).stream(text, max_tokens=tokens)

        return first_token(ask, "Where were we?", 1)


def prefill(who: str, model: str, seed: int, tokens: int) -> float:
    """First token for a new prompt of this length."""
    inputs = Inputs(model, seed)
    with engine(who, model, 4096) as llm:
        lengths = [8, *[tokens - 30] * (3 if tokens < 1000 else 1)]
        waits = [first_token(chat_on(who, llm, [], inputs), inputs.text(n), 1) for n in lengths]
    return statistics.median(waits[1:])


def many_prompts(who: str, model: str, seed: int) -> float:
    """Tokens per second over 16 prompts with 64 new tokens each."""
    prompts, options = Inputs(model, seed).essays(), {**peers.SAMPLING, "max_tokens": 64, "seed": 0}

    def one(prompt: str) -> int:
        answer = llm.create_chat_completion([{"role": "user", "content": prompt}], **options)
        return answer["usage"]["completion_tokens"]

    with engine(who, model, 4096) as llm:
        start = perf_counter()
        if who == "aidemo":
            replies = aidemo.ask_many(llm, prompts, progress=False, **options)
            tokens = sum(reply.new_tokens for reply in replies)
        else:
            with nullcontext() if who == "library" else ThreadPoolExecutor(16) as pool:
                tokens = sum((pool.map if pool else map)(one, prompts))
        return tokens / (perf_counter() - start)


def tenth_turn(who: str, model: str, seed: int, source: str) -> float:
    """First token of the tenth turn on the transformers engine."""
    inputs, pipe = Inputs(model, seed), aidemo.load(source)
    chat = aidemo.ChatSession(pipe, handler=Handler(), max_tokens=1)
    chat.messages = inputs.chat(1200)[:19]
    if who == "aidemo":
        chat.ask("")  # leaves nine exchanges in the cache, as nine real turns would
        chat.undo()
        return chat.ask(inputs.question()).first_token_s
    pipe([{"role": "user", "content": "Hello"}], max_new_tokens=1)
    start = perf_counter()
    pipe([*chat.messages, {"role": "user", "content": inputs.question()}], max_new_tokens=1)
    return perf_counter() - start


def tool_answer(who: str, model: str, seed: int) -> float:
    """From a question to the first token of its answer, with one call between them."""

    def weather(city: str) -> str:
        """Today's weather in a city."""
        return "Heavy rain"

    cities = Inputs(model, seed).random.sample(["Oslo", "Lima", "Cairo", "Perth", "Kyoto"], 5)
    with engine(who, model, 4096) as llm:
        llm = llm if who == "aidemo" else aidemo.connect(llm.url)
        chats = [aidemo.ChatSession(llm, tools=[weather], temperature=0) for _ in cities]
        asks = [lambda text, _, chat=chat: islice(chat.stream(text), 1) for chat in chats]
        waits = [
            first_token(ask, f"Is it raining in {c}?", 1)
            for ask, c in zip(asks, cities, strict=True)
        ]
    return statistics.median(waits[1:])


def cancelling(who: str, model: str, seed: int, source: str) -> float:
    """The longest of five waits for a cancelled turn to let go, while it reads a long prompt."""
    inputs = Inputs(model, seed)
    chat = aidemo.ChatSession(
        aidemo.load(model if who == "llama.cpp" else source), handler=Handler()
    )

    async def once() -> float:
        task = asyncio.create_task(chat.aask(inputs.text(3000)))
        await asyncio.sleep(inputs.random.uniform(0.5, 1.5))
        start = perf_counter()
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        chat.reset()  # waits until the turn has really ended
        return perf_counter() - start

    return max(asyncio.run(once()) for _ in range(5))


def chat_length(who: str, model: str, seed: int) -> float:
    """Seconds for one short turn in a chat with this many turns."""
    inputs, turns = Inputs(model, seed), int(who.split()[0].replace(",", ""))
    chat = aidemo.ChatSession(aidemo.load(model, n_ctx=1024), handler=Handler(), max_tokens=8)
    system, *exchanges = inputs.chat(1200)
    chat.messages = [system, *(exchanges[:20] * (turns // 10))]
    waits = []
    for _ in range(8):
        start = perf_counter()
        chat.ask(inputs.question(), seed=0)
        waits.append(perf_counter() - start)
    return statistics.median(waits[1:])
