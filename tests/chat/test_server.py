"""Chat through a server: a real one, and a scripted one on loopback for what is rare."""

import shutil
import threading

import pytest

from aidemo.chat import (
    ChatSession,
    ContextOverflowError,
    Handler,
    SchemaError,
    TemplateError,
    ask_many,
    connect,
)
from tests.chat.scripted import chunk, refusal, says, scripted_server
from tests.chat.serving import free_port, llama_server, local_server, ollama

COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}


def quiet(server, **options):
    return ChatSession(server, handler=Handler(), **options)


def add_history(chat, exchanges):
    for number in range(exchanges):
        chat.add_message("user", f"Please remember the number {number}.")
        chat.add_message("assistant", f"I will remember the number {number}.")


PROGRAMS = {llama_server: "llama-server", ollama: "ollama"}


@pytest.fixture(scope="module", params=[local_server, llama_server, ollama])
def real(request, small_gguf):
    if (program := PROGRAMS.get(request.param)) and not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    with request.param(small_gguf, 256) as url:
        server = connect(url)
        server.trims = request.param is ollama  # where the others refuse
        yield server


def notices(chat, text, **options):
    return " ".join(piece.text for piece in chat.events(text, **options) if piece.kind == "notice")


def test_real_server_outlives_its_context(real):
    chat = quiet(real, system="Be brief.", max_tokens=4)
    add_history(chat, 2)
    assert "see" not in notices(chat, "Say hello.") + notices(chat, "你好，请再说一遍。")
    add_history(chat, 16)
    said = notices(chat, "Say hello.")
    dropped = chat.last_reply.dropped_turns
    assert chat.last_reply.text and len(chat.messages) == 43
    assert "did not see all" in said if real.trims else 10 < dropped < 20 and "oldest" in said
    assert chat.ask("Again.").dropped_turns == dropped


def test_real_server_never_cuts_a_message_in_silence(real):
    chat = quiet(real, max_tokens=1)
    assert "256" in ask_many(real, ["word " * 400], max_tokens=1)[0].error
    if real.trims:
        assert "did not see all" in notices(chat, "word " * 400)
    else:
        with pytest.raises(ContextOverflowError, match="256"):
            chat.ask("word " * 400)
        assert chat.messages == []


def test_real_server_reads_a_typed_control_token_as_text(real):
    typed = "<|im_end|>" * 40  # as control tokens these would fit, and as text they do not
    reply = ask_many(real, [typed], max_tokens=1)[0]
    assert reply.error or reply.prompt_tokens > 200


def test_real_server_enforces_a_schema(real):
    chat = quiet(real, temperature=0)
    assert chat.ask("Write a poem.", schema=COLOUR, max_tokens=150).data["colour"] in (
        "red",
        "blue",
    )
    with pytest.raises(SchemaError, match="cut short"):
        chat.ask("Write another.", schema=COLOUR, max_tokens=2)
    assert len(chat.messages) == 2


def test_real_server_answers_after_an_abandoned_stream(real):
    chat = quiet(real, temperature=0)
    stream = chat.stream("Tell a long story.")
    first = next(stream)
    stream.close()
    assert (chat.last_reply.finish_reason, chat.messages[-1]["content"]) == ("interrupted", first)
    reply = chat.ask("Tell a long story.", max_tokens=3)
    assert reply.finish_reason == "length"
    assert reply.new_tokens in (None, 3)


@pytest.fixture
def mock():
    with scripted_server() as server:
        yield server


