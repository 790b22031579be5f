"""Checks that the weights are there, and are shaped and packed as config.json says.

transformers fills a weight that it does not find with random numbers and carries on, so these
faults end in nonsense more often than in an exception.
"""

import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from aidemo.checks.finding import BASE, Finding, download_fix, quote, repair_fix, repairable
from aidemo.files.folder import INDEX, MODEL_FILES, WEIGHT_FILES, WEIGHTS, Folder, number, table
from aidemo.wording import some

LAYER = re.compile(r"(?:model\.|transformer\.|gpt_neox\.)?(?:layers|h)\.(\d{1,5})\.")
WRAPPERS = ("_orig_mod.", "module.", "base_model.model.")  # torch.compile, DDP and PEFT
# For these types every tensor is known from the config. `--run` covers all the others.
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma", "gemma2", "gemma3_text")
RANDOM = "transformers fills what is missing with random numbers, so the model talks nonsense."
SAVE_AGAIN = 'Save the whole model again, where it was trained: model.save_pretrained("new-folder")'
# The end of a tensor's name gives its format away.
SUFFIXES = {
    ".qweight": "gptq or awq",
    ".weight_packed": "compressed-tensors",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".weight_scale_inv": "fp8",
    ".q_weight": "exl2",
    ".trellis": "exl3",
    ".biases": "mlx",
}
# What transformers needs for each method, and which other runtimes read it.
PACKAGES = {
    "gptq": ("gptqmodel", "vLLM and SGLang"),
    "awq": ("gptqmodel", "vLLM, SGLang and LMDeploy"),
    "compressed-tensors": ("compressed_tensors", "vLLM and SGLang"),
    "bitsandbytes": ("bitsandbytes", "vLLM"),
}
ELSEWHERE = {  # for the other methods: the runtime that reads them, and its package
    "exl2": ("ExLlamaV2", "exllamav2"),
    "exl3": ("ExLlamaV3", "exllamav3"),
    "mlx": ("MLX", "mlx-lm"),
    "smooth_quant": ("LMDeploy", "lmdeploy"),
    "modelopt": ("TensorRT-LLM or vLLM", "vllm"),
}


def check_adapter(folder: Folder) -> Finding:
    base = folder.json.get("adapter_config.json", {}).get("base_model_name_or_path") or BASE
    load = f"transformers.AutoModelForCausalLM.from_pretrained({base!r})"
    adapted = f"peft.PeftModel.from_pretrained({load}, {str(folder.path)!r})"
    merge = f"import peft, transformers; {adapted}.merge_and_unload().save_pretrained('merged')"
    message = f"This is an adapter without its base model, {base}, and cannot run alone."
    fix = f"Merge it, then add the base's files:\npip install peft\npython -c {quote(merge)}\n"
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


def check_fit(folder: Folder) -> Finding | None:
    """Weights against config. Only the most telling fault is given: the others follow from it."""
    return next(_misfits(folder), None) if folder.tensors and folder.config else None


def _misfits(folder: Folder) -> Iterator[Finding]:
    for prefix in WRAPPERS:
        if all(name.startswith(prefix) for name in folder.tensors):
            message = f"torch.compile, DDP or PEFT put {prefix!r} before each name. {RANDOM}"
            fix = "Unwrap it (model._orig_mod, model.module or model.merge_and_unload())."
            yield Finding("error", folder.weight_files[0], message, f"{fix} {SAVE_AGAIN}")
    model_type = str(folder.config.get("model_type"))
    known, own_code = model_type in LLAMA_LIKE, "auto_map" in folder.config
    rows, declared = folder.embedding_rows, number(folder.config.get("vocab_size"))
    # Repository code may add rows of its own, and so do these two families.
    pads = own_code or model_type.startswith(("mllama", "moshi"))
    if folder.is_language_model and rows and declared and rows != declared and not pads:
        message = f"vocab_size is {declared:,}, but the embedding has {rows:,} rows. "
        message += "The config is from before tokens were added, or is another model's."
        yield repairable(folder, "config.json", message)
    layers = number(folder.config.get("num_hidden_layers") or folder.config.get("n_layer"))
    if folder.is_language_model and layers and (stored := stored_layers(folder)):
        evidence = f"It declares {layers:,} layers, but the weights hold {stored}."
        if stored < layers and (known or layers % stored):  # some use each stored layer twice
            yield repairable(folder, "config.json", f"{evidence} {RANDOM}")
        elif stored > layers and known:  # elsewhere they can be a head that predicts more tokens
            yield repairable(folder, "config.json", f"{evidence} The rest would be ignored.")
    if known and not own_code:
        yield from _every_tensor(folder)
    listed = table(folder.json.get(INDEX, {}).get("weight_map"))
    if absent := [name for name in listed if name not in folder.tensors and "lm_head" not in name]:
        message = f"No shard holds {some(absent)}. Unsure: the files may be from different saves."
        yield Finding("warning", INDEX, message, f"aidemo doctor {quote(folder.path)} --run")


