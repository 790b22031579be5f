"""The calls to gptqmodel. They are slow and noisy, so only a child process makes them."""

import os
import shutil
from pathlib import Path

from aidemo.runtime.patches import best_clip, patch, quiet_gptqmodel

WINDOW = 256  # tokens in one calibration sample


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
    with quiet_gptqmodel():
        import torch
        from gptqmodel import BACKEND, AWQConfig, GPTQConfig, GPTQModel, RTNConfig
        from gptqmodel.looper.awq_processor import AWQProcessor
        from gptqmodel.models.auto import SUPPORTED_MODELS
        from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
        from transformers import AutoConfig, AutoTokenizer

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
    kind = {"gptq": GPTQConfig, "awq": AWQConfig, "rtn": RTNConfig}[method]
    settings = kind(bits=bits, group_size=group_size, sym=False, offload_to_disk=False)
    # On a CPU, "auto" means bfloat16. That would coarsen a float16 model's embeddings, and is
    # far slower than float32 without its own instructions, which Colab's CPUs lack.
    bfloat16_suits = config.dtype != torch.float16 and torch.cpu._is_avx512_bf16_supported()
    dtype = "auto" if torch.cuda.is_available() or bfloat16_suits else torch.float32
    model = GPTQModel.load(folder, settings, dtype=dtype, trust_remote_code=trust_remote_code)
    layers = config.get_text_config().num_hidden_layers
    model.layer_callback = lambda layer_idx, **_: print(f"\n[{layer_idx + 1}/{layers}]")
    patch(AWQProcessor, "_compute_best_clip", best_clip)
    AwqTorchLinear.SUPPORTS_DTYPES.append(torch.float32)  # It only packs here; it never runs.
    # The plain torch kernels pack the same bytes as the others, and need no compiler.
    model.quantize(samples, backend=BACKEND.TORCH_AWQ if method == "awq" else BACKEND.TORCH)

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
