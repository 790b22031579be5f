"""What a model name means, and which of a repository's files it asks for. Touches no network."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from aidemo.files.gguf import SHARD, shard_names
from aidemo.wording import some

_REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.I | re.ASCII)
_URL_PATH = re.compile(
    r"/(?:models/)?(?P<repo>[^/]+/[^/]+)"
    r"(?:/(?:blob|resolve|tree|file/view)/(?P<revision>[^/]+)(?P<file>/.+)?|/files|/summary)?"
)
_REVISION = re.compile(r"(\w[\w./+@=-]*)?")  # it becomes a path in the cache
# The type in a file's name, however it is punctuated: Q4_K_M, q4-k-m, UD-IQ2_XXS, fp16.
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD[-_])?"
    r"(?:[IT]?Q\d(?:[-_]?(?:NL|XXS|XS|XL|[KSML\d]))*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![a-z0-9])",
    re.I,
)
_SAME_TYPE = {"Q3K": "Q3KM", "Q4K": "Q4KM", "Q5K": "Q5KM", "MXFP4": "MXFP4MOE"}
# Best first. Mistral ships its weights twice, and many older repositories ship a .bin copy.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors", "adapter_model.bin")
_SMALL_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py")


@dataclass(frozen=True)
class ModelName:
    """Either `path`, or `repo` on a hub."""

    path: Path | None = None
    repo: str = ""
    quant: str = ""
    file: str = ""
    revision: str = ""  # empty for the hub's main branch
    site: str = ""  # where a pasted URL points

    def __str__(self) -> str:
        """A clean spelling, which `parse` reads as the same model from any working folder."""
        text = str(self.path.absolute()) if self.path else f"{self.repo}/{self.file}"
        if self.site:
            revision = quote(self.revision or "main", safe="")
            text = f"{self.site}/{self.repo}/tree/{revision}/{quote(self.file)}"
        return text.removesuffix("/") + (f":{self.quant}" if self.quant else "")


def parse(model: str | os.PathLike[str]) -> ModelName:
    """Something that exists on this disk wins over a repository of the same name."""
    text = os.fspath(model)
    if os.path.exists(path := os.path.expanduser(text)):
        return ModelName(path=Path(path))
    # Pasted names bring spaces, Windows' "Copy as path" quotes, and a Chinese keyboard's colon.
    text = text.strip().strip("\"'").replace("\N{FULLWIDTH COLON}", ":")
    match = re.fullmatch(r"(.+):([\w-]+)", text)
    text, quant = match.groups() if match else (text, "")
    if os.path.exists(path := os.path.expanduser(text)):
        return ModelName(path=Path(path), quant=quant)
    if text.startswith(("https://", "http://")):
        return _parse_url(text, quant)
    match = _REPO.fullmatch(text)
    mistyped_file = text.lower().endswith(".gguf") and os.path.isdir(text.split("/")[0])
    if not match or mistyped_file or not isinstance(model, str):
        forms = "a local path, owner/repo, owner/repo:QUANT, owner/repo/file.gguf or a hub's page"
        raise FileNotFoundError(f"There is no file or folder {text!r}. A model is {forms}.")
    return ModelName(repo=match[1], quant=quant, file=match[2] or "")


def _parse_url(text: str, quant: str) -> ModelName:
    url = urlsplit(text)
    page = _URL_PATH.fullmatch(url.path.rstrip("/"))
    file = unquote(page["file"] or "") if page else ""
    # The page of config.json or of a folder stands for the whole repository.
    match = page and _REPO.fullmatch(page["repo"] + (file if is_gguf(file) else ""))
    if not page or not match:
        fix = "Give its page on a hub, or owner/repo. For a server, use aidemo.connect(url)."
        raise ValueError(f"{text} is not the address of a model or of one of its files. {fix}")
    if ".." in (revision := unquote(page["revision"] or "")) or not _REVISION.fullmatch(revision):
        raise ValueError(f"{revision!r} in {text} is not the name of a branch or a commit.")
    revision = "" if revision in ("main", "master") else revision
    site = f"{url.scheme}://{url.netloc}"
    return ModelName(repo=match[1], quant=quant, file=match[2] or "", revision=revision, site=site)


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def spelling(quant: str) -> str:
    """One form for all the ways to write a type: Q4_K_M, q4-k-m and Q4_K give "Q4KM"."""
    plain = re.sub(r"^(B?)FP", r"\1F", re.sub("[-_]", "", quant.upper()))
    return _SAME_TYPE.get(plain, plain)


def require_type(file: str, quant: str) -> None:
    if not with_type([file], quant):
        fix = f"Leave :{quant} out, or put it after a repository or a safetensors folder."
        raise ValueError(f"{file} is a finished file, so :{quant} cannot apply to it. {fix}")


def choose(name: ModelName, files: list[str]) -> list[str]:
    """The files that `name` needs: GGUF shards and any projector, or a transformers model."""
    where = name.repo or str(name.path)
    models, originals = _gguf_models(files), transformers_files(files)
    if name.file:
        matches = [name.file] if name.file in files else []
    elif name.quant:
        matches = with_type(models, name.quant)
    else:
        matches = [] if originals else models
    if len(matches) == 1:
        wanted = shard_names(matches[0])
        if missing := sorted(set(wanted) - set(files)):
            raise FileNotFoundError(f"{where} lacks part of this model: {some(missing, 5)}.")
        return wanted + projector_of(wanted[0], files)
    if matches:
        raise ValueError(f"{where} has several models. Choose one:\n{_menu(where, matches)}")
    if originals and not name.file:
        return originals
    asked = name.file or (name.quant if models else "GGUF or safetensors weights")
    fix = "Check the name; `aidemo doctor` can examine a folder."
    advice = f"It has:\n{_menu(where, models)}" if models else fix
    raise FileNotFoundError(f"{where} has no {asked}. {advice}")


def transformers_files(files: list[str]) -> list[str]:
    """One copy of the weights and the small files beside them: no ONNX, no training state."""
    top = [file for file in files if "/" not in file]
    for pattern in _WEIGHTS:
        if weights := [file for file in top if fnmatch(file, pattern)]:
            templates = [file for file in files if file.startswith("additional_chat_templates/")]
            return [file for file in top if file.endswith(_SMALL_FILES)] + templates + weights
    return []


def _gguf_models(files: list[str]) -> list[str]:
    """One file for each model. Projectors, drafters and importance matrices are not models."""
    models: dict[str, str] = {}
    # Some publishers offer a model both whole and in shards. The shorter name is the whole one.
    for file in sorted(files, key=lambda file: (len(file), file)):
        matrix = "imatrix" in file.lower() and not type_of(file)
        if is_gguf(file) and not re.search("mmproj|(^|/)mtp[-/]", file.lower()) and not matrix:
            models.setdefault(_stem(file), file)
    return sorted(models.values())


def projector_of(model: str, files: list[str]) -> list[str]:
    """The file that lets this model see, in a list of one or none. A wrong one would mislead it."""
    for folder in Path(model).parents:  # the nearest first
        inside = [file for file in files if is_gguf(file) and Path(file).is_relative_to(folder)]
        here = [file for file in inside if Path(file).parent == folder and "mmproj" in file.lower()]
        found = [file for file in here if _family(file) and _family(file) == _family(model)]
        if not found and len(set(map(_family, _gguf_models(inside)))) == 1:
            found = [file for file in here if not _family(file)]  # just mmproj-F16.gguf
        if found:
            return [min(found, key=lambda f: (type_of(f) != "Q8_0", type_of(f) != "F16", f))]
    return []


def projector_beside(model: Path) -> Path | None:
    """Looks above the model's folder only inside a download, or from a folder named for a type."""
    model = model.absolute()
    own = model.parents[1] if _QUANT.search(model.parent.name) else model.parent
    top = next((up for up in model.parents if up.parent.match("models--*/snapshots")), own)
    name = model.relative_to(top)
    paths = [path for depth in range(len(name.parts)) for path in top.glob("*/" * depth + "[!.]*")]
    found = projector_of(name.as_posix(), [path.relative_to(top).as_posix() for path in paths])
    return top / found[0] if found else None


def _family(file: str) -> str:
    """A model's name without its type, its punctuation and its publisher's marks."""
    words = re.split(r"[\W_]+", _QUANT.sub("", _stem(Path(file).name)).lower())
    return " ".join(word for word in words if word not in ("", "mmproj", "model", "i1", "imat"))


def _stem(file: str) -> str:
    return match["stem"] if (match := SHARD.fullmatch(file)) else file[: -len(".gguf")]


def type_of(file: str) -> str:
    # The last one, because of names such as "model-bf16-Q4_0".
    return ["", *_QUANT.findall(_stem(file))][-1].upper()


def with_type(models: list[str], quant: str) -> list[str]:
    """The GGUF files whose names say that they are of this type."""
    for wanted in (spelling(quant), spelling(f"UD-{quant}")):  # Unsloth's mark is optional
        if matches := [file for file in models if spelling(type_of(file)) == wanted]:
            return matches
    return []


def _menu(where: str, models: list[str]) -> str:
    """A name to paste for each model: the short one, unless two models would share it."""
    short = [f for f in models if type_of(f) and with_type(models, type_of(f)) == [f]]
    return "\n".join(f"  {where}:{type_of(f)}" if f in short else f"  {where}/{f}" for f in models)
