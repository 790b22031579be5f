"""Messages in OpenAI's shape: plain dicts, whose content is text or a list of parts."""

from collections.abc import Callable
from typing import Any

Message = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "human": "user", "gpt": "assistant", "observation": "tool"}


def plain_messages(messages: Any) -> list[Message]:
    """A checked copy, with one name for each role, and parts joined if they are all text.

    Users may edit the list, so a mistake is named here instead of deep in a template.
    """
    if not isinstance(messages, list):
        raise ValueError(f"messages must be a list, not {type(messages).__name__}.")
    plain = []
    for index, message in enumerate(messages):
        message = message if isinstance(message, dict) else {}
        content = plain_content(message.get("content"))
        if content is None and not message.get("tool_calls"):
            kinds = "text, or parts of text and of images as data: URLs"
            raise ValueError(f"messages[{index}] needs a 'role' and a 'content' that is {kinds}.")
        role = str(message.get("role")).strip().lower()
        role = _OTHER_NAMES.get(role, role)
        if role not in ROLES:
            fix = f"Use one of {', '.join(ROLES)}."
            raise ValueError(f"messages[{index}] has the role {message.get('role')!r}. {fix}")
        plain.append({**message, "role": role, "content": content or ""})
    return plain


def plain_content(content: Any) -> Any:
    """A string, or a list of parts that has an image. None for anything else."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    parts: list[dict[str, Any]] = []
    for part in content:
        match part:
            case str(text) | {"text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"image_url": {"url": str(url)} as image} if url.startswith("data:"):
                parts.append({"type": "image_url", "image_url": dict(image)})
            case _:  # an image's web address too: a chat from elsewhere must not make us call one
                return None
    return parts if images_of({"content": parts}) else text_of({"content": parts})


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if "text" in part)


def images_of(message: Message) -> list[str]:
    return [part["image_url"]["url"] for part in parts_of(message) if "image_url" in part]


def with_text(message: Message, text: str) -> Message:
    """A user's message of this text, which keeps the images of `message`."""
    images = [part for part in parts_of(message) if "image_url" in part]
    return {"role": "user", "content": plain_content([*images, text])}


def every_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with each text changed, however deep it lies, as the arguments of a call do."""
    if isinstance(value, dict):
        return {every_text(key, change): every_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [every_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
