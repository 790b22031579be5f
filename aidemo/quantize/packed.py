"""GPTQ, AWQ and plain rounding: small integers packed into safetensors by gptqmodel.

This file decides what to make. `calibrated.py` does it, in a child process.
"""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from aidemo.files.words import say
from aidemo.machine.extras import require
from aidemo.machine.resources import usable_cpus
from aidemo.quantize.child import progress_bar, run_step
from aidemo.quantize.source import model_name

# The widths that other runtimes can read too.
BITS = {"gptq": (2, 3, 4, 8), "awq": (4,), "rtn": (2, 3, 4, 8)}
GROUP_SIZES = (128, 64, 32, 16)
# GPTQ estimates a matrix per layer and needs more text. AWQ needs only one average per input,
# and runs each layer twenty times over the text.
CALIBRATION_TOKENS = {"gptq": 8192, "awq": 2048, "rtn": 0}
WINDOW = 256  # tokens in one calibration sample
# The kernels that are made of PyTorch's or Triton's own operations.
READY_KERNELS = (
    *("gptq_triton", "gptq_torch_aten", "gptq_torch_fused", "gptq_torch"),
    *("awq_torch_aten", "awq_torch_fused", "awq_torch"),
)


@dataclass(frozen=True)
class Plan:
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
) -> Plan:
    """Fill in the defaults that suit this model, and refuse what cannot work on it."""
    bits = 4 if bits is None else bits
    if bits not in BITS[method]:
        raise ValueError(f"For {method}, bits can be {_listed(BITS[method])}, not {bits}.")
    widths = _input_widths(config)
    fitting = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths)]
    if not fitting:
        raise ValueError(f"No group size divides this model's widths ({_listed(widths)}).")
    if group_size is not None and group_size not in fitting:
        raise ValueError(
            f"A group size of {group_size} does not suit this model's widths "
            f"({_listed(widths)}). These do: {_listed(fitting)}."
        )
    if calibration_tokens is not None and calibration_tokens < WINDOW:
        raise ValueError(f"Calibration needs at least {WINDOW} tokens, not {calibration_tokens}.")
    tokens = calibration_tokens or CALIBRATION_TOKENS[method]
    return Plan(method, bits, group_size or fitting[0], tokens)


def _input_widths(config: dict[str, Any]) -> list[int]:
    """The lengths of the rows that will be cut into groups."""
    names = "hidden_size", "n_embd", "d_model", "intermediate_size", "moe_intermediate_size"
    widths = {config.get(name) for name in names}
    if config.get("head_dim") and config.get("num_attention_heads"):
        widths.add(config["head_dim"] * config["num_attention_heads"])
    return sorted(width for width in widths if isinstance(width, int))


def _listed(numbers: tuple[int, ...] | list[int]) -> str:
    return ", ".join(map(str, numbers))


def make_packed(
    folder: Path, out: Path, plan: Plan, text: str, *, trust_remote_code: bool = False
) -> None:
    """Write the model in `folder` as the quantized folder `out`, with scratch files beside it."""
    require("quantize")
    with progress_bar(f"Making {plan.method.upper()} from {model_name(folder)}") as show:
        run_step(
            _pack,
            show,
            folder=folder.absolute(),
            out=out.absolute(),
            text=text,
            trust_remote_code=trust_remote_code,
            **asdict(plan),
        )


def _pack(**arguments: Any) -> None:
    from aidemo.quantize.calibrated import quantize_and_save

    quantize_and_save(**arguments)


