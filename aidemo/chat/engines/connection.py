"""The line to an OpenAI-compatible server: its address, its key, and its errors in plain words."""

import re
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from ..content.messages import Message
from ..errors import ContextOverflowError, ServerError, library
from ..handlers import printable

# The protocol has no code for this, and each server words it differently.
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum (model|prompt) length|range of input length"
    r"|too long|input token count|model token limit",
    re.I,
)
_NOT_LENGTH = re.compile(r"\bt(ook|akes?|aking)\b|wait|time.?out|timed out|rate.limit|memory", re.I)


def connect(url: str, model: str | None = None, api_key: str | None = None) -> "Server":
    """An OpenAI-compatible server, usable wherever a loaded model is.

        chat = ChatSession(connect("http://127.0.0.1:8000/v1"))

    `model` is needed only if the server has several. No key is read from the environment.
    """
    parts = urlsplit(url.strip())
    if "@" in parts.netloc or parts.query:
        raise ValueError("Give the server's URL with no password or query. A key goes in api_key.")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("A server's URL looks like http://127.0.0.1:8000/v1")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    root = f"{parts.scheme}://{parts.netloc}{path or '/v1'}"
    return Server(root, model, (api_key or "").strip())


class Server:
    """One model on one server. It holds no conversation, so many chats can share it."""

    def __init__(self, url: str, model: str | None, key: str) -> None:
        if not re.fullmatch(r"[ -~]*", key):
            raise ValueError("The API key has a line break or a character that is not ASCII.")
        self.url, self._key = url, key
        self.unknown_fields: set[str] = set()  # those that it has refused, for all chats
        self._shows: dict[str, bool] = {}
        self._client = self._make_client()
        self.model = model or self._only_model()

    def __repr__(self) -> str:
        return f"Server(url={self.url!r}, model={self.model!r})"

    def stream(self, messages: list[Message], options: dict[str, Any]) -> Generator:
        """The chunks of one reply, and an empty one in each silence. Closing this hangs up."""
        arrived, closed = SimpleQueue[Any](), threading.Event()

        def listen() -> None:
            try:
                with self._explained():
                    stream = self._create(messages, options, stream=True)
                with stream, self._explained(streaming=True):
                    for chunk in stream:
                        if closed.is_set():
                            break
                        arrived.put(chunk.to_dict(warnings=False))
                arrived.put(None)
            except Exception as error:
                arrived.put(error)

        threading.Thread(target=listen, daemon=True).start()
        try:
            while True:
                try:
                    item = arrived.get(timeout=0.1)
                except Empty:
                    item = {}
                if isinstance(item, Exception):
                    raise item
                if item is None:
                    return
                yield item
        finally:
            closed.set()

    def count(self, messages: list[Message], options: dict[str, Any]) -> int | None:
        """The prompt's tokens, from a request with no stream for a reply of one token."""
        with self._explained():
            answer = self._create(messages, {**options, "max_tokens": 1})
        return getattr(getattr(answer, "usage", None), "prompt_tokens", None)

    def shows(self, what: str, content: Any = "Hi", **options: Any) -> bool:
        """Whether tools or images reach the model. Only the count tells if they are dropped."""
        if what not in self._shows:
            try:
                bare = self.count([{"role": "user", "content": "Hi"}], {})
                asked = [{"role": "user", "content": content}]
                self._shows[what] = self.count(asked, options) != bare or not bare
            except ServerError as error:
                if not re.search(rf"not support.*{what}|{what}.*not support", error.said):
                    return True  # no verdict: the request itself will show what is wrong
                self._shows[what] = False
        return self._shows[what]

    def _create(self, messages: list[Message], options: dict[str, Any], **how: Any) -> Any:
        create = self._client.chat.completions.create
        return create(model=self.model, messages=messages, extra_body=options, **how)

    def _only_model(self) -> str:
        with self._explained():
            names = [str(model.id) for model in self._client.models.list().data or []]
        if len(names) != 1:
            raise ValueError(
                f"The server at {self.url} lists {len(names)} models: {names[:20]}. "
                "Choose one with model= (in a terminal, --served-model)."
            )
        return names[0]

    def _make_client(self) -> Any:
        openai = library("openai", "A server needs")
        http = openai.DefaultHttpxClient(
            event_hooks={"request": [self._set_headers]},
            follow_redirects=False,  # the conversation goes to this address and no other
            # A proxy from the environment cannot reach this machine's own servers.
            trust_env=urlsplit(self.url).hostname not in ("localhost", "127.0.0.1", "::1"),
        )
        timeout = openai.Timeout(600, connect=5)
        return openai.OpenAI(
            base_url=self.url, api_key="unused", http_client=http, timeout=timeout, max_retries=0
        )

    def _set_headers(self, request: Any) -> None:
        """Replace the client's headers, which carry keys and ids from OPENAI_* variables."""
        request.headers.clear()
        request.headers["Host"] = request.url.netloc.decode()
        request.headers["User-Agent"] = "aidemo"
        request.headers["Content-Type"] = "application/json"
        request.headers["Content-Length"] = str(len(request.read()))
        request.headers["Connection"] = "close"  # one kept between turns may be dead by the next
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    @contextmanager
    def _explained(self, streaming: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client also lets through errors of httpx and json
            raise self._explain(error, streaming) from None

    def _without_key(self, text: str) -> str:
        """Some servers quote the key, and an error is saved with the notebook."""
        return text.replace(self._key, "***") if self._key else text

    def _explain(self, error: Exception, streaming: bool) -> Exception:
        import openai

        body, status = getattr(error, "body", None), getattr(error, "status_code", None)
        said = str((body.get("message") if isinstance(body, dict) else None) or body or error)
        said = printable(self._without_key(said))[:500]
        where = f"The server at {self.url}"
        if status in (401, 403):
            fix = "Give its key as api_key= (in a terminal, --api-key-env)."
            return PermissionError(f"{where} refused access. {fix} It said: {said}")
        if isinstance(error, openai.APIError) and not isinstance(error, openai.APIConnectionError):
            # A mistake here would cost half of the history, so a busy server never counts.
            busy = status not in (None, 400, 413, 422, 500) or _NOT_LENGTH.search(said)
            if _OVERFLOW.search(said) and not busy:
                fix = "Shorten the message, or start the server with a larger context."
                return ContextOverflowError(f"The message does not fit. {fix} {where} said: {said}")
            if status in (301, 302, 307, 308, 404, 405):
                said += " (check the model's name, and the URL, which usually ends in /v1)"
            refusal = ServerError(f"{where} reported an error: {said}")
            refusal.said = self._without_key(str(body or error))
            return refusal
        if streaming:
            return ConnectionAbortedError(f"{where} broke off its reply. Look in its log. ({said})")
        if isinstance(error, openai.APIConnectionError):
            fix = "Check the URL, and that the server has finished starting."
            return ConnectionError(f"No server answers at {self.url}. {fix}")
        return RuntimeError(f"{where} does not seem to speak the OpenAI protocol: {said}")
