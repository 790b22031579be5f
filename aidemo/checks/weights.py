"""Checks that the weights are there, and that they are the ones that config.json describes.

transformers fills a weight that it does not find with random numbers and carries on, so these
faults end in nonsense more often than in an exception.
"""

import re
from collections.abc import Iterator
from typing import Any

from aidemo.checks.finding import BASE, Finding, download_fix, quote, repairable
from aidemo.files.folder import INDEX, MODEL_FILES, WEIGHT_FILES, WEIGHTS, Folder, number, table
from aidemo.files.safetensors import StoredTensor
from aidemo.wording import some

LAYER = re.compile(r"(?:model\.|transformer\.|gpt_neox\.)?(?:layers|h)\.(\d{1,5})\.")
WRAPPERS = {
    "_orig_mod.": "torch.compile",
    "module.": "DistributedDataParallel",
    "base_model.model.": "an unmerged PEFT model",
}
# For these types every tensor is known from the config. `--run` covers all the others.
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma", "gemma2", "gemma3_text")
RANDOM = "transformers fills what is missing with random numbers, so the model talks nonsense."
SAVE_AGAIN = 'Save the whole model again, where it was trained: model.save_pretrained("new-folder")'


def check_adapter(folder: Folder) -> Finding:
    base = folder.json.get("adapter_config.json", {}).get("base_model_name_or_path") or BASE
    merge = (
        "import peft, transformers; "
        f"base = transformers.AutoModelForCausalLM.from_pretrained({base!r}); "
        f"model = peft.PeftModel.from_pretrained(base, {str(folder.path)!r}); "
        "model.merge_and_unload().save_pretrained('merged')"
    )
    message = f"This is an adapter without its base model, {base}. It holds only the changes "
    message += "that training made, and cannot run alone."
    fix = "Merge it into its base, then add the base's other files:\npip install peft\n"
    fix += f"python -c {quote(merge)}\n"
    fix += f"aidemo repair merged --base {quote(str(base))} --out complete"
    return Finding("error", "adapter_config.json", message, fix)


def is_adapter(folder: Folder) -> bool:
    return "adapter_config.json" in folder.names and not folder.names & set(MODEL_FILES)


def check_weights(folder: Folder) -> Iterator[Finding]:
    if not folder.weight_files:
        message = "There are no weights: no .safetensors, pytorch_model.bin or .gguf file."
        yield Finding("error", WEIGHTS, message, download_fix(folder.path / WEIGHTS))
    elif folder.tensors and not folder.names & set(WEIGHT_FILES):
        message = f"The weights are in {some(folder.weight_files)}, but transformers looks only for"
        message += " model.safetensors or this index of shards, and neither is here."
        yield repairable(folder, INDEX, message)
    yield from check_fit(folder)


def check_fit(folder: Folder) -> list[Finding]:
    """Weights against config. Only the most telling fault is given: the others follow from it."""
    if not folder.tensors or not folder.config:
        return []
    checks = (_wrapped, _vocabulary_size, _layer_count, _every_tensor, _promised_by_index)
    return next(([finding] for check in checks if (finding := check(folder))), [])


def _wrapped(folder: Folder) -> Finding | None:
    for prefix, wrapper in WRAPPERS.items():
        if all(name.startswith(prefix) for name in folder.tensors):
            message = f"Every tensor's name starts with {prefix!r}: it was saved from inside "
            message += f"{wrapper}, and no name matches the model's. {RANDOM}"
            fix = "Unwrap it (model._orig_mod, model.module or model.merge_and_unload())."
            return Finding("error", folder.weight_files[0], message, f"{fix} {SAVE_AGAIN}")
    return None


def _vocabulary_size(folder: Folder) -> Finding | None:
    rows, declared = folder.embedding_rows, number(folder.config.get("vocab_size"))
    # Repository code may add rows of its own, and so do these two families.
    model_type = str(folder.config.get("model_type"))
    pads = "auto_map" in folder.config or model_type.startswith(("mllama", "moshi"))
    if pads or not (folder.is_language_model and rows and declared) or rows == declared:
        return None
    message = f"vocab_size is {declared:,}, but the embedding has {rows:,} rows. Tokens were added "
    message += "in training and the old config was kept, or the config is another model's."
    return repairable(folder, "config.json", message)


