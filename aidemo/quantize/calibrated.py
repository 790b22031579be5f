"""The calls to gptqmodel. Importing this file is slow and noisy, so only a child process does."""

import os
import shutil
from pathlib import Path
from typing import Any

from aidemo.quantize.packed import WINDOW, patch, quiet_gptqmodel

with quiet_gptqmodel():
    import torch
    from gptqmodel import BACKEND, AWQConfig, GPTQConfig, GPTQModel, RTNConfig
    from gptqmodel.looper.awq_processor import AWQProcessor
    from gptqmodel.models.auto import SUPPORTED_MODELS
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from transformers import AutoConfig, AutoTokenizer


def quantize_and_save(
    folder: str,
    out: str,
    text: str,
    trust_remote_code: bool,
    method: str,
    bits: int,
    group_size: int,
    calibration_tokens: int,
) -> None:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if config.model_type not in SUPPORTED_MODELS:
        raise ValueError(f"gptqmodel does not support the architecture {config.model_type!r}.")
    layer_kinds = set(getattr(config, "layer_types", None) or [])
    if config.model_type == "granitemoehybrid" and layer_kinds & {"mamba", "linear_attention"}:
        raise ValueError(
            "gptqmodel cannot quantize Granite's Mamba layers. Make a GGUF instead, or start "
            "from the model without -h in its name, which has only attention layers."
        )
    samples = None
    if calibration_tokens:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        samples = [{"input_ids": window} for window in spread_windows(ids, calibration_tokens)]

    os.chdir(Path(out).parent)  # gptqmodel leaves a logs/ folder where it runs.
    settings = {"gptq": GPTQConfig, "awq": AWQConfig, "rtn": RTNConfig}[method](
        bits=bits, group_size=group_size, sym=False, offload_to_disk=False
    )
    dtype = _working_dtype(config.dtype)
    model = GPTQModel.load(folder, settings, dtype=dtype, trust_remote_code=trust_remote_code)
    layers = config.get_text_config().num_hidden_layers
    model.layer_callback = lambda layer_idx, **_: print(f"\n[{layer_idx + 1}/{layers}]")
    patch(AWQProcessor, "_compute_best_clip", best_clip)
    AwqTorchLinear.SUPPORTS_DTYPES.append(torch.float32)  # It only packs here; it never runs.
    # The plain torch kernels pack the same bytes as the others, and need no compiler.
    model.quantize(samples, backend=BACKEND.TORCH_AWQ if method == "awq" else BACKEND.TORCH)
    _save(model, Path(folder), Path(out), config.dtype)


def _working_dtype(source_dtype: Any) -> Any:
    # On a CPU, "auto" means bfloat16. That would coarsen a float16 model's embeddings, and is
    # far slower than float32 without its own instructions, which Colab's CPUs lack.
    bfloat16_suits = source_dtype != torch.float16 and torch.cpu._is_avx512_bf16_supported()
    return "auto" if torch.cuda.is_available() or bfloat16_suits else torch.float32


def _save(model: Any, source: Path, out: Path, source_dtype: Any) -> None:
    # What stays unpacked (embeddings, norms) goes back to 16 bits, which the kernels need.
    dtype = torch.float16 if source_dtype == torch.float16 else torch.bfloat16
    for parameter in model.model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.model.config.dtype = dtype
    model.save(str(out))
    # gptqmodel switches sampling on in this file; the user's settings should not change.
    if (source / "generation_config.json").exists():
        shutil.copyfile(source / "generation_config.json", out / "generation_config.json")


def spread_windows(ids: list[int], tokens: int) -> list[list[int]]:
    """Up to `tokens` of the ids, in windows taken evenly from the whole text."""
    available = len(ids) // WINDOW
    if not available:
        raise ValueError(f"The calibration text has {len(ids)} tokens and needs {WINDOW} or more.")
    count = min(tokens // WINDOW, available)
    starts = [i * available // count * WINDOW for i in range(count)]
    return [ids[start : start + WINDOW] for start in starts]


def best_clip(awq: Any, weight: Any, inputs: Any) -> Any:
    """AWQ's search for where to clip each group of weights, without the library's slow loop.

    The library multiplies every candidate by every token, which is most of its time on a CPU.
    But a weight error `e` costs `e @ H @ e`, where `H = X.T @ X` sums up all the tokens once.
    """
    size = awq.qcfg.group_size
    groups = weight.reshape(len(weight), -1, size)
    x = inputs.reshape(-1, groups.shape[1], size).to(weight.device, torch.float32)
    hessians = torch.einsum("tgi,tgj->gij", x, x)
    largest = groups.abs().amax(-1, keepdim=True)
    limits = torch.stack([largest * (1 - step / 20) for step in range(10)])
    costs = []
    for limit in limits:
        rounded = awq.pseudo_quantize_tensor(groups.clamp(-limit, limit))[0]
        error = (rounded - groups).float()
        costs.append((torch.einsum("rgi,gij->rgj", error, hessians) * error).sum(-1, keepdim=True))
    return limits.gather(0, torch.stack(costs).argmin(0, keepdim=True))[0]
