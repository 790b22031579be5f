"""Checks quantized weights: that the config declares them, and that a runtime here reads them."""

import json
from collections.abc import Iterator
from typing import Any

from aidemo.checks import installed
from aidemo.checks.finding import Finding, Severity, quote, repair_fix, repairable
from aidemo.files.folder import Folder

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
    return [
        f"{key} is {declared[key]} but the shapes say {inferred[key]}"
        for key in keys
        if declared.get(key, inferred[key]) != inferred[key]
    ]


def check_packed(folder: Folder) -> Iterator[Finding]:
    if not folder.config or not folder.tensors:
        return
    declared, inferred = folder.quantization, infer_quantization(folder)
    packed = inferred.get("quant_method") or packed_format(folder)
    method = packed if packed in ELSEWHERE else declared.get("quant_method") or packed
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
        if packed in PACKAGES:
            package, others = PACKAGES[packed]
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
    elif method in PACKAGES and not installed.has_module(PACKAGES[method][0]):
        package, others = PACKAGES[method]
        message = f"The weights are packed as {method}. transformers reads that with {package}, "
        message += f"which is not installed. It is also read by {others}, but not by llama.cpp."
        severity: Severity = "warning" if installed.transformers_version() else "info"
        fix = "pip install gptqmodel optimum" if method == "gptq" else f"pip install {package}"
        yield Finding(severity, "config.json", message, fix)