def _layer_count(folder: Folder) -> Finding | None:
    config = folder.config
    declared = number(config.get("num_hidden_layers") or config.get("n_layer"))
    present = {int(found[1]) for name in folder.tensors if (found := LAYER.match(name))}
    if not (folder.is_language_model and declared and present):
        return None
    evidence = f"It declares {declared:,} layers, but the weights hold {len(present)}."
    known = config.get("model_type") in LLAMA_LIKE
    if not known and declared > len(present) and declared % len(present) == 0:
        message = f"{evidence} Unsure: some architectures count or use each stored layer twice."
        return Finding("info", "config.json", message, f"aidemo doctor {quote(folder.path)} --run")
    if len(present) < declared:
        return repairable(folder, "config.json", f"{evidence} {RANDOM}")
    # Elsewhere, extra layers can be a head that predicts further tokens.
    if len(present) > declared and known:
        return repairable(folder, "config.json", f"{evidence} The rest would be ignored.")
    return None


def _every_tensor(folder: Folder) -> Finding | None:
    config = folder.config
    if config.get("model_type") not in LLAMA_LIKE or "auto_map" in config:
        return None
    tensors = {name.removeprefix("model."): tensor for name, tensor in folder.tensors.items()}
    expected = llama_shapes(config, with_head=folder.is_language_model)
    if "embed_tokens.weight" not in tensors and "lm_head" not in expected:
        tensors["embed_tokens.weight"] = tensors.get("lm_head.weight", StoredTensor("", "", ()))
    wrong = [
        f"{module} is {list(tensor.shape)} where the config implies {list(shape)}"
        for module, shape in expected.items()
        if (tensor := tensors.get(f"{module}.weight"))
        and tensor.dtype in ("F32", "F16", "BF16")  # packing changes shapes
        and f"{module}.weight.absmax" not in tensors
        and all(shape)
        and tensor.shape != shape
    ]
    if wrong:
        message = f"Shapes disagree: {some(wrong, 1)}. Config and weights are of different models."
        return repairable(folder, "config.json", message)
    # A packed layer has no .weight, but has other tensors under the same module.
    stored = [name for name, tensor in tensors.items() if tensor.file]
    modules = {name.rpartition(".")[0] for name in stored if not name.endswith(".bias")}
    missing = [module for module in expected if module not in modules]
    if missing == ["lm_head"]:
        message = f"tie_word_embeddings is off, but the weights have no lm_head. {RANDOM}"
        return repairable(folder, "config.json", message)
    if missing:
        message = f"The weights lack {some(missing)}. {RANDOM}"
        return Finding("error", folder.weight_files[0], message, SAVE_AGAIN)
    return None


def llama_shapes(config: dict[str, Any], with_head: bool) -> dict[str, tuple[int, ...]]:
    """Each module's weight shape. A size that the config leaves to a default is 0."""
    vocabulary, width = number(config.get("vocab_size")), number(config.get("hidden_size"))
    inner, layers = number(config.get("intermediate_size")), number(config.get("num_hidden_layers"))
    heads, head = number(config.get("num_attention_heads")), number(config.get("head_dim"))
    shared_heads = number(config.get("num_key_value_heads"))
    if not head and heads and not config["model_type"].startswith(("gemma", "qwen3")):
        head = width // heads
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (heads * head, width),
        "self_attn.k_proj": (shared_heads * head, width),
        "self_attn.v_proj": (shared_heads * head, width),
        "self_attn.o_proj": (width, heads * head),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    for n in range(min(layers, 1000)):
        shapes |= {f"layers.{n}.{part}": shape for part, shape in layer.items()}
    tied_by_default = config["model_type"].startswith(("gemma", "smollm3"))
    if with_head and not config.get("tie_word_embeddings", tied_by_default):
        shapes["lm_head"] = (vocabulary, width)
    return shapes


def _promised_by_index(folder: Folder) -> Finding | None:
    listed = table(folder.json.get(INDEX, {}).get("weight_map"))
    absent = [name for name in listed if name not in folder.tensors and "lm_head" not in name]
    if not absent:
        return None
    message = (
        f"It lists {some(absent)}, which no shard holds. Unsure: the index may be left from an "
        "earlier save, or the shards may come from different ones."
    )
    return Finding("warning", INDEX, message, f"aidemo doctor {quote(folder.path)} --run")
