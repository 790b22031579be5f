"""A chat among threads, forked workers and a web server's requests."""

import gc
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from aidemo.chat import ChatSession, Handler, stream
from tests.chat.tiny import load_tiny, write_tiny

PRELUDE = """
import multiprocessing, sys, threading
from aidemo.chat import ChatSession, Handler, ask_many
from aidemo.chat.engines.llama.loop import Loop
from tests.chat.tiny import load_tiny
"""
CLOSING = """
decode, reached = Loop._decode, threading.Event()
Loop._decode = lambda *a: (reached.set(), closer.join(0.1), decode(*a))
for use in (
    lambda: ChatSession(llm, handler=Handler()).ask("Hi"),
    lambda: list(ChatSession(llm).stream("Hi")),
    lambda: ask_many(llm, ["a", "b", "c"]),
):
    llm = load_tiny(sys.argv[1])
    reached.clear()
    closer = threading.Thread(target=lambda: (reached.wait(), llm.close()))
    closer.start()
    try:
        use()
    except ValueError as error:
        print(error)
    closer.join()
    assert llm.ctx is None
"""
FORKING = """
llm = load_tiny(sys.argv[1], n_threads=2, n_threads_batch=2)
def answer(text):
    return ChatSession(llm, handler=Handler(), temperature=0, max_tokens=2).ask(text).text
expected, inside, leave = answer("Hi"), threading.Event(), threading.Event()
busy = ChatSession(llm, handler=lambda piece: (inside.set(), leave.wait()), max_tokens=2, seed=0)
threading.Thread(target=busy.ask, args=["Wait"], daemon=True).start()
inside.wait()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(answer, ["Hi"]).get(30) == expected)
leave.set()
print(answer("Hi") == expected)
"""


@pytest.fixture
def path(tmp_path):
    return write_tiny(tmp_path / "tiny.gguf")


@pytest.fixture
def chat(path):
    return ChatSession(load_tiny(path), handler=Handler(), temperature=0, max_tokens=30)


def run(script, path):
    """In a process of its own, because a failure is a crash."""
    command = [sys.executable, "-c", PRELUDE + script, path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_closing_the_model_in_mid_turn_is_an_error_and_not_a_crash(path):
    assert run(CLOSING, path).count("has been closed") == 3


def test_a_forked_worker_answers_even_if_a_thread_was_in_mid_turn(path):
    assert run(FORKING, path).split() == ["True", "True"]


def test_threads_on_one_chat_take_whole_turns(chat):
    def converse(number):
        if number % 3 == 0:
            return chat.ask(str(number)).text
        return "".join(time.sleep(0.001) or piece for piece in chat.stream(str(number)))

    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(converse, range(6)))
    contents = [message["content"] for message in chat.messages]
    recorded = dict(zip(contents[::2], contents[1::2], strict=True))
    assert recorded == {str(number): answer for number, answer in enumerate(answers)}
    assert all(len(answer) > 25 for answer in answers)


def test_a_reader_that_was_given_up_on_is_told(chat, monkeypatch):
    monkeypatch.setattr(stream, "PATIENCE_S", 0)
    pieces = chat.stream("One")
    first = next(pieces)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(chat.ask, "Two").result()
    assert [message["content"] for message in chat.messages[:3]] == ["One", first, "Two"]
    with pytest.raises(RuntimeError, match="another thread"):
        next(pieces)


def test_a_client_that_hangs_up_leaves_its_partial_reply(chat, monkeypatch):
    import uvicorn
    from starlette.responses import StreamingResponse

    def slowly(pieces):
        for piece in pieces:
            yield piece
            time.sleep(0.02)

    async def app(scope, receive, send):
        await StreamingResponse(slowly(chat.stream("Hi", max_tokens=400)))(scope, receive, send)
        ended.set()

    ended, unraisable = threading.Event(), []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        client = HTTPConnection(*listener.getsockname(), timeout=60)
        client.request("GET", "/")
        with client.getresponse() as response:
            seen = response.read(3).decode()
        client.close()
        assert ended.wait(60)
        server.should_exit = True
        thread.join()
    assert chat.messages[-1]["content"].startswith(seen)
    gc.collect()
    assert (len(chat.messages), chat.last_reply.finish_reason, unraisable) == (2, "interrupted", [])
    assert chat.ask("Again").finish_reason == "length"
