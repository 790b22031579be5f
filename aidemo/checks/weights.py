"""Checks that the weights are there, and that they are the ones that config.json describes.

transformers fills a weight that it does not find with random numbers and carries on, so these
faults end in nonsense more often than in an exception.
"""

import re
from collections.abc import Iterator
from typing import Any

from aidemo.checks.finding import BASE, Finding, download_fix, quote, repairable
from aidemo.files.folder import INDEX, MODEL_FILES, WEIGHT_FILES, WEIGHTS, Folder, number, table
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
    message = f"This is an adapter without its base model, {base}, and cannot run alone."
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
        message = f"transformers needs {WEIGHTS} or this index, not {some(folder.weight_files)}."
        yield repairable(folder, INDEX, message)
    if misfit := check_fit(folder):
        yield misfit


def check_fit(folder: Folder) -> Finding | None:
    """Weights against config. Only the most telling fault is given: the others follow from it."""
    if not folder.tensors or not folder.config:
        return None
    checks = (_wrapped, _vocabulary_size, _layer_count, _every_tensor, _promised_by_index)
    return next((finding for check in checks for finding in check(folder)), None)


def stored_layers(folder: Folder) -> int:
    return len({found[1] for name in folder.tensors if (found := LAYER.match(name))})


def plain_shapes(folder: Folder) -> dict[str, tuple[int, ...]]:
    """Unpacked tensors, without the prefix that a model with a head adds to its body's names."""
    prefixes = ("model.", "transformer.", f"{folder.config.get('model_type')}.")
    return {
        name.partition(".")[2] if name.startswith(prefixes) else name: tensor.shape
        for name, tensor in folder.tensors.items()
        if tensor.dtype in ("F32", "F16", "BF16") and f"{name}.absmax" not in folder.tensors
    }


def _wrapped(folder: Folder) -> Iterator[Finding]:
    for prefix, wrapper in WRAPPERS.items():
        if all(name.startswith(prefix) for name in folder.tensors):
            message = f"Saved inside {wrapper}, each name has an extra {prefix!r}. {RANDOM}"
            fix = "Unwrap it (model._orig_mod, model.module or model.merge_and_unload())."
            yield Finding("error", folder.weight_files[0], message, f"{fix} {SAVE_AGAIN}")


def _vocabulary_size(folder: Folder) -> Iterator[Finding]:
    rows, declared = folder.embedding_rows, number(folder.config.get("vocab_size"))
    # Repository code may add rows of its own, and so do these two families.
    model_type = str(folder.config.get("model_type"))
    pads = "auto_map" in folder.config or model_type.startswith(("mllama", "moshi"))
    if folder.is_language_model and rows and declared and rows != declared and not pads:
        message = f"vocab_size is {declared:,}, but the embedding has {rows:,} rows. "
        message += "The config is from before tokens were added, or is another model's."
        yield repairable(folder, "config.json", message)


def _layer_count(folder: Folder) -> Iterator[Finding]:
    declared = number(folder.config.get("num_hidden_layers") or folder.config.get("n_layer"))
    stored = stored_layers(folder)
    if not (folder.is_language_model and declared and stored):
        return
    evidence = f"It declares {declared:,} layers, but the weights hold {stored}."
    known = folder.config.get("model_type") in LLAMA_LIKE
    if stored < declared and not known and declared % stored == 0:
        message = f"{evidence} Unsure: some architectures count or use each stored layer twice."
        yield Finding("info", "config.json", message, f"aidemo doctor {quote(folder.path)} --run")
    elif stored < declared:
        yield repairable(folder, "config.json", f"{evidence} {RANDOM}")
    elif stored > declared and known:  # elsewhere, they can be a head that predicts further tokens
        yield repairable(folder, "config.json", f"{evidence} The rest would be ignored.")


def _every_tensor(folder: Folder) -> Iterator[Finding]:
    if folder.config.get("model_type") not in LLAMA_LIKE or "auto_map" in folder.config:
        return
    expected = llama_shapes(folder.config, with_head=folder.is_language_model)
    # A packed layer has no .weight, but has other tensors under the same module.
    names = [name.removeprefix("model.") for name in folder.tensors if not name.endswith(".bias")]
    modules = {name.rpartition(".")[0] for name in names}
    if "lm_head" in modules and "embed_tokens" not in modules and "lm_head" not in expected:
        expected["lm_head"] = expected.pop("embed_tokens")  # tied, and saved under the other name
    shapes = plain_shapes(folder)
    for module, implied in expected.items():
        shape = shapes.get(f"{module}.weight", implied)
        if shape != implied and all(implied):
            message = f"{module} is {list(shape)} where the config implies {list(implied)}."
            yield repairable(folder, "config.json", f"{message} They are of different models.")
    missing = [module for module in expected if module not in modules]
    if missing == ["lm_head"]:
        message = f"tie_word_embeddings is off, but the weights have no lm_head. {RANDOM}"
        yield repairable(folder, "config.json", message)
    elif missing:
        message = f"The weights lack {some(missing)}. {RANDOM}"
        yield Finding("error", folder.weight_files[0], message, SAVE_AGAIN)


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


def _promised_by_index(folder: Folder) -> Iterator[Finding]:
    listed = table(folder.json.get(INDEX, {}).get("weight_map"))
    if absent := [name for name in listed if name not in folder.tensors and "lm_head" not in name]:
        message = f"No shard holds {some(absent)}. Unsure: the files may be from different saves."
        yield Finding("warning", INDEX, message, f"aidemo doctor {quote(folder.path)} --run")
