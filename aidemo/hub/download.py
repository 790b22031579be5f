"""From a model name to local files: choose the hub, look in the cache, download the rest."""

import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote, urlsplit

from aidemo.files.atomic import building, one_at_a_time
from aidemo.files.folder import missing_shards
from aidemo.hub.names import ModelName, choose, is_gguf
from aidemo.hub.sources import HuggingFace, Listing, ModelScope, is_intact
from aidemo.machine.platforms import platform_name
from aidemo.wording import say, size

HUGGING_FACE = "https://huggingface.co"
CHINA_MIRROR = "https://hf-mirror.com"
DEADLINE_S = 10  # for a hub's first answer
_OTHER_HUBS = (
    f"To use another hub, set AIDEMO_HUB to huggingface, modelscope or a mirror's URL such as "
    f"{CHINA_MIRROR}; in Python, os.environ['AIDEMO_HUB'] = ... works at any time."
)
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

    `:QUANT` gives a folder when the model has no such GGUF file and must be converted.
    `check_type` is then called with QUANT before any download, and may raise to prevent it.
    `update` asks the hub again, and replaces the files that are not the publisher's of today.
    """
    if name.path and update:
        raise ValueError(f"{name.path} is on this disk. Only a model from a hub can be updated.")
    if name.path:
        return pick_in_folder(name) if name.quant and name.path.is_dir() else name.path
    source = _source(name)
    listing = _list_in_time(source) if update else _cached_or_listed(name, source)
    if isinstance(listing, Path):
        return listing
    wanted = choose(name, listing.files)
    if check_type and name.quant and not is_gguf(wanted[0]):
        check_type(name.quant)
    return _download(source, listing, wanted, update)


def offers_gguf(name: ModelName, ask_hub: bool = True) -> bool:
    """Whether `locate` would give a GGUF file and not a folder. Nothing is downloaded.

    It raises what `locate` would: for a model that is missing, gated or out of reach.
    """
    if name.path:
        return not name.path.is_dir() or not pick_in_folder(name).is_dir()
    source = _source(name)
    if not ask_hub:
        if cached := _cached(name, source) or _cached_by_library(name, source):
            return not cached.is_dir()
        raise FileNotFoundError(f"{name.repo} has not been downloaded.")
    if isinstance(listing := _cached_or_listed(name, source), Path):
        return not listing.is_dir()
    weights = choose(name, listing.files)[-1]
    with _explained(source):  # a gated repository lists its files, and refuses only to send them
        source.describe(listing.version, weights)
    return is_gguf(weights)


def _source(name: ModelName) -> Source:
    hub = chosen_hub(name.site)
    if hub == "modelscope":
        return ModelScope(name.repo, name.revision)
    # The user chose a mirror to stand in for Hugging Face. A site that a link names is a stranger.
    trusted = hub == chosen_hub()
    token = (trusted and os.environ.get("AIDEMO_HUB_TOKEN")) or False  # False: send no login
    if hub == HUGGING_FACE:  # None lets huggingface_hub find the user's login
        return HuggingFace(name.repo, name.revision, hub, None, trusted)
    return HuggingFace(name.repo, name.revision, hub, token, trusted)


def pick_in_folder(name: ModelName) -> Path:
    """Treat a local folder as a repository."""
    assert name.path
    paths = [*name.path.glob("*"), *name.path.glob("[!.]*/*.gguf")]
    files = [p.relative_to(name.path).as_posix() for p in paths if not p.name.startswith(".")]
    return _result(name.path, choose(name, files))


def _result(folder: Path, wanted: list[str]) -> Path:
    return folder / wanted[0] if is_gguf(wanted[0]) else folder


def _listings(source: Source) -> Path:
    """What the hub said it had is kept, so that a cached model needs no network."""
    return source.folder / "listings" / quote(source.revision, safe="").replace(".", "%2E")


def _cached_or_listed(name: ModelName, source: Source) -> Path | Listing:
    try:
        return _cached(name, source) or _list_in_time(source)
    except ConnectionError:
        if cached := _cached_by_library(name, source):
            return cached
        raise


def _cached(name: ModelName, source: Source) -> Path | None:
    for path in sorted(_listings(source).glob("*.json"), key=os.path.getmtime, reverse=True):
        # A damaged listing, or an old one without this model, only means asking the hub again.
        with suppress(OSError, ValueError, TypeError):
            listing = Listing(**json.loads(path.read_text(encoding="utf-8")))
            wanted = choose(name, listing.files)
            # huggingface_hub may have fetched a later commit of the same files since.
            for version in (_recorded_version(source) or listing.version, listing.version):
                folder = source.folder / "snapshots" / version
                if all((folder / file).exists() for file in wanted):
                    return _result(folder, wanted)
    return None


def _cached_by_library(name: ModelName, source: Source) -> Path | None:
    """What huggingface_hub downloaded. It may be only a part, so the hub's word comes first."""
    folder = source.folder / "snapshots" / (_recorded_version(source) or source.revision)
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    with suppress(FileNotFoundError):
        wanted = choose(name, files)
        weights = [file for file in wanted if file.endswith((".safetensors", ".bin"))]
        if not weights or ("config.json" in wanted and not missing_shards(weights)):
            return _result(folder, wanted)
    return None


