"""The chat panel with no browser: a real model, a real event loop, and clicks made from Python."""

import asyncio
import gc
import json
import weakref

import pytest
from PIL import Image

from aidemo.chat import ChatSession, connect
from aidemo.chat.content.messages import images_of
from aidemo.course import widget
from aidemo.course.widget import ChatPanel
from tests.chat.scripted import chunk, refusal, says, scripted_server


@pytest.fixture
def mock():
    with scripted_server() as server:
        yield server


@pytest.fixture
def panel(mock, tmp_path):
    return ChatPanel(ChatSession(connect(mock.url)), folder=tmp_path)


@pytest.fixture
def one_piece_a_step(monkeypatch):
    monkeypatch.setattr(widget, "STEP_S", 0)


def type_and_send(panel, text):
    panel.box.value = text
    click(panel, "Send")


def click(panel, name):
    panel.buttons[name].click()
    panel.wait()


def page(panel):
    return "".join(view.value for view in panel.log.children)


def contents(panel):
    return [message["content"] for message in panel.chat.messages]


def test_stop_is_heard_in_mid_reply(llm, one_piece_a_step):
    async def session():
        panel = ChatPanel(ChatSession(llm, temperature=0))
        panel.send("Write a very long story about a dragon.")
        assert panel.buttons["Send"].disabled and not panel.buttons["Stop"].disabled
        blank = page(panel)
        while page(panel) == blank:
            await asyncio.sleep(0)
        panel.buttons["Stop"].click()
        while panel.buttons["Send"].disabled:
            await asyncio.sleep(0)
        return panel

    panel = asyncio.run(session())
    reply = panel.chat.last_reply
    assert reply.finish_reason == "interrupted" and contents(panel)[1] == reply.text != ""
    assert "Stopped" in page(panel)
    assert f"{reply.prompt_tokens + reply.new_tokens} of 1,024 tokens" in panel.meter.value


@pytest.mark.parametrize("text_arrives", ["before Enter", "after Enter"])
def test_enter_sends_whenever_the_text_arrives(mock, text_arrives):
    async def session():
        panel = ChatPanel(ChatSession(connect(mock.url)))
        if text_arrives == "before Enter":
            panel.box.value = "Hi"
            await asyncio.sleep(0)
            assert page(panel) == ""
        panel.box._handle_custom_msg({"event": "submit"}, [])
        panel.box.value = "Hi"
        while not panel.chat.messages:
            await asyncio.sleep(0.01)
        return panel

    panel = asyncio.run(asyncio.wait_for(session(), 60))
    assert (contents(panel), panel.box.value) == (["Hi", "Hello"], "")


def test_message_that_cannot_fit_shows_an_error_and_stays_in_the_box(llm):
    panel, text = ChatPanel(ChatSession(llm)), "word " * 2000 + "end"
    type_and_send(panel, text)
    assert "1024" in panel.status.value
    assert (panel.box.value, contents(panel), page(panel)) == (text, [], "")


def test_stop_before_any_text_gives_the_message_back(panel):
    panel.send("Hi")
    panel.stop()
    assert (panel.box.value, contents(panel), page(panel)) == ("Hi", [], "")


def test_markdown_is_drawn_reasoning_is_folded_and_html_stays_text(panel, mock):
    hostile = "<script>x</script> <img src=x> ![a](http://127.0.0.1/a.png)"
    mock.script = lambda body: [chunk(reasoning=hostile), *says(f"**bold** {hostile}")]
    type_and_send(panel, hostile)
    mock.script = lambda body: refusal(500, hostile)
    type_and_send(panel, "Again")
    shown = page(panel) + panel.status.value
    assert "<strong>bold</strong>" in shown and "<details><summary>" in shown
    assert shown.count("&lt;script&gt;") == 4 and "<script" not in shown and "<img" not in shown


def test_retry_replaces_the_answer_but_never_loses_it(panel, mock):
    type_and_send(panel, "Hi")
    mock.script = lambda body: refusal(500, "on fire")
    click(panel, "Retry")
    assert contents(panel) == ["Hi", "Hello"] and "Hello" in page(panel)
    mock.script = lambda body: says("Howdy")
    click(panel, "Retry")
    assert contents(panel) == ["Hi", "Howdy"] and "Hello" not in page(panel)
    assert panel.status.value == ""


def test_retry_after_an_error_sends_the_message_that_failed(panel, mock):
    type_and_send(panel, "One")
    mock.script = lambda body: [chunk(content="Half")]
    type_and_send(panel, "Two")
    assert panel.box.value == "Two" and "Half" not in page(panel)
    mock.script = lambda body: says("Whole")
    click(panel, "Retry")
    assert (contents(panel), panel.box.value) == (["One", "Hello", "Two", "Whole"], "")


