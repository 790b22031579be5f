"""aask and astream. Each wait is for an event, so that a slow machine changes nothing."""

import asyncio
import threading

import llama_cpp
import pytest

import aidemo
from aidemo.chat import ChatSession, ContextOverflowError, Handler, background, connect
from tests.chat.scripted import says, scripted_server
from tests.chat.test_tools import call
from tests.chat.tiny import load_tiny, write_tiny


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(background, "PATIENCE_S", 60)


@pytest.fixture
def chat(tmp_path):
    return session(load_tiny(write_tiny(tmp_path / "tiny.gguf")))


def session(llm, **options):
    return ChatSession(llm, **{"handler": Handler(), "temperature": 0, "max_tokens": 30, **options})


async def cancel_after(work, began):
    task = asyncio.ensure_future(work)
    assert await asyncio.to_thread(began.wait, 60)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def text_of(stream):
    return "".join([piece async for piece in stream])


def test_tasks_get_the_answers_that_ask_gives(chat):
    async def main():
        one = session(chat.llm)
        replies = await asyncio.gather(
            *(chat.aask(text) for text in "abc"), text_of(one.astream("a"))
        )
        return replies, one

    (*replies, streamed), one = asyncio.run(main())
    assert streamed == session(chat.llm).ask("a").text == one.messages[-1]["content"]
    contents = [message["content"] for message in chat.messages]
    recorded = dict(zip(contents[::2], contents[1::2], strict=True))
    assert recorded == {text: reply.text for text, reply in zip("abc", replies, strict=True)}


def test_the_loop_is_free_and_cancelling_keeps_the_partial_answer(chat):
    began, seen = threading.Event(), []

    def handler(piece):
        seen.append(piece)
        began.set()
        assert made[0].cancelled.wait(60)  # only a free loop can set it

    made, init = [], background.Background.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background.Background, "__init__", lambda s: (init(s), made.append(s))[0])
        chat.handler = handler
        asyncio.run(cancel_after(chat.aask("Hi"), began))
    assert (chat.last_reply.finish_reason, chat.messages[-1]["content"]) == ("interrupted", seen[0])


def test_cancelling_stops_llama_cpp_inside_a_batch(llm, monkeypatch):
    decode, began, codes = llama_cpp.llama_decode, threading.Event(), []
    chat = session(llm, max_tokens=4)
    with monkeypatch.context() as patch:
        patch.setattr(
            llama_cpp,
            "llama_decode",
            lambda *a: (began.set(), codes.append(decode(*a)), codes[-1])[2],
        )
        asyncio.run(cancel_after(chat.aask("word " * 900), began))
    assert (codes, chat.messages) == ([2], [])  # 2 is "aborted"
    assert "Paris" in chat.ask("What is the capital of France?", max_tokens=12).text


def test_cancelling_stops_transformers_inside_a_forward_pass(small_folder):
    pipe, began, ended = aidemo.load(small_folder), threading.Event(), []
    pipe.model.register_forward_pre_hook(lambda *_: began.set())
    pipe.model.register_forward_hook(lambda *_: ended.append(1))
    chat = session(pipe)
    asyncio.run(cancel_after(text_of(chat.astream("word " * 900)), began))
    assert (ended, chat.messages) == ([], [])
    assert "Paris" in asyncio.run(chat.aask("What is the capital of France?", max_tokens=12)).text


def test_cancelling_does_not_wait_for_a_silent_server():
    began, speak = threading.Event(), threading.Event()
    with scripted_server() as mock:
        mock.script = lambda body: (began.set(), speak.wait(120), says("Late"))[2]
        chat = session(connect(mock.url))
        asyncio.run(cancel_after(chat.aask("Hi"), began))
        mock.script = lambda body: says("Hello")
        assert (chat.ask("Again").text, len(chat.messages)) == ("Hello", 2)
        speak.set()


def test_a_prompt_that_cannot_fit_raises_before_any_text(chat):
    with pytest.raises(ContextOverflowError):
        asyncio.run(anext_of(chat.astream("x" * 600)))


async def anext_of(stream):
    return await anext(stream)


def test_leaving_a_stream_keeps_what_was_read(chat):
    async def main():
        stream = chat.astream("Hi")
        first = await anext(stream)
        assert chat.messages[-1]["content"] == first
        assert chat.undo() == "Hi"  # on the loop's own thread, which must not wait for itself
        assert await text_of(stream) == ""

    asyncio.run(main())


def test_an_async_tool_runs_on_the_callers_loop_and_may_use_the_model(granite, dictate):
    loops = []

    async def think() -> str:
        loops.append(asyncio.get_running_loop())
        return (await session(granite).aask("Inner")).text

    async def main():
        return asyncio.get_running_loop(), await chat.aask("Hi")

    chat = session(granite, tools=[think])
    dictate(chat, [call("think"), "Deep.", "Done."] * 2)
    loop, reply = asyncio.run(main())
    assert (loops, reply.tool_calls[0].result) == ([loop], "Deep.")
    assert chat.ask("Again").tool_calls[0].result == "Deep."


def test_cancelling_cancels_an_async_tool(granite, dictate):
    began = threading.Event()

    async def sleep():
        began.set()
        await asyncio.sleep(600)

    chat = session(granite, tools=[sleep])
    dictate(chat, call("sleep"))
    asyncio.run(cancel_after(chat.aask("Hi"), began))
    assert (chat.last_reply.finish_reason, chat.messages[-1]["role"]) == ("interrupted", "tool")


def test_the_loop_never_waits_for_a_turn_that_waits_for_the_loop(granite, dictate, monkeypatch):
    async def forget():
        chat.reset()

    monkeypatch.setattr("aidemo.chat.session.PATIENCE_S", 0.01)
    chat = session(granite, tools=[forget])
    dictate(chat, [call("forget"), "No."])
    assert "turn is under way" in asyncio.run(chat.aask("Hi")).tool_calls[0].result
