"""A hub on the loopback address that speaks Hugging Face's and ModelScope's protocols."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name: {file name: bytes}
        self.gated = {}  # name: the token that opens it
        self.tokens = set()  # every Authorization header seen
        self.requests = []
        self.downloads = []  # (file name, first byte asked for)
        self.send = lambda out, body: out.write(body)  # tests replace it to misbehave
        self.ignores_range = False
        self.closing = threading.Event()

    def commit(self, repo):
        sizes = sorted((name, len(data)) for name, data in self.repos[repo].items())
        return hashlib.sha1(repr(sizes).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(self.path)
        hub.tokens |= set(self.headers.get_all("Authorization") or [])
        match = re.fullmatch(r"(/api(?:/v1)?/models)?/([^/]+/[^/]+)(.*)", unquote(url.path))
        api, repo, rest = match.groups() if match else ("", "", "")
        if repo not in hub.repos:
            status = 404 if api == "/api/v1/models" else 401
            return self.answer(status, b"{}", {"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo]
        if api == "/api/models":
            siblings = [{"rfilename": name} for name in files]
            return self.answer_json({"id": repo, "sha": hub.commit(repo), "siblings": siblings})
        if rest == "/repo/files":
            listed = [
                {"Path": name, "Size": len(data), "Sha256": sha256(data), "Type": "blob"}
                for name, data in files.items()
            ]
            return self.answer_json({"Code": 200, "Data": {"Files": listed}})
        if repo in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[repo]}":
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        name = parse_qs(url.query)["FilePath"][0] if api else rest.split("/", 3)[-1]
        if name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        return self.answer_file(name, files[name], hub.commit(repo))

    do_HEAD = do_GET

    def answer_file(self, name, data, commit):
        headers = {"ETag": f'"{sha256(data)}"', "X-Repo-Commit": commit}
        asked = re.match(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(asked[1]) if asked and not self.server.ignores_range else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            self.server.downloads.append((name, start))
        self.answer(206 if start else 200, memoryview(data)[start:], headers, self.server.send)

    def answer_json(self, value):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def answer(self, status, body, headers, send=lambda out, body: out.write(body)):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # tests kill their clients
                send(self.wfile, body)

    def log_message(self, *arguments):
        pass


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@contextmanager
def running_hub(monkeypatch, folder):
    """A hub that AIDEMO_HUB points at, with empty caches in `folder`."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("HF_ENDPOINT", "HF_TOKEN", "AIDEMO_HUB_TOKEN", "MODELSCOPE_API_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        settings = {
            "AIDEMO_HUB": hub.url,
            "AIDEMO_HOME": folder / "home",
            "HF_HUB_CACHE": folder / "hub",
            "MODELSCOPE_ENDPOINT": hub.url,
            "MODELSCOPE_HOME": folder / "modelscope",
            "MODELSCOPE_CACHE": folder / "modelscope",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
