"""Small models to quantize: the real model's first layer, and a GGUF of random numbers."""

import json
import shutil

import numpy as np

from tests.checks.models import model_files


def first_layer(source, out):
    """A copy of a real model with only its first layer."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    out.mkdir()
    for file in source.glob("*.json"):
        shutil.copyfile(file, out / file.name)
    edit_json(out / "config.json", num_hidden_layers=1)
    with safe_open(source / "model.safetensors", "pt") as file:
        names = [n for n in list(file.keys()) if ".layers." not in n or ".layers.0." in n]
        tensors = {name: file.get_tensor(name) for name in names}
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return out


def linked(source, out):
    """A folder whose JSON files may be edited."""
    out.mkdir()
    for file in model_files(source):
        if file.suffix == ".json":
            shutil.copyfile(file, out / file.name)
        else:
            (out / file.name).symlink_to(file)
    return out


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def random_gguf(path, width):
    """A one-layer Llama with 32 tokens and no tokenizer."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(width)
    writer.add_head_count(width // 32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(32)
    writer.add_tokenizer_model("none")
    random = np.random.default_rng(0)
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name, rows in [("token_embd", 32), *((f"blk.0.{name}", width) for name in matrices)]:
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.05, (rows, width)).astype("float16"))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
