"""Reads a transformers folder once: its JSON files, its weights' headers, and what is damaged."""

import codecs
import json
import math
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aidemo.files import damage
from aidemo.files.damage import DamagedError
from aidemo.wording import some

# In the order in which transformers looks for them. It reads only the first that it finds.
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLE_INDEX = "pytorch_model.bin.index.json"
MODEL_FILES = (WEIGHTS, INDEX, "pytorch_model.bin", PICKLE_INDEX)
WEIGHT_FILES = (*MODEL_FILES, "adapter_model.safetensors", "adapter_model.bin")
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in)\.weight$")

LOADED_JSON = re.compile(
    r"(\w*config|tokenizer|vocab|tekken|added_tokens|special_tokens_map|chat_template)\.json"
)
LOADED_OTHER = re.compile(r".*\.(model|tiktoken|spm)|(merges|vocab)\.txt|chat_template\.jinja")
REQUIRED_KEY = {INDEX: "weight_map", PICKLE_INDEX: "weight_map", "tokenizer.json": "model"}
WHOLE_NUMBERS = ("vocab_size", "hidden_size", "num_hidden_layers", "eos_token_id", "pad_token_id")
MAX_OTHER_JSON_BYTES = 5_000_000  # a larger one is a data set or a training log
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_WIDTHS = {"F32": 4, "I32": 4, "F16": 2, "BF16": 2, "I64": 8, "I8": 1, "U8": 1}


@dataclass(frozen=True)
class StoredTensor:
    file: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int = 0


@dataclass
class Folder:
    path: Path
    names: set[str]
    json: dict[str, dict[str, Any]] = field(default_factory=dict)
    weight_files: list[str] = field(default_factory=list)  # with the index, if there is one
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # empty unless all were read
    damaged: dict[str, str] = field(default_factory=dict)  # each such file, and what is wrong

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

    @property
    def spare_json(self) -> set[str]:
        """The JSON files that transformers never reads."""
        others = self.names - set(WEIGHT_FILES)
        return {n for n in others if n.endswith(".json") and not LOADED_JSON.fullmatch(n)}

    @property
    def quantization(self) -> dict[str, Any]:
        """What the config declares. transformers reads the method's name in any case."""
        configs = (self.config, self.text_config)
        found = next((q for c in configs if (q := table(c.get("quantization_config")))), {})
        return {key: str(v).lower() if key == "quant_method" else v for key, v in found.items()}

    @property
    def is_gptq_or_awq(self) -> bool:
        return self.quantization.get("quant_method") in ("gptq", "awq")

    @property
    def embedding_rows(self) -> int:
        """How many token ids the weights have a vector for; 0 when unknown."""
        tables = [t for name, t in self.tensors.items() if EMBEDDING.search(name) and t.shape]
        return tables[0].shape[0] if len(tables) == 1 else 0


def table(value: Any) -> dict[str, Any]:
    """A JSON value that should be an object. Files hold anything, and a check must not crash."""
    return value if isinstance(value, dict) else {}


def number(value: Any) -> int:
    """A JSON value that should be a count; 0 when it is absent or something else."""
    return value if isinstance(value, int) and value > 0 else 0


def read_folder(path: Path) -> Folder:
    """Hidden files, such as macOS's "._*", are skipped."""
    names = {file.name for file in path.iterdir() if file.match("[!.]*") and not file.is_dir()}
    folder = Folder(path, names)
    loaded = {name for name in names if LOADED_JSON.fullmatch(name) or LOADED_OTHER.fullmatch(name)}
    for name in sorted(loaded | folder.spare_json):
        _read_file(folder, name)
    _read_weights(folder)
    return folder


def _read_file(folder: Folder, name: str) -> None:
    """Note what one file holds, or what is wrong with it."""
    path = folder.path / name
    try:
        damage.check_start(path)
        if name.endswith(".safetensors"):
            folder.tensors |= read_safetensors(path)
        elif LOADED_JSON.fullmatch(name) or name in REQUIRED_KEY:
            _read_json(folder, name)
        elif name.endswith(".json") and path.stat().st_size < MAX_OTHER_JSON_BYTES:
            damage.parse_json(path.read_bytes())
        elif name.endswith((".bin", ".pt", ".pth")):  # Unpickling it would run code.
            with path.open("rb") as file:
                if file.read(2) == b"PK" and not zipfile.is_zipfile(file):
                    raise DamagedError(f"It is a zip archive that lacks its index. {damage.CUT}")
    except (DamagedError, OSError) as error:
        folder.damaged[name] = str(error)


