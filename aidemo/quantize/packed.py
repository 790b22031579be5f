"""GPTQ, AWQ and plain rounding: small integers packed into safetensors. `calibrated` packs them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from aidemo.files.folder import number
from aidemo.hub.sources import model_name
from aidemo.machine.extras import require
from aidemo.quantize.calibrated import WINDOW, quantize_and_save
from aidemo.runtime.child import progress_bar, run_step
from aidemo.wording import some

# The widths that other runtimes can read too.
BITS = {"gptq": (2, 3, 4, 8), "awq": (4,), "rtn": (2, 3, 4, 8)}
GROUP_SIZES = (128, 64, 32, 16)
# GPTQ estimates a matrix per layer and needs more text. AWQ needs only one average per input,
# and runs each layer twenty times over the text.
CALIBRATION_TOKENS = {"gptq": 8192, "awq": 2048, "rtn": 0}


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
    if not fitting:
        raise ValueError(f"No group size divides this model's widths ({some(widths, 6)}).")
    if group_size is not None and group_size not in fitting:
        cause = f"A group size of {group_size} does not suit this model's widths"
        raise ValueError(f"{cause} ({some(widths, 6)}). These do: {some(fitting, 4)}.")
    if calibration_tokens is not None and calibration_tokens < WINDOW:
        raise ValueError(f"Calibration needs at least {WINDOW} tokens, not {calibration_tokens}.")
    tokens = calibration_tokens or CALIBRATION_TOKENS[method]
    return Packing(method, bits, group_size or fitting[0], tokens)


def make_packed(
    folder: Path, out: Path, plan: Packing, text: str, *, trust_remote_code: bool = False
) -> None:
    """Write the model in `folder` as the quantized folder `out`, with scratch files beside it."""
    require("quantize")
    with progress_bar(f"Making {plan.method.upper()} from {model_name(folder)}") as show:
        paths = {"folder": folder.absolute(), "out": out.absolute()}
        options = {"text": text, "trust_remote_code": trust_remote_code, **asdict(plan)}
        run_step(quantize_and_save, show, **paths, **options)