@pytest.mark.parametrize("question", ["What is this?", None])
def test_retry_keeps_the_images_of_a_question(panel, mock, question):
    list(panel.chat.stream(question, images=[Image.new("RGB", (8, 8), c) for c in ("red", "blue")]))
    asked = images_of(panel.chat.messages[0])
    for script, answer in [(refusal(500, "on fire"), "Hello"), (says("Flags"), "Flags")]:
        mock.script = lambda body, script=script: script
        click(panel, "Retry")
        assert images_of(mock.bodies[-1]["messages"][0]) == asked
        assert images_of(panel.chat.messages[0]) == asked and contents(panel)[1:] == [answer]
        assert page(panel).count(f"[image] [image] {question or ''}<") == 1
        assert answer in page(panel) and "data:" not in page(panel)


def test_calls_and_their_results_are_shown_as_text_live_and_later(panel, mock):
    def weather(city: str) -> str:
        """Today's weather in a city."""
        return "<b>rain</b>"

    function = {"name": "weather", "arguments": '{"city": "<i>Oslo"}'}
    call = [chunk(tool_calls=[{"index": 0, "id": "a", "function": function}]), chunk("tool_calls")]
    mock.script = lambda body: says("Wet") if body["messages"][-1]["role"] == "tool" else call
    panel.chat.tools = [weather]
    type_and_send(panel, "Umbrella?")
    click(panel, "Retry")
    for shown in (page(panel), page(ChatPanel(panel.chat))):
        parts = ["Umbrella?", "weather(", "&lt;i&gt;Oslo", "&lt;b&gt;rain", "Wet"]
        assert [shown.count(part) for part in parts] == [1] * 5
        assert sorted(parts, key=shown.index) == parts


def test_ctrl_c_keeps_the_reply_and_frees_the_panel(panel, one_piece_a_step):
    def interrupt(change):
        view.unobserve_all()
        raise KeyboardInterrupt

    panel.send("Hi")
    (view := panel.log.children[-1]).observe(interrupt, "value")
    with pytest.raises(KeyboardInterrupt):
        panel.wait()
    assert contents(panel)[0] == "Hi" and "Stopped" in page(panel)
    assert not panel.buttons["Send"].disabled


def test_settings_save_and_clear(panel, mock, tmp_path):
    panel.settings.controls["system"].value = "Be kind."
    panel.settings.controls["max_tokens"].value = 7
    panel.chat.sampling["temperature"] = 3  # from another cell, and beyond the slider's end
    type_and_send(panel, "Hi")
    assert (mock.bodies[0]["max_tokens"], mock.bodies[0]["temperature"]) == (7, 3)
    click(panel, "Save")
    (saved,) = tmp_path.iterdir()
    assert json.loads(saved.read_bytes())["messages"] == panel.chat.messages
    click(panel, "Clear")
    assert (contents(panel), page(panel)) == (["Be kind."], "")
    click(panel, "Save")
    click(panel, "Retry")
    assert json.loads(saved.read_bytes())["messages"] == panel.chat.messages
    assert len(list(tmp_path.iterdir())) == 2 and "Hello" in page(panel)


def test_folder_may_start_with_a_tilde(panel, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ChatPanel(panel.chat, "~/chats").save().parent == tmp_path / "chats"


def test_another_cell_may_use_the_chat_in_mid_reply(panel, mock):
    panel.send("From the panel")
    list(panel.chat.stream("From a cell"))
    panel.wait()
    assert contents(panel)[::2] == ["From a cell", "From the panel"]
    assert page(panel).count("From a cell") == page(panel).count("From the panel") == 1


def test_a_turn_after_200_touches_only_its_own_exchange(panel, one_piece_a_step):
    for number in range(200):
        panel.chat.add_message("user", f"Question {number}")
        panel.chat.add_message("assistant", f"Answer {number}")
    type_and_send(panel, "First")
    old, changes = panel.log.children, []
    for view in old:
        view.observe(changes.append)
    type_and_send(panel, "Second")
    assert len(old) == 201 and panel.log.children[:-1] == old and changes == []


def test_closed_panel_lets_go_of_its_chat(mock):
    panel = ChatPanel(ChatSession(connect(mock.url)))
    type_and_send(panel, "Hi")
    chat = weakref.ref(panel.chat)
    panel.close()
    del panel
    gc.collect()
    assert chat() is None