def _recorded_version(source: Source) -> str:
    """The commit that huggingface_hub, when it is offline, takes the branch to mean."""
    ref = source.folder / "refs" / source.revision
    return ref.read_text(encoding="utf-8").strip() if ref.is_file() else ""


def _download(source: Source, listing: Listing, wanted: list[str], update: bool) -> Path:
    folder = source.folder / "snapshots" / listing.version
    with one_at_a_time(source.folder / "download.lock"):
        doubtful = [file for file in wanted if update or not (folder / file).exists()]
        with _explained(source):
            files = [source.describe(listing.version, file) for file in doubtful]
        files = [file for file in files if not is_intact(folder / file.name, file)]
        if needed := sum(max(file.size - source.bytes_present(file), 0) for file in files):
            if needed > (free := shutil.disk_usage(source.folder).free):
                raise OSError(
                    f"The download needs {size(needed)}, and the disk of {source.folder.parent} "
                    f"has {size(free)} free. Delete something, or move the caches with HF_HOME and "
                    "AIDEMO_HOME."
                )
            say(f"Downloading {size(needed)} of {source.repo} from {source.endpoint}.")
        for file in files:
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            with _explained(source):
                source.download(listing.version, file, folder / file.name)
        with building(_listings(source) / f"{listing.version}.json") as record:
            record.write_text(json.dumps(asdict(listing)), encoding="utf-8")
        # Moving the branch hides the earlier commit's files, so it moves only to replace them.
        earlier = _recorded_version(source)
        if not earlier or any((folder.with_name(earlier) / file).exists() for file in wanted):
            with building(source.folder / "refs" / source.revision) as ref:
                ref.write_text(listing.version, encoding="utf-8")
    return _result(folder, wanted)


def _list_in_time(source: Source) -> Listing:
    """Ask in a thread: a library's timeout applies anew to each address and each retry."""
    client = source.client()  # importing its library is not the hub's delay
    answer: Future[Listing] = Future()

    def ask() -> None:
        try:
            answer.set_result(source.list_files(client))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    with _explained(source):
        if not wait([answer], DEADLINE_S).done:
            raise TimeoutError(f"no answer in {DEADLINE_S} seconds")
        listing = answer.result()
        if not re.fullmatch(r"[\w-]+", listing.version):
            raise OSError("its answer names no commit")
    return Listing(listing.version, [f for f in listing.files if not _UNSAFE_NAME.search(f)])


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    """Turn the many exceptions of two hubs' HTTP libraries into three that name a fix."""
    try:
        yield
    except ImportError:
        raise  # the library has changed, and the network is not to blame
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # this disk's fault, not the hub's
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "status_code", None)
        kind = type(error).__name__
        log_in = "log in (`hf auth login` or HF_TOKEN; MODELSCOPE_API_TOKEN on ModelScope). "
        log_in += "A mirror gets a token only from AIDEMO_HUB_TOKEN."
        # Hugging Face answers 401 for a repository that does not exist, to hide private ones.
        if status == 404 or kind == "RepositoryNotFoundError":
            raise FileNotFoundError(
                f"{source.repo} (revision {source.revision}) was not found on {source.endpoint}. "
                f"Check the spelling, or the path if you meant a folder. If it is private, {log_in}"
            ) from error
        if status in (401, 403):
            raise PermissionError(
                f"{source.endpoint} refuses access to {source.repo}, which is gated or private. "
                f"Accept its licence on the model's page, then {log_in}"
            ) from error
        reason = (str(error).strip() or kind).splitlines()[0]
        raise ConnectionError(
            f"Cannot get {source.repo} from {source.endpoint}: {reason}\n"
            f"Check the network (on Kaggle, switch Internet on) and run this again: a download "
            f"continues where it stopped. {_OTHER_HUBS}"
        ) from error
