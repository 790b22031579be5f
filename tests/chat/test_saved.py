import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from aidemo.chat import ChatSession, saved

MESSAGES = [{"role": "user", "content": "你好 🙂"}, {"role": "assistant", "content": "Hi\n"}]
TEXT = json.dumps(MESSAGES, ensure_ascii=False, indent=1)
PARTS = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
SHAREGPT = [{"from": "human", "value": "你好 🙂"}, {"from": "gpt", "value": "Hi\n"}]


def test_a_chat_comes_back_whole_and_is_readable(narrow_llm, tmp_path):
    chat = ChatSession(narrow_llm, "Be brief.", thinking=False, temperature=0.2, stop="END")
    chat.messages += [*MESSAGES, {"role": "user", "content": "half \ud83d", "name": "Ann"}]
    chat.save(tmp_path / "new" / "chat.json")
    assert "你好 🙂" in (tmp_path / "new" / "chat.json").read_text(encoding="utf-8")
    again = ChatSession.load(tmp_path / "new" / "chat.json", narrow_llm, top_k=5)
    assert again.messages == chat.messages
    assert again.sampling == {"temperature": 0.2, "stop": ["END"], "top_k": 5}


def test_version_1_opens():
    chat = saved.read_chat(Path(__file__).with_name("saved_v1.json"))
    assert chat.messages == [{"role": "system", "content": "Be brief."}, *MESSAGES]
    assert (chat.sampling, chat.thinking, chat.dropped_turns) == ({"temperature": 0.2}, False, 1)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        f'{{"version": 7, "messages": {TEXT}}}'.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace('"user"', '"User"').encode(),
        json.dumps(PARTS).encode(),
        json.dumps(SHAREGPT).encode(),
        json.dumps([{"id": "a", "conversations": SHAREGPT}]).encode(),
        "".join(json.dumps(message) + "\r\n\r\n" for message in MESSAGES).encode(),
    ],
)
def test_files_as_other_programs_save_them_load(tmp_path, data):
    (tmp_path / "chat.json").write_bytes(data)
    assert saved.read_chat(tmp_path / "chat.json").messages == MESSAGES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT[:-9].encode(), "line"),
        (TEXT.replace("🙂", "").encode("gbk"), "UTF-8"),
        (b'{"model_type": "llama"}', "no list of messages"),
        (b'[{"role": "user"}]', r"messages\[0\]"),
        (b'[{"role": "robot", "content": ""}]', "robot"),
        (b'{"format": "aidemo.chat", "version": 2, "messages": []}', "upgrade"),
        (b'{"messages": []}\n{"messages": []}\n', "2 chats"),
        (b'{"role": "user", "content": ""}\n{"role": oops}', "line 2"),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "that is text"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_an_error_and_is_never_overwritten(tmp_path, data, cause):
    path = tmp_path / "chat.json"
    path.write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        saved.read_chat(path)
    with pytest.raises(ValueError, match="not overwritten"):
        saved.write_chat(path, saved.SavedChat(MESSAGES))
    assert path.read_bytes() == data


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(handle):
        raise OSError("No space left on device")

    path = tmp_path / "chat.json"
    saved.write_chat(path, saved.SavedChat(MESSAGES))
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        saved.write_chat(path, saved.SavedChat([]))
    assert saved.read_chat(path).messages == MESSAGES
    assert list(tmp_path.iterdir()) == [path]


def saying(llm, *texts):
    chat = ChatSession(llm)
    for text in texts:
        chat.add_message("user", text)
    return chat


def on_disk(folder):
    chats = {path.name: saved.read_chat(path) for path in folder.iterdir()}
    return {name: [m["content"] for m in chat.messages] for name, chat in chats.items()}


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf\r\n"])
def test_an_empty_file_is_an_empty_chat(narrow_llm, tmp_path, data):
    (path := tmp_path / "chat.json").write_bytes(data)
    assert ChatSession.load(path, narrow_llm).messages == []
    saying(narrow_llm, "one").save(path)
    assert on_disk(tmp_path) == {"chat.json": ["one"]}


def test_what_a_save_has_not_read_is_kept_and_named(narrow_llm, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    first = saying(narrow_llm, "one", "two")
    first.save("~/sky.json")
    second = ChatSession.load(tmp_path / "sky.json", narrow_llm)
    first.messages[1]["content"] = "edited"
    first.save(tmp_path / "sky.json")
    assert on_disk(tmp_path) == {"sky.json": ["one", "edited"]}
    second.save("~/sky.json")
    assert str(tmp_path / "sky.1.json") in capsys.readouterr().err
    saying(narrow_llm, "a new run").save("~/sky.json")
    saying(narrow_llm, "a new run", "and more").save("~/sky.json")
    assert on_disk(tmp_path) == {
        "sky.json": ["a new run", "and more"],
        "sky.1.json": ["one", "edited"],
        "sky.2.json": ["one", "two"],
    }


def test_saves_at_the_same_moment_lose_nothing(narrow_llm, tmp_path):
    chats = [saying(narrow_llm, letter) for letter in "abcdefgh"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda chat: chat.save(tmp_path / "chat.json"), chats))
    assert sorted(on_disk(tmp_path).values()) == [[letter] for letter in "abcdefgh"]


def test_an_export_keeps_its_keys_and_its_system_prompt_is_used(narrow_llm, tmp_path):
    export = {"title": "Trip", "system": "In French.", "tools": [], "messages": MESSAGES}
    (path := tmp_path / "export.json").write_text(text := json.dumps({**export, "version": 7}))
    for _ in range(2):
        chat = ChatSession.load(path, narrow_llm)
        assert chat.prompt("Hi").count("In French.") == 1
        chat.save(path)
        assert export.items() <= json.loads(path.read_bytes()).items()
    assert [other.read_text() for other in tmp_path.iterdir() if other != path] == [text]


def test_the_developer_role_is_the_system_prompt_and_json_lines_stay_so(narrow_llm, tmp_path):
    (path := tmp_path / "chat.jsonl").write_text('{"role": "developer", "content": "Be brief."}')
    chat = ChatSession.load(path, narrow_llm)
    assert chat.system == "Be brief."
    chat.save(path)
    assert len(path.read_text().splitlines()) == 1


def test_only_a_plain_file_is_ever_replaced(narrow_llm, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="device"):
        saying(narrow_llm, "one").save(tmp_path / "pipe")
