"""Reads a transformers folder once: its JSON files, its weights' headers, and what is damaged.

The checks in the other modules are functions of the `Folder` made here.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aidemo.files import conversions
from aidemo.files.checks import damage
from aidemo.files.checks.finding import Finding, Severity, quote, repair_fix, some
from aidemo.files.names import missing_shards
from aidemo.files.sources import origin

# In the order in which transformers looks for them. It reads only the first that it finds.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
LOADED_JSON = re.compile(
    r"(\w*config|tokenizer|vocab|tekken|added_tokens|special_tokens_map|chat_template)\.json"
)
LOADED_OTHER = re.compile(r".*\.(model|tiktoken|spm)|(merges|vocab)\.txt|chat_template\.jinja")
WHOLE_NUMBERS = ("vocab_size", "hidden_size", "num_hidden_layers", "eos_token_id", "pad_token_id")
MAX_OTHER_JSON_BYTES = 5_000_000  # a larger one is a data set or a training log


@dataclass
class Folder:
    path: Path
    names: set[str]
    json: dict[str, dict[str, Any]] = field(default_factory=dict)
    weight_files: list[str] = field(default_factory=list)  # with the index, if there is one
    tensors: dict[str, damage.Tensor] = field(default_factory=dict)  # empty unless all were read
    damaged: list[Finding] = field(default_factory=list)

    @property
    def config(self) -> dict[str, Any]:
        return self.json.get("config.json", {})

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which vision and audio models keep one level down."""
        keys = ("text_config", "llm_config", "language_config")
        return next((self.config[k] for k in keys if table(self.config.get(k))), self.config)

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.json.get("tokenizer_config.json", {})

    @property
    def is_language_model(self) -> bool:
        """Whether it continues a text, unlike an encoder or a vision or audio model."""
        return bool(re.search("ForCausalLM|LMHeadModel", str(self.config.get("architectures"))))

    def is_damaged(self, *names: str) -> bool:
        return any(finding.file in names for finding in self.damaged)

    def finding(self, severity: Severity, file: str, message: str) -> Finding:
        """A finding that the base model's files can cure."""
        return Finding(severity, file, message, repair_fix(self.path))


def table(value: Any) -> dict[str, Any]:
    """A JSON value that should be an object. Files hold anything, and a check must not crash."""
    return value if isinstance(value, dict) else {}


def number(value: Any) -> int:
    """A JSON value that should be a count; 0 when it is absent or something else."""
    return value if isinstance(value, int) and value > 0 else 0


def download_fix(path: Path) -> str:
    """How to get a damaged file anew. A publisher's own copy can be the bad one."""
    if source := conversions.source_of(path):
        return (
            "aidemo converted this file. Delete it, and have it made again:\n"
            f"rm -f {quote(path)} && aidemo doctor {quote(source)} --run"
        )
    if name := origin(path):
        return (
            "Get the publisher's latest copy; AIDEMO_HUB=modelscope tries another hub's:\n"
            f"aidemo doctor {quote(str(name))} --update"
        )
    return (
        "Copy, save or convert it again. If it came from a hub:\n"
        f"hf download OWNER/REPO {quote(path.name)} --force-download "
        f"--local-dir {quote(path.parent)}"
    )


def hub_name(folder: Path) -> str:
    """The repository, for a folder in a hub's cache."""
    return name.repo if (name := origin(folder / "config.json")) else ""


def read_folder(path: Path) -> Folder:
    # Hidden files include the "._config.json" that macOS adds to archives.
    names = {f.name for f in path.iterdir() if not f.name.startswith(".") and not f.is_dir()}
    folder = Folder(path, names)
    for name in sorted(names):
        if LOADED_JSON.fullmatch(name):
            with _noting_damage(folder, name):
                _read_json(folder, name)
        elif LOADED_OTHER.fullmatch(name):
            with _noting_damage(folder, name):
                damage.check_start(path / name)
        elif name.endswith(".json") and name not in WEIGHT_FILES:
            with _noting_damage(folder, name, "info"):
                damage.check_start(path / name)
                if (path / name).stat().st_size < MAX_OTHER_JSON_BYTES:
                    damage.parse_json((path / name).read_bytes())
    _read_weights(folder)
    return folder


@contextmanager
def _noting_damage(folder: Folder, name: str, severity: Severity = "error") -> Iterator[None]:
    try:
        yield
    except (damage.DamagedError, OSError) as error:
        message, fix = str(error), download_fix(folder.path / name)
        if severity == "info":
            message += " transformers does not read this file."
        elif not name.endswith((".safetensors", ".bin")) and not hub_name(folder.path):
            fix = repair_fix(folder.path)
        folder.damaged.append(Finding(severity, name, message, fix))


def _read_json(folder: Folder, name: str) -> None:
    data = damage.read_bytes(folder.path / name)
    content = damage.parse_json(data)
    required = "weight_map" if name in WEIGHT_FILES else "model" if name == "tokenizer.json" else ""
    if not isinstance(content, dict) or (required and not table(content.get(required))):
        raise damage.DamagedError(
            f"It is JSON, but not what {name} should hold: it starts with {data[:60]!r}. "
            "Unsure: a server's error message may have been saved in its place."
        )
    counts = WHOLE_NUMBERS if name in ("config.json", "generation_config.json") else ()
    mistyped = [
        f"{k} is {content.pop(k)!r}" for k in counts if type(content.get(k)) in (str, float)
    ]
    folder.json[name] = content  # kept in any case, so that a repair loses no edit
    if mistyped:
        raise damage.DamagedError(
            f"{some(mistyped)}. Write whole numbers, with no quotes or point."
        )
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise damage.DamagedError(
            "It starts with a byte order mark, which Windows editors add and transformers "
            "refuses. It must be saved as plain UTF-8."
        )


def _read_weights(folder: Folder) -> None:
    first = next((name for name in WEIGHT_FILES if name in folder.names), "")
    # Without a usable index the shards are still read, so that a repair can write a new one.
    files = sorted(name for name in folder.names if name.endswith(".safetensors"))
    if first.endswith(".json"):
        with _noting_damage(folder, first):
            _read_json(folder, first)
        if first in folder.json:
            files = sorted({str(name) for name in folder.json[first]["weight_map"].values()})
            folder.weight_files.append(first)
    elif first:
        files = [first]
    folder.weight_files += files
    if missing := sorted(set(files) - folder.names) or missing_shards(files):
        message = f"Shards are missing: {some(missing)}. A download or a copy did not finish."
        fix = download_fix(folder.path / Path(missing[0]).name)
        folder.damaged.append(Finding("error", missing[0], message, fix))
    for name in sorted(set(files) & folder.names):
        with _noting_damage(folder, name):
            if name.endswith(".safetensors"):
                folder.tensors |= damage.read_safetensors(folder.path / name)
            else:
                damage.check_pickle(folder.path / name)
    if missing or folder.is_damaged(*files):
        folder.tensors = {}  # or the lost tensors would be reported again, as a second fault
