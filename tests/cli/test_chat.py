"""`aidemo chat`, run as a user runs it: in a real pseudo-terminal, and in a pipe."""

import io
import json
import os
import signal
import subprocess
import sys

import pytest

from aidemo.chat import connect
from aidemo.cli.chat import is_server
from aidemo.cli.terminal import Terminal, read_pipe
from tests.chat.scripted import chunk, refusal, says, scripted_server

pexpect = pytest.importorskip("pexpect")
COMMAND = [sys.executable, "-m", "aidemo", "chat"]
PROMPT = ">>> "


@pytest.fixture
def spawn():
    children = []

    def start(*arguments):
        child = pexpect.spawn(
            COMMAND[0],
            [*COMMAND[1:], *map(str, arguments)],
            env={**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8"},
            encoding="utf-8",
            timeout=180,
            # A test run that was started in the background would pass on its deafness to Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        children.append(child)
        child.expect_exact(PROMPT)
        return child

    yield start
    for child in children:
        child.close(force=True)


@pytest.fixture
def mock():
    with scripted_server() as server:
        yield server


def enter(child, keys):
    """Type a line, and return all that is shown before the next prompt."""
    child.send(keys + "\r")
    child.expect_exact("\n")
    child.expect_exact(PROMPT)
    return child.before


def leaves_cleanly(child):
    child.expect(pexpect.EOF)
    return child.wait() == 0 and "Traceback" not in child.before


def pipe(text, *arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", **options)


def contents(path):
    return [message["content"] for message in json.loads(path.read_bytes())["messages"]]


def test_ctrl_c_stops_the_reply_and_history_survives_a_kill(spawn, small_gguf, tmp_path):
    history = tmp_path / "chat.json"
    child = spawn(small_gguf, "--history", history, "--temperature", 0, "--n-ctx", 1024)
    child.send("Write a very long story about a dragon.\r")
    child.expect(r"\n[^\n]*\w+ \w+ \w+ ")
    child.sendintr()
    child.expect_exact(PROMPT)
    assert "interrupted" in enter(child, "/stats")
    child.send("Go on, at great length.\r")
    child.expect(r"\n[^\n]*\w+")
    child.kill(signal.SIGKILL)
    child.wait()
    question, partial = contents(history)[:2]
    assert question.endswith("dragon.") and len(partial.split()) >= 3

    result = pipe("Go on.\n", small_gguf, "--history", history, "--max-tokens", 4, check=True)
    assert contents(history)[:2] == [question, partial]
    assert result.stdout.strip() == contents(history)[-1].strip() != ""
    assert "cut short" in result.stderr


def test_editing_commands_and_errors(spawn, mock, tmp_path):
    history, copy = tmp_path / "chat.json", tmp_path / "a copy.json"
    child = spawn(mock.url, "--history", history, "--system", "Be kind.")
    enter(child, "好x\x7f\x01你")  # backspace, then Ctrl-A for the start of the line
    enter(child, "\x1b[A!")  # the up arrow
    assert contents(history) == ["Be kind.", "你好", "Hello", "你好!", "Hello"]
    enter(child, "/undo")
    enter(child, f"/save {copy}")
    assert contents(history) == contents(copy) == ["Be kind.", "你好", "Hello"]
    enter(child, "/reset")
    assert contents(history) == ["Be kind."]
    assert "/undo" in enter(child, "/nonsense")
    enter(child, "/etc/hosts is what?")
    enter(child, "//undo")
    assert contents(history)[1::2] == ["/etc/hosts is what?", "/undo"]

    mock.script = lambda body: [chunk(content="a\x1b"), *says("]0;title\x07\x9b2J\x1b[31mb")]
    assert "a]0;title2J[31mb" in enter(child, "Hi")
    mock.script = lambda body: refusal(500, "on fire")
    shown = enter(child, "Hi")
    assert "on fire" in shown and "Traceback" not in shown
    child.sendeof()
    assert leaves_cleanly(child)


@pytest.mark.parametrize("word", ["exit", "Quit", " bye "])
def test_leaving_words(spawn, mock, word):
    child = spawn(mock.url)
    child.sendline(word)
    assert leaves_cleanly(child) and mock.bodies == []


def test_pipe_is_one_message_and_only_the_reply_comes_out(mock):
    mock.script = lambda body: [chunk(reasoning="Hm"), *says("你好")]
    options = ["--top-k", 3, "--seed", 0, "--api-key-env", "CLASS_KEY"]
    env = {**os.environ, "CLASS_KEY": "k", "PYTHONIOENCODING": "ascii"}
    result = pipe("/reset\nexit\n", mock.url, *options, env=env)
    assert (result.returncode, result.stdout) == (0, "你好\n")
    (body,) = mock.bodies
    assert body["messages"] == [{"role": "user", "content": "/reset\nexit"}]
    assert (body["top_k"], body["seed"], mock.headers[-1]["Authorization"]) == (3, 0, "Bearer k")


def test_damaged_history_is_a_plain_error_and_is_kept(mock, tmp_path):
    history = tmp_path / "chat.json"
    history.write_text('{"messages": [')
    result = pipe("Hi", mock.url, "--history", history)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and "Traceback" not in result.stderr
    assert history.read_text() == '{"messages": ['


def test_piped_bytes(monkeypatch):
    def read(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return read_pipe()

    assert read("\ufeff你好\r\nthere\r\n".encode()) == "你好\nthere"
    bad = [(b" \n", "empty"), ("你好".encode("gbk"), "UTF-8"), (b"a" * 2**25, "MiB")]
    for data, words in [*bad, ("Hello".encode("utf-16-le"), "UTF-16")]:
        with pytest.raises(ValueError, match=words):
            read(data)


def test_server_is_told_from_a_model():
    assert is_server("http://127.0.0.1:8000") and is_server("https://example.org/class/v1/")
    assert not is_server("owner/v1")
    assert not is_server("https://example.org/owner/repo")
    assert not is_server("https://example.org/owner/repo/resolve/v1/model.gguf")
    for page in ("huggingface.co/v2ray/m", "hf.co/a/v1", "example.org/v2/m", "example.org/v2ray"):
        assert not is_server(f"https://{page}")
    for api in ("v1beta/openai", "compatible-mode/v1", "v1/chat/completions", "api/paas/v4"):
        assert is_server(f"https://example.org/{api}")


def test_history_under_a_tilde_is_resumed(mock, tmp_path):
    for text in ("One", "Two"):
        env = {**os.environ, "HOME": str(tmp_path)}
        pipe(text, mock.url, "--history=~/n.json", env=env, cwd=tmp_path, check=True)
    assert contents(tmp_path / "n.json") == ["One", "Hello", "Two", "Hello"]
    assert len(list(tmp_path.iterdir())) == 1


def test_two_terminals_share_one_history(mock, tmp_path):
    history = tmp_path / "chat.json"
    first, second = (Terminal(connect(mock.url), history) for _ in range(2))
    for terminal, line in [(first, "a"), (second, "/help"), (second, "b"), (first, "c")]:
        terminal.handle(line)
    second.handle("/undo")  # it has not shown "c" yet
    assert contents(history)[::2] == ["a", "b", "c"]
    assert list(tmp_path.iterdir()) == [history]


def test_reset_has_a_way_back_even_after_leaving(mock, tmp_path, capsys):
    history = tmp_path / "chat.json"
    terminal = Terminal(connect(mock.url), history)
    for line in ("Hi", "/reset", "/reset"):
        terminal.handle(line)
    assert "chat.1.json" in capsys.readouterr().err
    assert (contents(history), contents(tmp_path / "chat.1.json")) == ([], ["Hi", "Hello"])
    terminal.handle("/undo")
    assert contents(history) == ["Hi", "Hello"]


def test_an_export_that_is_only_looked_at_is_not_rewritten(mock, tmp_path):
    text = '{"title": "Trip", "system": "In French.", "messages": []}'
    (history := tmp_path / "export.json").write_text(text)
    terminal = Terminal(connect(mock.url), history)
    terminal.handle("/help")
    assert history.read_text() == text
    terminal.handle("Hi")
    assert mock.bodies[0]["messages"][0] == {"role": "system", "content": "In French."}
