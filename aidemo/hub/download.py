"""From a model name to local files: choose the hub, look in the cache, download the rest."""

import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from aidemo.files.atomic import building, one_at_a_time
from aidemo.files.folder import missing_shards
from aidemo.hub.names import ModelName, choose, is_gguf
from aidemo.hub.sources import HuggingFace, ModelScope, is_intact
from aidemo.machine.platforms import platform_name
from aidemo.wording import say, size

HUGGING_FACE = "https://huggingface.co"
CHINA_MIRROR = "https://hf-mirror.com"
DEADLINE_S = 10  # for a hub's first answer
_OTHER_HUBS = "To use another hub, set AIDEMO_HUB to huggingface, modelscope or a mirror's URL "
_OTHER_HUBS += f"such as {CHINA_MIRROR}. In Python, os.environ can set it at any time."
# A hub's file names become paths here, and a mirror is not always to be trusted.
_UNSAFE_NAME = re.compile(r"^/|[\\:\x00-\x1f]|(^|/)\.\.(/|$)")
Source = HuggingFace | ModelScope


def chosen_hub(site: str = "") -> str:
    """The word "modelscope", or the URL of Hugging Face or a mirror. Read anew on every call."""
    host = (urlsplit(site).hostname or "").removeprefix("www.")
    if host in ("modelscope.cn", "modelscope.ai"):
        return "modelscope"
    # A Hugging Face link only names a model: it must work where that site cannot be reached.
    if host not in ("", "huggingface.co", "hf.co"):
        return site
    default = CHINA_MIRROR if platform_name() == "autodl" else HUGGING_FACE
    hub = (os.environ.get("AIDEMO_HUB") or os.environ.get("HF_ENDPOINT") or default).strip()
    if hub.startswith(("https://", "http://")):
        return hub.rstrip("/")
    if known := {"huggingface": HUGGING_FACE, "modelscope": "modelscope"}.get(hub.lower()):
        return known
    raise ValueError(f"{hub!r} is not a hub. {_OTHER_HUBS}")


def locate(
    name: ModelName, check_type: Callable[[str], object] | None = None, update: bool = False
) -> Path:
    """The file (a first shard) or folder that a name stands for, downloaded if need be.

    `:QUANT` gives a folder if it must be converted. `check_type(QUANT)` may then stop the download.
    """
    if name.path and update:
        raise ValueError(f"{name.path} is on this disk. Only a model from a hub can be updated.")
    if name.path:
        return pick(name.path, name.quant) if name.quant else name.path
    source = _source(name)
    found = _list_in_time(source) if update else _cached_or_listed(name, source)
    if isinstance(found, Path):
        return found
    wanted = choose(name, found)
    if check_type and name.quant and not is_gguf(wanted[0]):
        check_type(name.quant)
    with one_at_a_time(source.folder / "download.lock"):
        folder = _download(source, wanted, update)
        with building(_listings(source) / f"{source.version}.json") as listing:
            listing.write_text(json.dumps({"version": source.version, "files": found}), "utf-8")
        # Moving the branch hides the earlier commit's files, so it moves only to replace them.
        earlier = _recorded_version(source)
        if not earlier or any((folder.with_name(earlier) / file).exists() for file in wanted):
            with building(source.folder / "refs" / source.revision) as ref:
                ref.write_text(source.version, encoding="utf-8")
    return _result(folder, wanted)


def offers_gguf(name: ModelName, ask_hub: bool = True) -> bool:
    """Whether `locate` would give a GGUF file. It raises the same, but downloads nothing."""
    if name.path:
        return not pick(name.path, name.quant).is_dir()
    source = _source(name)
    if isinstance(found := _cached_or_listed(name, source, ask_hub), Path):
        return not found.is_dir()
    weights = choose(name, found)[-1]
    with _explained(source):  # a gated repository lists its files, and refuses only to send them
        source.describe(weights)
    return is_gguf(weights)


def _source(name: ModelName) -> Source:
    hub = chosen_hub(name.site)
    if hub == "modelscope":
        return ModelScope(name)
    # The user chose a mirror to stand in for Hugging Face. A site that a link names is a stranger.
    trusted = hub == chosen_hub()
    token = (trusted and os.environ.get("AIDEMO_HUB_TOKEN")) or False  # False: send no login
    return HuggingFace(name, hub, trusted, None if hub == HUGGING_FACE else token)  # None: log in


