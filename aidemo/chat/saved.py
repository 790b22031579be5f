"""Chats as JSON files that a person can read. A save loses nothing, and is never half done."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .content.messages import Message, plain_content, plain_messages
from .sampling import checked_sampling

VERSION = 1
MOST_BYTES = 256 * 1024**2
_OUR_KEYS = ("format", "version", "messages", "sampling", "thinking", "dropped_turns")


@dataclass
class SavedChat:
    messages: list[Message]
    sampling: dict[str, Any] = field(default_factory=dict)
    thinking: bool | None = None
    dropped_turns: int = 0
    other_keys: dict[str, Any] = field(default_factory=dict)  # such as an export's title
    foreign: bool = False  # the file is in another program's form


def user_path(path: str | Path) -> Path:
    """As a shell reads it: ~/a.json is in the home folder, and ~draft.json is just a name."""
    return Path(os.path.expanduser(path))


def unused_path(path: Path) -> Path:
    """chat.json, or else chat.1.json, chat.2.json and so on."""
    unused, number = path, 0
    while os.path.lexists(unused):
        number += 1
        unused = path.with_stem(f"{path.stem}.{number}")
    return unused


def write_atomically(path: str | Path, text: str, tail: Any = b"") -> None:
    """Write text, then any bytes. A reader sees the old file or the new one, never a part."""
    path = Path(path).resolve()  # write through a link instead of replacing it
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=".saving-")
    try:
        with open(handle, "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
            file.write(tail)
            file.flush()
            os.fsync(handle)
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    """Keeps other programs' saves out between our look at a file and our write."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # Windows and some network disks have no such lock
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def write_chat(path: Path, chat: SavedChat, known: SavedChat | None = None) -> Path | None:
    """Write the chat. `known` is what the writer last saw in this file.

    If the file holds anything else that would be lost, it is first copied to the path returned.
    """
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device. Name a file, such as chat.json.")
    messages, others = plain_messages(chat.messages), dict(chat.other_keys)
    if others.get("system") == "" and messages and messages[0]["role"] == "system":
        others["system"] = messages.pop(0)["content"]  # back to where the export had it
    values = ("aidemo.chat", VERSION, messages, chat.sampling, chat.thinking, chat.dropped_turns)
    document = dict(zip(_OUR_KEYS, values, strict=True)) | others
    text = json.dumps(document, ensure_ascii=False, indent=None if path.suffix == ".jsonl" else 2)
    with _only_writer(path.resolve().parent):
        kept = None
        try:
            old = read_chat(path) if path.exists() else SavedChat([])
        except ValueError as error:
            raise ValueError(f"{error} It was not overwritten: save under another name.") from None
        seen = known and (old.messages, old.other_keys) == (known.messages, known.other_keys)
        continued = chat.messages[: len(old.messages)] == old.messages
        continued &= old.other_keys.items() <= chat.other_keys.items()
        if old.foreign or not (seen or continued):
            kept = unused_path(path)
            write_atomically(kept, "", path.read_bytes())
        write_atomically(path, text + "\n")
    return kept


def read_chat(path: Path) -> SavedChat:
    """Read our own format, OpenAI's or ShareGPT's, as JSON or as JSON Lines."""
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES >> 20} MiB, too large for a saved chat.")
    try:
        data = path.read_bytes()
        values = list(_json_values(data.decode(json.detect_encoding(data))))
        return _from_json(values[0] if len(values) == 1 else values) if values else SavedChat([])
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        broken = isinstance(error, json.JSONDecodeError)
        what = "is damaged or is not a saved chat" if broken else "cannot be opened as a chat"
        fix = "Mend it in an editor, or use another file."
        raise ValueError(f"{path} {what}: {str(error).rstrip('.')}. {fix}") from None


def _json_values(text: str) -> Iterator[Any]:
    decoder, visible, end = json.JSONDecoder(), re.compile(r"\S"), 0
    while start := visible.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _one_chat(document: Any) -> dict[str, Any]:
    """Whatever form the file has, as a dict with "messages"."""
    items = document if isinstance(document, list) else [document]
    match items:
        case [{"messages": _} as chat]:
            return chat
        case [{"conversations": messages} as chat]:
            del chat["conversations"]
            return {**chat, "messages": messages}
        case [{"messages": _} | {"conversations": _}, _, *_]:
            raise ValueError(f"it holds {len(items)} chats, and a history is one")
        case [] | [{"role": _} | {"from": _}, *_]:
            return {"messages": items}
    raise ValueError("it has no list of messages")


def _from_json(document: Any) -> SavedChat:
    document = _one_chat(document)
    ours = document.get("format") == "aidemo.chat"
    if ours and str(document.get("version")) != str(VERSION):
        theirs = f"its format version is {document.get('version')!r}"
        raise ValueError(f"{theirs} and this aidemo reads {VERSION}, so upgrade aidemo")
    for message in document["messages"] if isinstance(document["messages"], list) else ():
        if isinstance(message, dict) and "role" not in message and "value" in message:
            message.update(role=message.pop("from", None), content=message.pop("value"))
    messages = plain_messages(document["messages"])
    others = {key: value for key, value in document.items() if key not in _OUR_KEYS}
    if system := plain_content(others.get("system")):
        others["system"] = ""  # from here on it is the first message
        if messages[:1] != (first := [{"role": "system", "content": system}]):
            messages = first + messages
    if not ours:
        return SavedChat(messages, other_keys=others, foreign=True)
    sampling, thinking = dict(document.get("sampling") or {}), document.get("thinking")
    checked_sampling(sampling)
    dropped = max(int(document.get("dropped_turns") or 0), 0)
    thinking = None if thinking is None else bool(thinking)
    return SavedChat(messages, sampling, thinking, dropped, others)