def _read_json(folder: Folder, name: str) -> None:
    data = damage.read_bytes(folder.path / name)
    content = damage.parse_json(data)
    required = REQUIRED_KEY.get(name)
    if not isinstance(content, dict) or (required and not table(content.get(required))):
        cause = f"It is JSON, but not what {name} should hold: it starts with {data[:60]!r}."
        raise DamagedError(f"{cause} Unsure: a server's error may have been saved in its place.")
    counts = WHOLE_NUMBERS if name in ("config.json", "generation_config.json") else ()
    mistyped = [key for key in counts if type(content.get(key)) in (str, float)]
    folder.json[name] = content  # kept in any case, so that a repair loses no edit
    if mistyped:
        values = some(f"{key} is {content.pop(key)!r}" for key in mistyped)
        raise DamagedError(f"{values}. Write whole numbers, with no quotes or point.")
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        cause = "It starts with a byte order mark, which transformers refuses."
        raise DamagedError(f"{cause} Windows editors add one. Save it as plain UTF-8.")


def _read_weights(folder: Folder) -> None:
    first = next((name for name in WEIGHT_FILES if name in folder.names), "")
    # Without a usable index the shards are still read, so that a repair can write a new one.
    files = sorted(name for name in folder.names if name.endswith(".safetensors"))
    if first.endswith(".json"):
        _read_file(folder, first)
        if first in folder.json:
            files = sorted({str(name) for name in folder.json[first]["weight_map"].values()})
            folder.weight_files.append(first)
    elif first:
        files = [first]
    folder.weight_files += files
    if missing := sorted(set(files) - folder.names) or missing_shards(files):
        message = f"Shards are missing: {some(missing)}. A download or a copy did not finish."
        folder.damaged[missing[0]] = message
    for name in sorted(set(files) & folder.names):
        _read_file(folder, name)
    if missing or folder.damaged.keys() & set(files):
        folder.tensors = {}  # or the lost tensors would be reported again, as a second fault


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Its header: 8 bytes of length, then JSON. The tensors' bytes follow it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if size > 8 and (start[8:] != b"{" or length > MAX_HEADER_BYTES):
            raise DamagedError(f"It starts with {start!r}, so it is not a safetensors file.")
        damage.check_size(size, 8 + length)
        file.seek(8)
        text = file.read(length)
    tensors, promised = {}, 8 + length
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            begin, end = (int(n) for n in entry["data_offsets"])
            dtype, shape = str(entry["dtype"]), tuple(int(n) for n in entry["shape"])
            if dtype in _WIDTHS and math.prod(shape) * _WIDTHS[dtype] != end - begin:
                raise ValueError(f"the size of {name} does not fit its shape")
            tensors[name] = StoredTensor(path.name, dtype, shape, end - begin)
            promised = max(promised, 8 + length + end)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DamagedError(f"Its safetensors header is corrupt ({error}).") from error
    damage.check_size(size, promised)
    if size > promised:
        evidence = f"It has {size - promised:,} bytes more than its header describes."
        raise DamagedError(f"{evidence} Unsure: a resumed download may have appended a part twice.")
    return tensors


def missing_shards(names: list[str]) -> list[str]:
    """The gaps in a series such as model-00001-of-00003.safetensors."""
    found = re.fullmatch(r"(.*)-\d{5}-of-(0\d{4})(\.\w+)", names[0]) if names else None
    if not found or len(names) >= int(found[2]):  # some publishers count from 0
        return []
    series = (f"{found[1]}-{n:05}-of-{found[2]}{found[3]}" for n in range(1, int(found[2]) + 1))
    return [name for name in series if name not in names]


def sees(path: Path) -> bool:
    """Whether this is the folder of a vision model."""
    config = path / "config.json"
    return config.is_file() and b'"vision_config"' in config.read_bytes()


def model_root(path: Path) -> Path:
    """A GGUF file is a model. Any other file of a model stands for its folder."""
    return path.parent if path.suffix in (".safetensors", ".json") and path.is_file() else path