def _every_tensor(folder: Folder) -> Iterator[Finding]:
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


def packed_format(folder: Folder) -> str:
    """The format that the tensors' names show; empty for ordinary weights."""
    endings = {name[name.rfind(".") :] for name in folder.tensors}
    return next((method for ending, method in SUFFIXES.items() if ending in endings), "")


def infer_quantization(folder: Folder) -> dict[str, Any]:
    """A GPTQ or AWQ config, from the shapes of the layers; empty unless they all agree.

    Both pack small integers into int32. With `scales` of shape (groups, outputs), GPTQ packs
    along the inputs and AWQ along the outputs.
    """
    found = set()
    for module in (n.removesuffix(".qweight") for n in folder.tensors if n.endswith(".qweight")):
        try:
            rows, columns = folder.tensors[f"{module}.qweight"].shape
            groups, outputs = folder.tensors[f"{module}.scales"].shape
            zero_groups, zeros = folder.tensors[f"{module}.qzeros"].shape
            bits = zeros * 32 // outputs
            method, inputs = ("gptq", rows * 32 // bits) if columns == outputs else ("awq", rows)
            group_size = -1 if groups == 1 else inputs // groups
        except (KeyError, ValueError, ZeroDivisionError):
            return {}
        if zero_groups != groups or columns not in (outputs, zeros) or bits not in (2, 3, 4, 8):
            return {}
        found.add((method, bits, group_size))
    if len(found) != 1:
        return {}
    method, bits, group_size = found.pop()
    # desc_act=True makes the runtime follow the stored order of columns, whichever it is.
    rest = {"desc_act": True} if method == "gptq" else {"version": "gemm", "zero_point": True}
    return {"quant_method": method, "bits": bits, "group_size": group_size, **rest}


def contradictions(declared: dict[str, Any], inferred: dict[str, Any]) -> list[str]:
    if declared.get("quant_method") not in ("gptq", "awq") or not inferred:
        return []
    keys = ["quant_method", "bits"]
    if inferred["group_size"] != -1:  # one group for each row can also be written as its length
        keys.append("group_size")
    wrong = [key for key in keys if key in declared and declared[key] != inferred[key]]
    return [f"{key} is {declared[key]} but the shapes say {inferred[key]}" for key in wrong]


def check_packed(folder: Folder) -> Iterator[Finding]:
    if not folder.config or not folder.tensors:
        return
    declared, inferred = folder.quantization, infer_quantization(folder)
    packed = inferred.get("quant_method") or packed_format(folder)
    method = packed if packed in ELSEWHERE else declared.get("quant_method") or packed
    package, others = PACKAGES.get(method, ("", ""))
    if method in ELSEWHERE:
        runtime, package = ELSEWHERE[method]
        message = f"The weights are packed as {method}, which needs {runtime}, not transformers."
        fix = f"Use `aidemo quantize` on the original, or that runtime:\npip install {package}"
        yield Finding("error", folder.weight_files[0], message, fix)
    elif packed and not declared:
        message = (
            f"The weights are packed as {packed}, but there is no quantization_config to say so. A "
            "runtime then looks for ordinary weights, finds none, and leaves those layers random."
        )
        if package:
            message += f" Once declared, it is read by {others}, or transformers with {package}."
        fix = f"Copy quantization_config from the quantizer's output into {quote(folder.path)}."
        if inferred:
            fix = f'Add "quantization_config": {json.dumps(inferred)}, or run:\n'
            fix += repair_fix(folder.path)
        yield Finding("error", "config.json", message, fix)
    elif method in ("gptq", "awq") and all(t.dtype != "I32" for t in folder.tensors.values()):
        message = f"Its quantization_config is stale: it says {method}, but no weight is packed."
        yield repairable(folder, "config.json", message)
    elif wrong := contradictions(declared, inferred):
        message = f"In quantization_config, {'; '.join(wrong)}. They would be unpacked wrongly."
        yield repairable(folder, "config.json", message)
    elif package and not find_spec(package):
        message = f"The weights are packed as {method}. transformers reads that with {package}, "
        message += f"which is not installed. It is also read by {others}, but not by llama.cpp."
        fix = "pip install gptqmodel optimum" if method == "gptq" else f"pip install {package}"
        usable = find_spec("transformers")
        yield Finding("warning" if usable else "info", "config.json", message, fix)