def pick(path: Path, quant: str = "") -> Path:
    """The model in a local folder, which is treated as a repository. A file stands for itself."""
    paths = [*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*.gguf")]
    files = [each.relative_to(path).as_posix() for each in paths]
    return _result(path, choose(ModelName(path, quant=quant), files)) if path.is_dir() else path


def _result(folder: Path, wanted: list[str]) -> Path:
    return folder / wanted[0] if is_gguf(wanted[0]) else folder


def _listings(source: Source) -> Path:
    """What the hub said it had is kept, so that a cached model needs no network."""
    return source.folder / "listings" / quote(source.revision, safe="").replace(".", "%2E")


def _cached_or_listed(name: ModelName, source: Source, ask_hub: bool = True) -> Path | list[str]:
    """The model in the cache, or else the names of all the files that the hub has."""
    snapshots, recorded = source.folder / "snapshots", _recorded_version(source)
    for listing in sorted(_listings(source).glob("*.json"), key=os.path.getmtime, reverse=True):
        # A damaged listing, or an old one without this model, only means asking the hub again.
        with suppress(OSError, ValueError, TypeError, KeyError):
            wanted = choose(name, json.loads(listing.read_bytes())["files"])
            # huggingface_hub may have fetched a later commit of the same files since.
            for folder in (snapshots / (recorded or listing.stem), snapshots / listing.stem):
                if all((folder / file).exists() for file in wanted):
                    return _result(folder, wanted)
    try:
        if not ask_hub:
            raise ConnectionError(f"{name.repo} has not been downloaded.")
        return _list_in_time(source)
    except ConnectionError:
        # What huggingface_hub downloaded may be only a part, so the hub's word came first.
        folder = snapshots / (recorded or source.revision)
        files = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        with suppress(FileNotFoundError):
            wanted = choose(name, files)
            weights = [file for file in wanted if file.endswith((".safetensors", ".bin"))]
            if not weights or ("config.json" in wanted and not missing_shards(weights)):
                return _result(folder, wanted)
        raise


def _recorded_version(source: Source) -> str:
    """The commit that huggingface_hub, when it is offline, takes the branch to mean."""
    ref = source.folder / "refs" / source.revision
    return ref.read_text(encoding="utf-8").strip() if ref.is_file() else ""


def _download(source: Source, wanted: list[str], update: bool) -> Path:
    folder = source.folder / "snapshots" / source.version
    with _explained(source):
        files = [source.describe(file) for file in wanted if update or not (folder / file).exists()]
    files = [file for file in files if not is_intact(folder / file.name, file)]
    needed, free = 0, shutil.disk_usage(source.folder).free
    for file in files:
        present = max(map(os.path.getsize, source.folder.glob(file.earlier)), default=0)
        needed += max(file.size - present, 0)
    if needed > free:
        fix = "Delete something, or move the caches with HF_HOME and AIDEMO_HOME."
        room = f"the disk of {source.folder.parent} has {size(free)} free"
        raise OSError(f"The download needs {size(needed)}, and {room}. {fix}")
    if needed:
        say(f"Downloading {size(needed)} of {source.repo} from {source.endpoint}.")
    for file in files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        with _explained(source):
            source.download(file, folder)
    return folder


def _list_in_time(source: Source) -> list[str]:
    """Ask in a thread: a library's timeout applies anew to each address and each retry."""
    client = source.client()  # importing its library is not the hub's delay
    answer: Future[list[str]] = Future()

    def ask() -> None:
        try:
            answer.set_result(source.list_files(client))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    with _explained(source):
        if not wait([answer], DEADLINE_S).done:
            raise TimeoutError(f"no answer in {DEADLINE_S} seconds")
        files = answer.result()
        if not re.fullmatch(r"[\w-]+", source.version):
            raise OSError("its answer names no commit")
    return [file for file in files if not _UNSAFE_NAME.search(file)]


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    """Turn the many exceptions of two hubs' HTTP libraries into three that name a fix."""
    try:
        yield
    except Exception as error:
        system = isinstance(error, OSError) and error.errno
        if isinstance(error, ImportError) or (system and not isinstance(error, ConnectionError)):
            raise  # a changed library or this disk is at fault, not the hub
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "status_code", None)
        kind = type(error).__name__
        log_in = "log in (`hf auth login` or HF_TOKEN; MODELSCOPE_API_TOKEN on ModelScope). "
        log_in += "A mirror gets a token only from AIDEMO_HUB_TOKEN."
        # Hugging Face answers 401 for a repository that does not exist, to hide private ones.
        if status == 404 or kind == "RepositoryNotFoundError":
            cause = f"{source.repo} (revision {source.revision}) was not found on {source.endpoint}"
            fix = f"Check the spelling, or the path if you meant a folder. If private, {log_in}"
            raise FileNotFoundError(f"{cause}. {fix}") from error
        if status in (401, 403):
            cause = f"{source.endpoint} refuses access to {source.repo}, which is gated or private."
            fix = f"Accept its licence on the model's page, then {log_in}"
            raise PermissionError(f"{cause} {fix}") from error
        reason = (str(error).strip() or kind).splitlines()[0]
        cause = f"Cannot get {source.repo} from {source.endpoint}: {reason}"
        fix = "Check the network (on Kaggle, switch Internet on) and retry: a download resumes."
        raise ConnectionError(f"{cause}\n{fix} {_OTHER_HUBS}") from error
