"""A Llama of random weights with a byte for each token: a model to time that needs no download."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

WIDTH, INNER, LAYERS, HEADS, CONTEXT = 512, 1536, 4, 8, 4096
CONTROL = ["<unk>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *(f"pad{n}" for n in range(61))]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_KINDS = {int: (5, "<i"), float: (6, "<f"), str: (8, "")}  # GGUF's number, and struct's letter


def _encoded(value: Any) -> bytes:
    if isinstance(value, list):
        start = struct.pack("<IQ", _KINDS[type(value[0])][0], len(value))
        return start + b"".join(map(_encoded, value))
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack(_KINDS[type(value)][1], value)


def _tensors() -> dict[str, np.ndarray]:
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH)}
    norms = ["output_norm"]
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        shapes |= {f"{block}.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        shapes |= {f"{block}.ffn_{part}": (INNER, WIDTH) for part in ("gate", "up")}
        shapes[f"{block}.ffn_down"] = (WIDTH, INNER)
        norms += [f"{block}.attn_norm", f"{block}.ffn_norm"]
    random = np.random.default_rng(0)
    matrices = {name: random.normal(0, 0.04, shape).astype("<f2") for name, shape in shapes.items()}
    matrices["output"][: len(CONTROL)] = 0  # so that it never chooses to stop
    return matrices | {name: np.ones(WIDTH, "<f4") for name in norms}


def write_gguf(path: Path) -> Path:
    """In F16. It is written by hand so that it needs only what llama-cpp-python itself needs."""
    counts = {
        "llama.context_length": CONTEXT,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": INNER,
        "llama.block_count": LAYERS,
        "llama.attention.head_count": HEADS,
    }
    others: dict[str, Any] = {
        "general.architecture": "llama",
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 61,  # 3 control, 6 a byte
        "tokenizer.chat_template": TEMPLATE,
    }
    tensors = _tensors()
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(counts) + len(others))
    for key, count in counts.items():
        header += _encoded(key) + struct.pack("<II", 4, count)
    for key, value in others.items():
        kind = 9 if isinstance(value, list) else _KINDS[type(value)][0]
        header += _encoded(key) + struct.pack("<I", kind) + _encoded(value)
    offset = 0
    for name, values in tensors.items():
        layout, is_half = f"<I{values.ndim}QIQ", values.dtype == np.float16
        header += _encoded(f"{name}.weight")
        header += struct.pack(layout, values.ndim, *reversed(values.shape), is_half, offset)
        offset += values.nbytes  # each size is a multiple of 32, so none needs padding
    data = b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def write_folder(folder: Path) -> Path:
    """The same shape for transformers, with weights and a tokenizer of its own."""
    import tokenizers
    import transformers

    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ids = {token: index for index, token in enumerate([*CONTROL, *symbols])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(CONTROL)
    roles = {"pad_token": "<unk>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(TOKENS),
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        max_position_embeddings=CONTEXT,
    )
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder)
    return folder