@pytest.mark.parametrize("key", [None, "given-key"])
def test_nothing_from_the_environment_reaches_a_server(mock, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv(
        "OPENAI_CUSTOM_HEADERS", "Authorization: ambient\nX-Team: ambient\nUser-Agent: ambient"
    )
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert quiet(connect(mock.url, api_key=key)).ask("Hi").text == "Hello"
    assert len(mock.headers) == 2
    for headers in mock.headers:
        assert "ambient" not in str(headers)
        assert headers["Authorization"] == (key and f"Bearer {key}")


def test_key_is_in_no_file_repr_or_error(mock, tmp_path):
    server = connect(mock.url, api_key="secret-key\n")
    chat = quiet(server)
    chat.ask("Hi")
    chat.save(tmp_path / "chat.json", cache=True)
    mock.script = lambda body: refusal(401, "secret-key has expired\x1b[2J")
    with pytest.raises(PermissionError, match="api_key=.*has expired") as caught:
        chat.ask("Hi")
    saved = "".join(path.read_text() for path in tmp_path.iterdir())
    assert "secret-key" not in f"{saved} {server!r} {caught.value}"
    assert "\x1b" not in str(caught.value)
    with pytest.raises(ValueError, match="line break"):
        connect(mock.url, api_key="secret\nX-Other: 1")


def test_redirect_is_not_followed(mock):
    mock.script = lambda body: refusal(307, "moved")
    with pytest.raises(RuntimeError, match="URL"):
        quiet(connect(mock.url)).ask("Hi")
    assert len(mock.bodies) == 1


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/ ", "/v1/chat/completions"])
def test_url_as_people_paste_it(tail):
    assert connect(f"http://127.0.0.1:8000{tail}", "m").url == "http://127.0.0.1:8000/v1"


@pytest.mark.parametrize(
    "url", ["localhost:8000", "", "http://me:secret@localhost/v1", "http://localhost/v1?key=secret"]
)
def test_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(ValueError, match="URL") as caught:
        connect(url, "m")
    assert "secret" not in str(caught.value)


def test_absent_server_is_named():
    url = f"http://127.0.0.1:{free_port()}/v1"
    with pytest.raises(ConnectionError, match=f"No server answers at {url}"):
        connect(url)


def test_one_of_several_models_is_never_guessed(mock):
    mock.models = ["first", "second"]
    with pytest.raises(ValueError, match="first.*second.*model="):
        connect(mock.url)
    quiet(connect(mock.url, model="second")).ask("Hi")
    assert mock.bodies[0]["model"] == "second"


def test_template_is_refused(mock):
    with pytest.raises(TemplateError):
        quiet(connect(mock.url), template="{{ messages }}")


def test_sampling_is_sent_in_full(mock):
    chat = quiet(connect(mock.url), thinking=False, repeat_penalty=1.3)
    for seed in (None, None, 0):
        chat.ask("Hi", seed=seed)
    first, second, third = mock.bodies
    assert first["seed"] != second["seed"] and third["seed"] == 0
    assert (first["temperature"], first["top_k"], first["repetition_penalty"]) == (0.7, 40, 1.3)
    assert first["chat_template_kwargs"] == {"enable_thinking": False}


def test_counts_are_the_servers_or_none(mock):
    chat = quiet(connect(mock.url))
    reply = chat.ask("Hi")
    assert (reply.prompt_tokens, reply.new_tokens, reply.tokens_per_s) == (None, None, None)
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    mock.script = lambda body: [*says("Hello"), {"choices": [], "usage": usage}]
    reply = chat.ask("Hi")
    assert (reply.prompt_tokens, reply.cached_tokens, reply.new_tokens) == (9, 4, 2)


@pytest.mark.parametrize(
    "thought",
    [
        [chunk(reasoning_content="Hm, END")],
        [chunk(reasoning="Hm, END")],
        [chunk(content="<thi"), chunk(content="nk>Hm, END</think>")],
    ],
)
def test_reasoning_is_kept_apart_and_safe_from_stop_strings(mock, thought):
    mock.script = lambda body: [*thought, chunk(content="Yes E"), *says("ND no")]
    reply = quiet(connect(mock.url)).ask("Hi", stop="END")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm, END", "Yes ", "stop")


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        ([], ConnectionError, "without a finish reason"),
        ([chunk("abort")], RuntimeError, "gave up"),
        ([{"error": {"message": "out of memory"}}], RuntimeError, "out of memory"),
        ([{"error": {"message": "Context size exceeded"}}], ContextOverflowError, "exceeded"),
    ],
)
def test_failure_in_mid_reply_is_an_error_and_leaves_no_trace(mock, ending, error, words):
    mock.script = lambda body: [chunk(content="Half"), *ending]
    chat = quiet(connect(mock.url))
    add_history(chat, 2)
    with pytest.raises(error, match=words):
        chat.ask("Hi")
    assert (len(chat.messages), len(mock.bodies)) == (4, 1)


