"""Copies of a real model to break, and weight files that are all header."""

import json
import math
import shutil

from aidemo.checks import check_files
from aidemo.files.folder import read_safetensors
from aidemo.hub.names import transformers_files

WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "U32": 4, "U8": 1, "I64": 8, "BOOL": 1}
LLAMA_3 = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def model_files(source):
    """What `fetch` takes. The user's cache may hold more of the repository beside it."""
    return [source / name for name in transformers_files([f.name for f in source.iterdir()])]


def copy(source, folder):
    """The weights are only linked, so replace that file instead of writing into it."""
    folder.mkdir()
    for file in model_files(source):
        if file.suffix == ".safetensors":
            (folder / file.name).symlink_to(file.resolve())
        else:
            shutil.copyfile(file, folder / file.name)
    return folder


def read(path):
    return json.loads(path.read_bytes())


def edit(path, **changes):
    """Change a JSON file's keys. `...` removes one."""
    content = (read(path) if path.exists() else {}) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if v is not ...}))


def cut(path, size):
    with path.open("rb") as file:
        start = file.read(size)
    path.unlink()
    path.write_bytes(start)


def layout(folder):
    tensors = read_safetensors(folder / "model.safetensors")
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def write_weights(path, tensors):
    """A valid safetensors file of zeros, which takes no room on the disk."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + WIDTHS[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def shard(folder, count=3):
    tensors, weight_map = list(layout(folder).items()), {}
    (folder / "model.safetensors").unlink()
    for n in range(count):
        name, part = f"model-{n + 1:05}-of-{count:05}.safetensors", dict(tensors[n::count])
        write_weights(folder / name, part)
        weight_map |= dict.fromkeys(part, name)
    edit(folder / "model.safetensors.index.json", metadata={}, weight_map=weight_map)


def pack(folder, method, bits=4, group_size=64):
    """Give the linear layers the shapes of GPTQ or AWQ, and leave the config as it is."""
    tensors = {}
    for name, (dtype, shape) in layout(folder).items():
        if not name.endswith("_proj.weight"):
            tensors[name] = dtype, shape
            continue
        (outputs, inputs), module = shape, name.removesuffix(".weight")
        packed = (
            (inputs * bits // 32, outputs) if method == "gptq" else (inputs, outputs * bits // 32)
        )
        tensors[f"{module}.qweight"] = "I32", packed
        tensors[f"{module}.qzeros"] = "I32", (inputs // group_size, outputs * bits // 32)
        tensors[f"{module}.scales"] = "F16", (inputs // group_size, outputs)
    write_weights(folder / "model.safetensors", tensors)


def add_token(folder, text, resize=True):
    """As a fine-tune does, except that config.json keeps its old vocab_size."""
    entry = dict(read(folder / "tokenizer.json")["added_tokens"][0], id=49152, content=text)
    listed = read(folder / "tokenizer.json")["added_tokens"]
    edit(folder / "tokenizer.json", added_tokens=[*listed, entry])
    if resize:
        width = read(folder / "config.json")["hidden_size"]
        bigger = {"model.embed_tokens.weight": ("BF16", (49153, width))}
        write_weights(folder / "model.safetensors", layout(folder) | bigger)


def alarms(path):
    return [finding for finding in check_files(path) if finding.severity != "info"]


def only(path, severity="error"):
    """One fault must give one finding."""
    found = alarms(path)
    assert [finding.severity for finding in found] == [severity], found
    assert found[0].fix
    return found[0]
