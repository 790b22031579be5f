"""Hugging Face, its mirrors and ModelScope: each can list, describe and download files."""

import glob
import os
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from aidemo.hub.names import ModelName, is_gguf
from aidemo.machine.extras import require
from aidemo.machine.platforms import home, platform_name

PATIENCE_S = 120  # for a file's first byte: a mirror may have to fetch the file itself first


class RemoteFile(NamedTuple):
    name: str
    size: int
    checksum: str
    earlier: str  # a pattern for what an earlier try may have left
    url: str = ""


class HuggingFace:
    """A trusted site fills huggingface_hub's cache, so `from_pretrained` finds the same files.

    Any other has a cache of its own: it may call whatever it likes by a well-known name.
    """

    def __init__(self, name: ModelName, url: str, trusted: bool, token: str | bool | None) -> None:
        self.repo, self.revision = name.repo, name.revision or "main"
        self.endpoint, self.token = url, token
        self.version = ""  # the commit that was listed, which names the folder of its files
        cache = _hugging_face_cache() if trusted else home() / "sites" / quote(url, safe="")
        self.folder = cache / f"models--{name.repo.replace('/', '--')}"

    def client(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(endpoint=self.endpoint, token=self.token)

    def list_files(self, client: Any) -> list[str]:
        info = client.model_info(self.repo, revision=self.revision, timeout=PATIENCE_S)
        self.version = info.sha or ""
        return [file.rfilename for file in info.siblings or []]

    def describe(self, name: str) -> RemoteFile:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repo, name, revision=self.version, endpoint=self.endpoint)
        found = get_hf_file_metadata(url, token=self.token, timeout=PATIENCE_S)
        # The checksum becomes a file name, so nothing else may pass for one.
        if found.size is None or not found.etag or not re.fullmatch(r"[\w-]{1,128}", found.etag):
            raise OSError(f"the answer for {name} has no size or no checksum")
        return RemoteFile(name, found.size, found.etag, f"blobs/{found.etag}*", url)

    def download(self, file: RemoteFile, into: Path) -> None:
        blob, target = self.folder / "blobs" / file.checksum, into / file.name
        if not is_intact(blob, file):
            self._resume(file, blob)
        target.unlink(missing_ok=True)  # a link whose blob was deleted
        try:
            target.symlink_to(os.path.relpath(blob, target.parent))
        except OSError:  # Windows and Google Drive have no links
            blob.replace(target)

    def _resume(self, file: RemoteFile, blob: Path) -> None:
        """Unlike `hf_hub_download`, this survives a kill, and never leaves a mirror for Xet."""
        from huggingface_hub import constants
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers

        constants.HF_HUB_DOWNLOAD_TIMEOUT = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, PATIENCE_S)
        blob.parent.mkdir(exist_ok=True)
        partial, url = blob.with_suffix(".partial"), file.url
        headers = build_hf_headers(token=self.token)
        with partial.open("ab") as out:
            if (done := out.tell()) < file.size:
                # The size is left out because the library refuses files over 50 GB when told it.
                http_get(url, out, resume_size=done, headers=headers, displayed_filename=file.name)
        if not is_intact(partial, file):
            partial.unlink()
            raise OSError(f"{file.name} arrived damaged and was discarded")
        partial.replace(blob)


class ModelScope:
    """Its library resumes and verifies downloads itself."""

    def __init__(self, name: ModelName) -> None:
        self.repo, self.revision = name.repo, name.revision or "master"
        self.endpoint = "ModelScope"
        self.version = re.sub(r"\W", "-", self.revision)
        self.folder = home() / "modelscope" / f"models--{name.repo.replace('/', '--')}"

    def client(self) -> Any:
        require("modelscope")
        from modelscope_hub import HubApi

        return HubApi()

    def list_files(self, client: Any) -> list[str]:
        listed = client.list_repo_files(self.repo, "model", revision=self.revision)
        self.files = {file.path: file for file in listed if file.type != "tree"}
        return list(self.files)

    def describe(self, name: str) -> RemoteFile:
        partial = f"snapshots/*/{glob.escape(name)}.incomplete"
        return RemoteFile(name, self.files[name].size, self.files[name].sha256 or "", partial)

    def download(self, file: RemoteFile, into: Path) -> None:
        places = {"cache_dir": self.folder.parent, "local_dir": into}
        expected = {"expected_sha256": file.checksum or None, "file_size": file.size}
        download_file = self.client().download_file
        download_file(self.repo, "model", file.name, revision=self.revision, **places, **expected)


def _hugging_face_cache() -> Path:
    """As huggingface_hub chooses it, but read now rather than at import, and aware of AutoDL."""
    # Importing gptqmodel points unset variables at a temporary folder, where no model is cached.
    settings = {key: value for key, value in os.environ.items() if "tokenicer_hf_home" not in value}
    if chosen := settings.get("HF_HUB_CACHE"):
        return Path(chosen).expanduser().absolute()
    caches = home() if platform_name() == "autodl" else settings.get("XDG_CACHE_HOME", "~/.cache")
    hf_home = settings.get("HF_HOME") or Path(caches, "huggingface")
    return Path(hf_home, "hub").expanduser().absolute()


def origin(path: Path) -> ModelName | None:
    """The name that a file in one of these caches was fetched by; None for any other file."""
    layout = r"(?:/sites/([^/]+)|/(modelscope))?/models--([^/]+?)--([^/]+)/snapshots/[^/]+/(.*)"
    if not (found := re.search(layout, path.absolute().as_posix())):
        return None
    site, modelscope, owner, model, file = found.groups("")
    site = "https://modelscope.cn" if modelscope else unquote(site)
    return ModelName(repo=f"{owner}/{model}", file=file if is_gguf(file) else "", site=site)


def is_intact(path: Path, file: RemoteFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    # Large files have a SHA-256. Small ones have a git hash, and their size must do.
    return not re.fullmatch("[0-9a-f]{64}", file.checksum) or sha256(path) == file.checksum


def sha256(path: Path) -> str:
    from huggingface_hub.utils.sha import sha_fileobj

    with path.open("rb") as file:
        return sha_fileobj(file).hex()


def model_name(folder: Path) -> str:
    """A name for people: a hub's cache calls the folder itself by a hash."""
    published = origin(folder / "config.json")
    return published.repo.split("/")[1] if published else folder.resolve().name
