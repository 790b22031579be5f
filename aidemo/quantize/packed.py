"""GPTQ, AWQ and plain rounding: small integers packed into safetensors."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aidemo.files.folder import number
from aidemo.runtime.patches import best_clip, quiet_gptqmodel, wrap
from aidemo.wording import some

# The widths that other runtimes can read too.
BITS = {"gptq": (2, 3, 4, 8), "awq": (4,), "rtn": (2, 3, 4, 8)}
GROUP_SIZES = (128, 64, 32, 16)
# GPTQ estimates a matrix per layer and needs more text. AWQ needs only one average per input,
# and runs each layer twenty times over the text.
CALIBRATION_TOKENS = {"gptq": 8192, "awq": 2048, "rtn": 0}
WINDOW = 256  # tokens in one calibration sample


@dataclass(frozen=True)
class Packing:
    method: str
    bits: int
    group_size: int
    calibration_tokens: int


def plan_packing(
    config: dict[str, Any],
    method: str,
    bits: int | None = None,
    group_size: int | None = None,
    calibration_tokens: int | None = None,
) -> Packing:
    """Fill in the defaults that suit this model, and refuse what cannot work on it."""
    bits = 4 if bits is None else bits
    if bits not in BITS[method]:
        raise ValueError(f"For {method}, bits can be {some(BITS[method], 4)}, not {bits}.")
    # The lengths of the rows that will be cut into groups.
    names = "hidden_size", "n_embd", "d_model", "intermediate_size", "moe_intermediate_size"
    attention = number(config.get("head_dim")) * number(config.get("num_attention_heads"))
    widths = sorted({attention, *(number(config.get(name)) for name in names)} - {0})
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if not fitting or group_size not in (None, *fitting):
        cause = f"The group size does not suit this model's widths ({some(widths, 6)})."
        raise ValueError(f"{cause} These do: {some(fitting, 4) or 'none, so make a GGUF'}.")
    if calibration_tokens is not None and calibration_tokens < WINDOW:
        raise ValueError(f"Calibration needs at least {WINDOW} tokens, not {calibration_tokens}.")
    tokens = calibration_tokens or CALIBRATION_TOKENS[method]
    return Packing(method, bits, group_size or fitting[0], tokens)


def pack(folder: str, out: str, plan: Packing, text: str, trust: bool) -> None:
    """Write `folder` as the quantized `out`. Slow and noisy, so it is for a child process."""
    with quiet_gptqmodel():
        import torch
        from gptqmodel import BACKEND, AWQConfig, GPTQConfig, GPTQModel, RTNConfig
        from gptqmodel.looper.awq_processor import AWQProcessor
        from gptqmodel.models.auto import SUPPORTED_MODELS
        from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
        from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    if config.model_type not in SUPPORTED_MODELS:
        raise ValueError(f"gptqmodel does not support the architecture {config.model_type!r}.")
    layer_kinds = set(getattr(config, "layer_types", None) or [])
    if config.model_type == "granitemoehybrid" and layer_kinds & {"mamba", "linear_attention"}:
        raise ValueError(
            "gptqmodel cannot quantize Granite's Mamba layers. Make a GGUF instead, or start "
            "from the model without -h in its name, which has only attention layers."
        )
    samples = None
    if plan.calibration_tokens:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        samples = [{"input_ids": window} for window in spread_windows(ids, plan.calibration_tokens)]

    os.chdir(Path(out).parent)  # gptqmodel leaves a logs/ folder where it runs.
    kind = {"gptq": GPTQConfig, "awq": AWQConfig, "rtn": RTNConfig}[plan.method]
    settings = kind(bits=plan.bits, group_size=plan.group_size, sym=False, offload_to_disk=False)
    # On a CPU, "auto" means bfloat16. That would coarsen a float16 model's embeddings, and is
    # far slower than float32 without its own instructions, which Colab's CPUs lack.
    bfloat16_suits = config.dtype != torch.float16 and torch.cpu._is_avx512_bf16_supported()
    dtype = "auto" if torch.cuda.is_available() or bfloat16_suits else torch.float32
    model = GPTQModel.load(folder, settings, dtype=dtype, trust_remote_code=trust)
    layers = config.get_text_config().num_hidden_layers
    model.layer_callback = lambda layer_idx, **_: print(f"\n[{layer_idx + 1}/{layers}]")
    wrap(AWQProcessor, "_compute_best_clip", lambda _slow, *arguments: best_clip(*arguments))
    AwqTorchLinear.SUPPORTS_DTYPES.append(torch.float32)  # It only packs here; it never runs.
    # The plain torch kernels pack the same bytes as the others, and need no compiler.
    model.quantize(samples, backend=BACKEND.TORCH_AWQ if plan.method == "awq" else BACKEND.TORCH)

    # What stays unpacked (embeddings, norms) goes back to 16 bits, which the kernels need.
    model.model.config.dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    for parameter in model.model.parameters():
        parameter.data = parameter.data.to(model.model.config.dtype)
    model.save(out)
    # gptqmodel switches sampling on in this file; the user's settings should not change.
    if (own := Path(folder, "generation_config.json")).exists():
        shutil.copyfile(own, Path(out, own.name))


def spread_windows(ids: list[int], tokens: int) -> list[list[int]]:
    """Up to `tokens` of the ids, in windows taken evenly from the whole text."""
    available = len(ids) // WINDOW
    if not available:
        raise ValueError(f"The calibration text has {len(ids)} tokens and needs {WINDOW} or more.")
    count = min(tokens // WINDOW, available)
    starts = [i * available // count * WINDOW for i in range(count)]
    return [ids[start : start + WINDOW] for start in starts]