@contextmanager
def quiet_gptqmodel(workspace: Path | None = None) -> Iterator[None]:
    """Import gptqmodel, and use it or load a GPTQ or AWQ model with no log and no long compile.

    Quantizing leaves a logs/ folder in the working folder: give a `workspace` to run in.
    """
    require("quantize")
    # gptqmodel takes half the CPUs for its pool and then asks that pool for two workers,
    # which fails on a 2-CPU machine such as free Colab.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", str(min(max(usable_cpus() // 2, 2), 12)))
    # Quantizing would compile these two as well, for minutes, to save seconds.
    os.environ.setdefault("GPTQMODEL_DISABLE_PACK_EXT", "1")
    os.environ.setdefault("GPTQMODEL_DISABLE_GPTQ_CUDA", "1")
    compiled, before = _wants_compiled_kernels(), Path.cwd()
    with redirect_stdout(io.StringIO()):
        _import_quietly()
        _mend_granite()
    with ExitStack() as stack:
        if compiled:
            say("AIDEMO_KERNELS=compiled: the first load compiles a kernel, which takes minutes.")
        else:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(_only_ready_kernels())
        stack.callback(os.chdir, before)
        os.chdir(workspace or before)
        yield


def patch(owner: Any, name: str, value: Any) -> Any:
    """Replace a private part of gptqmodel, and give the old one.

    A plain assignment would not notice that a later release has renamed it.
    """
    if not hasattr(owner, name):
        raise ImportError(
            f"This gptqmodel has no {owner.__name__}.{name}, which aidemo replaces. For a "
            "supported version, run: python -c \"import aidemo; aidemo.setup('quantize')\""
        )
    original = getattr(owner, name)
    setattr(owner, name, value)
    return original


@cache
def _mend_granite() -> None:
    """gptqmodel adapts Granite 4's Mamba layers, and fails on a Granite that has none."""
    from gptqmodel.models.auto import MODEL_MAP

    def adapt_if_needed(job: Any) -> None:
        if any(layer.mamba is not None for layer in job.model.model.layers):
            adapt(job)

    adapt = patch(MODEL_MAP["granitemoehybrid"], "monkey_patch", adapt_if_needed)


def _wants_compiled_kernels() -> bool:
    kernels = os.environ.get("AIDEMO_KERNELS", "").strip().lower() or "ready"
    if kernels not in ("ready", "compiled"):
        raise ValueError(f"AIDEMO_KERNELS is ready or compiled, not {kernels!r}.")
    return kernels == "compiled"


@contextmanager
def _only_ready_kernels() -> Iterator[None]:
    """Shorten the list from which gptqmodel takes the first kernel that suits model and device.

    On a GPU that list starts with Marlin and ExLlamaV2, which need nvcc and minutes.
    """
    from gptqmodel.utils import importer

    everything = importer.AUTO_BACKEND_KERNEL_MAPPING  # by method, then by file format
    importer.AUTO_BACKEND_KERNEL_MAPPING = {
        method: {form: _ready(kernels) for form, kernels in formats.items()}
        for method, formats in everything.items()
    }
    try:
        yield
    finally:
        importer.AUTO_BACKEND_KERNEL_MAPPING = everything


def _ready(kernels: dict[Any, Any]) -> dict[Any, Any]:
    """A format that only compiled kernels can read, such as Marlin's own, keeps them."""
    return {name: each for name, each in kernels.items() if name.value in READY_KERNELS} or kernels


@cache
def _import_quietly() -> None:
    from logbar import LogBar

    # It stays quiet afterwards too, because its layers log on their first use.
    LogBar.shared().setLevel(logging.ERROR)
    root = logging.getLogger()
    level, handlers, disabled = root.level, root.handlers[:], root.manager.disable
    logging.disable(logging.WARNING)
    try:
        import gptqmodel  # noqa: F401
    finally:
        # One of its imports switches on the INFO log of every library in the program.
        logging.disable(disabled)
        root.setLevel(level)
        root.handlers = handlers
    # Loading GPTQ reads every attribute of the model, and two of them warn when they are read.
    warnings.filterwarnings("ignore", "`is_gradient_checkpointing` is deprecated")
    logging.getLogger("transformers.modeling_utils").addFilter(
        lambda record: "`loss_type=None`" not in record.getMessage()
    )
