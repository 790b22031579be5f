"""How much memory a GGUF model will take, and what fits: arithmetic on its header alone."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from aidemo.files.gguf import TENSOR_TYPES, Header

CONTEXTS = (8192, 4096, 2048)  # tried in turn
CUDA_BYTES = 512 * 2**20  # allowed for the CUDA runtime's own memory on each GPU
MAX_LAYERS = 4096  # far above any real model, in case a header is damaged
_F16 = 1  # the type of the cache, unless type_k and type_v choose another


@dataclass(frozen=True)
class Memory:
    n_ctx: int
    layer_weights: list[int]  # each block, then the output layer
    layer_caches: list[int]
    weights: int
    buffers: int  # an allowance, unlike the others
    embeddings: int  # the input table, which always stays in RAM

    @property
    def kv_cache(self) -> int:
        return sum(self.layer_caches)

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.buffers

    def split(self, n_gpu_layers: int) -> tuple[int, int]:
        """Bytes in RAM and on the GPU. llama.cpp offloads from the output layer backwards."""
        if n_gpu_layers == 0:
            return self.total, 0
        layers = [w + c for w, c in zip(self.layer_weights, self.layer_caches, strict=True)]
        first = 0 if n_gpu_layers < 0 else max(len(layers) - n_gpu_layers, 0)
        return self.embeddings + sum(layers[:first]), sum(layers[first:]) + self.buffers


@dataclass(frozen=True)
class MemoryPlan:
    n_ctx: int
    n_gpu_layers: int  # -1 is all of them
    memory: Memory
    short: bool  # less context or fewer layers than wanted, or it does not fit at all


def predict(header: Header, n_ctx: int, **options: Any) -> Memory:
    """Memory for `Llama(n_ctx=n_ctx, **options)`. Flash attention is on unless they say not."""
    if not isinstance(n_ctx, int) or n_ctx < 0:
        raise ValueError(f"n_ctx is a number of tokens, and cannot be {n_ctx!r}.")
    n_ctx = n_ctx or trained_context(header)  # as llama.cpp reads 0
    cells = n_ctx + -n_ctx % 256  # llama.cpp rounds the cache up
    blocks = min(_count(header, "block_count"), MAX_LAYERS)
    # Layers that predict further tokens are in the file, at its end, but are not loaded.
    used = range(blocks - min(_count(header, "nextn_predict_layers"), blocks))
    unused = [0] * (blocks - len(used))
    sizes: Counter[str] = Counter()
    for tensor in header.tensors:
        block = re.match(r"blk\.\d+", tensor.name)
        sizes[block[0] if block else "input" if "embd" in tensor.name else "output"] += tensor.bytes
    weights = [sizes[f"blk.{layer}"] for layer in used]
    # A model with no output table uses its input table twice, and a GPU gets its own copy.
    by_name = {tensor.name: tensor.bytes for tensor in header.tensors}
    copy = 0 if "output.weight" in by_name else by_name.get("token_embd.weight", 0)
    return Memory(
        n_ctx=n_ctx,
        layer_weights=[*weights, *unused, sizes["output"] + copy],
        layer_caches=[*_caches(header, used, cells, options), *unused, 0],
        weights=sizes["input"] + sum(weights) + sizes["output"],
        buffers=_buffers(header, cells, options),
        embeddings=sizes["input"],
    )


def plan(header: Header, free_ram: int, free_gpu: int | None, **options: Any) -> MemoryPlan:
    """Fill in whichever of `n_ctx` and `n_gpu_layers` the options lack.

    `free_gpu` is None if no GPU has memory of its own. Context is given up before layers,
    because one layer on the CPU slows every token.
    """
    contexts = [min(n_ctx, trained_context(header)) for n_ctx in CONTEXTS]
    if "n_ctx" in options:
        contexts = [options.pop("n_ctx")]
    wanted = options.get("n_gpu_layers", 0 if free_gpu is None else -1)
    choices = [(predict(header, n_ctx, **options), wanted) for n_ctx in contexts]
    if free_gpu is not None and "n_gpu_layers" not in options:
        smallest = choices[-1][0]
        choices += [(smallest, layers) for layers in reversed(range(len(smallest.layer_weights)))]

    def excess(choice: tuple[Memory, int]) -> tuple[int, int]:
        in_ram, on_gpu = choice[0].split(0 if free_gpu is None else choice[1])
        return max(on_gpu - (free_gpu or 0), 0), max(in_ram - free_ram, 0)

    # The first that fits, or else the nearest. Too little GPU memory is fatal, so it counts first.
    memory, layers = min(choices, key=excess)
    return MemoryPlan(memory.n_ctx, layers, memory, short=any(excess(choices[0])))


def trained_context(header: Header) -> int:
    return _count(header, "context_length") or CONTEXTS[-1]


def _count(header: Header, key: str, layer: int = 0) -> int:
    """A setting that may be one number or one for each layer; 0 if there is none."""
    value = header.setting(key, 0)
    if isinstance(value, list):
        value = value[layer] if layer < len(value) else 0
    return max(int(value), 0) if isinstance(value, int) else 0


def _caches(header: Header, layers: range, cells: int, options: dict[str, Any]) -> list[int]:
    """An attention layer keeps a key and a value for every token. Other kinds keep one state."""
    keys = [_row(header, layer, "key", options.get("type_k", _F16)) for layer in layers]
    values = [_row(header, layer, "value", options.get("type_v", _F16)) for layer in layers]
    if _count(header, "attention.key_length_mla"):  # DeepSeek rebuilds values from the keys
        values = [0] * len(layers)
    if not options.get("flash_attn", True):  # every layer then gets the widest row
        values = [max(values, default=0)] * len(layers)
    # A Mamba-like layer keeps a state and its recent inputs, however long the context.
    inner, state = _count(header, "ssm.inner_size"), _count(header, "ssm.state_size")
    recent = max(_count(header, "ssm.conv_kernel") - 1, 0)
    fixed = 4 * (inner * state + recent * (inner + 2 * _count(header, "ssm.group_count") * state))
    caches = [cells * (k + v) if k else fixed for k, v in zip(keys, values, strict=True)]
    # The last layers of some models read an earlier layer's cache.
    own = len(layers) - _count(header, "attention.shared_kv_layers")
    return [cache if layer < own else 0 for layer, cache in enumerate(caches)]


def _row(header: Header, layer: int, part: str, tensor_type: int) -> int:
    """Bytes of one token's key or value in one layer; 0 if the layer has no attention."""
    interval = _count(header, "full_attention_interval") or 1
    if (layer + 1) % interval or _count(header, "attention.recurrent_layers", layer):
        return 0
    heads = kv_heads = _count(header, "attention.head_count", layer)
    if header.setting("attention.head_count_kv") is not None:
        kv_heads = _count(header, "attention.head_count_kv", layer)
    width = _count(header, f"attention.{part}_length")
    if _count(header, "attention.sliding_window_pattern", layer):
        width = _count(header, f"attention.{part}_length_swa") or width
    width = width or _count(header, "embedding_length") // max(heads, 1)
    _, block_weights, block_bytes = TENSOR_TYPES.get(tensor_type, TENSOR_TYPES[_F16])
    return kv_heads * width * block_bytes // block_weights


def _buffers(header: Header, cells: int, options: dict[str, Any]) -> int:
    """Room for one batch of float32 activations: the logits, or a layer's work if that is more."""
    batch = min(options.get("n_batch", 512), options.get("n_ubatch", 512), cells)
    tables = [tensor for tensor in header.tensors if tensor.name == "token_embd.weight"]
    width = _count(header, "embedding_length")
    vocabulary = sum(table.weights for table in tables) // max(width, 1)
    work = max(vocabulary, 3 * _count(header, "feed_forward_length"))
    # Without flash attention, every head's scores against the whole context exist at once.
    heads = 0 if options.get("flash_attn", True) else _count(header, "attention.head_count")
    # With logits_all, `Llama.scores` keeps a row for every position. Otherwise it stays untouched.
    kept = cells * vocabulary if options.get("logits_all") else 0
    return 4 * (batch * (4 * width + work + cells * (1 + heads)) + kept)