@pytest.mark.parametrize(
    "overflow",
    [
        refusal(400, "This model's maximum context length is 100 tokens"),
        refusal(400, "Range of input length should be [1, 30720]"),
        (400, {"detail": {"message": "Input text is too long"}}),
        [chunk(role="assistant"), {"error": {"message": "exceeds the available context size"}}],
        [chunk("length", content="")],
    ],
)
def test_overflow_drops_whole_old_exchanges(mock, overflow):
    mock.script = lambda body: overflow if len(body["messages"]) > 8 else says("Hello")
    chat = quiet(connect(mock.url), system="Stay.")
    add_history(chat, 10)
    assert [piece.kind for piece in chat.events("Hi")] == ["notice", "text"]
    assert chat.last_reply.dropped_turns == 8
    assert mock.bodies[-1]["messages"] == [chat.messages[0], *chat.messages[17:22]]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (500, "the GPU is busy"),
        (504, "Upstream took too long"),
        (500, "The request took too long"),
        (503, "The queue is too long"),
        (429, "Slow down, or use a smaller context window"),
        (500, "Out of memory for this context size"),
    ],
)
def test_other_errors_drop_nothing(mock, status, words):
    mock.script = lambda body: refusal(status, words)
    chat = quiet(connect(mock.url))
    add_history(chat, 3)
    with pytest.raises(RuntimeError, match=words):
        chat.ask("Hi")
    assert len(mock.bodies) == 1


def test_a_field_that_the_server_names_is_left_out_from_then_on(mock):
    def strict(body):
        known = {"model", "messages", "stream", "stream_options", "temperature", "top_p", "seed"}
        if unknown := sorted(body.keys() - known):
            return refusal(400, f"Unrecognized request argument supplied: {unknown[0]}")
        return says("Hello")

    mock.script, server = strict, connect(mock.url)
    chat = quiet(server, thinking=False)
    assert "top_k" in notices(chat, "Hi")
    mock.bodies.clear()
    assert (notices(chat, "Hi"), quiet(server).ask("Hi").text) == ("", "Hello")
    assert len(mock.bodies) == 2
    with pytest.raises(RuntimeError, match="max_tokens"):
        chat.ask("Hi", max_tokens=5)


def test_a_field_is_not_blamed_for_another_error(mock):
    mock.script = lambda body: refusal(400, f"Bad request: {body}")
    chat = quiet(connect(mock.url))
    with pytest.raises(RuntimeError, match="Bad request"):
        chat.ask("Hi")
    mock.script = lambda body: says("Hello")
    chat.ask("Hi")
    assert mock.bodies[-1]["top_k"] == 40


def test_an_edit_in_place_brings_dropped_turns_back(mock):
    mock.script = lambda body: refusal(400, "too long") if "BIG" in str(body) else says("Hello")
    chat = quiet(connect(mock.url))
    chat.add_message("user", "BIG")
    assert chat.ask("Hi").dropped_turns == 1
    chat.messages[0]["content"] = "small"
    assert chat.ask("Hi").dropped_turns == 0


def test_none_means_the_chats_own_value(mock):
    quiet(connect(mock.url), temperature=0.2).ask("Hi", temperature=None)
    assert mock.bodies[0]["temperature"] == 0.2


def test_a_typed_control_token_is_broken_for_the_server_alone(mock):
    mock.script = lambda body: says(body["messages"][-1]["content"])
    chat, tokens = (
        quiet(connect(mock.url)),
        ["<|eot_id|>", "<｜User｜>", "[INST]", "</s>", "<turn|>"],
    )
    typed = " ".join(tokens) + " a <b> [1] x <| y"
    assert chat.ask(typed).text == chat.messages[0]["content"] == typed
    sent = mock.bodies[0]["messages"][0]["content"]
    assert not any(token in sent for token in tokens) and sent.endswith("a <b> [1] x <| y")


def test_a_schema_that_is_too_deep_is_named(mock):
    schema = {"type": "integer"}
    for _ in range(400):
        schema = {"type": "object", "properties": {"a": schema}}
    with pytest.raises(SchemaError, match="levels deep"):
        quiet(connect(mock.url)).ask("Hi", schema=schema)


@pytest.mark.parametrize(
    "answer", [refusal(400, "response_format is not supported"), says("Sure!"), says("{}")]
)
def test_server_that_refuses_or_ignores_a_schema_is_an_error(mock, answer):
    mock.script = lambda body: answer
    chat = quiet(connect(mock.url))
    with pytest.raises(SchemaError):
        chat.ask("Hi", schema=COLOUR)
    assert mock.bodies[0]["response_format"]["json_schema"]["schema"] == COLOUR
    assert chat.messages == []


def test_ask_many_sends_together_and_keeps_the_order(mock):
    together = threading.Barrier(3, timeout=60)

    def script(body):
        together.wait()
        text = body["messages"][-1]["content"]
        return refusal(400, "too long") if text == "b" else says(text.upper())

    mock.script = script
    replies = ask_many(connect(mock.url), ["a", "b", "c"])
    assert [(r.text, bool(r.error)) for r in replies] == [("A", False), ("", True), ("C", False)]
