"""Every change that aidemo makes to gptqmodel: no log, no long compile, and two mends."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from aidemo.machine.extras import require
from aidemo.machine.resources import usable_cpus
from aidemo.wording import say

# The kernels that are made of PyTorch's or Triton's own operations. gptqmodel takes the first that
# suits, and on a GPU its list starts with Marlin and ExLlamaV2, which need nvcc and minutes.
READY_KERNELS = (
    *("gptq_triton", "gptq_torch_aten", "gptq_torch_fused", "gptq_torch"),
    *("awq_torch_aten", "awq_torch_fused", "awq_torch"),
)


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
    kernels = os.environ.get("AIDEMO_KERNELS", "").strip().lower() or "ready"
    if kernels not in ("ready", "compiled"):
        raise ValueError(f"AIDEMO_KERNELS is ready or compiled, not {kernels!r}.")
    with redirect_stdout(io.StringIO()):
        importer = _import_gptqmodel()
    with ExitStack() as stack:
        if kernels == "compiled":
            say("AIDEMO_KERNELS=compiled: the first load compiles a kernel, which takes minutes.")
        else:
            stack.enter_context(redirect_stdout(io.StringIO()))
            everything = importer.AUTO_BACKEND_KERNEL_MAPPING  # by method, then by file format
            stack.callback(setattr, importer, "AUTO_BACKEND_KERNEL_MAPPING", everything)
            importer.AUTO_BACKEND_KERNEL_MAPPING = {
                method: {form: _ready(kernels) for form, kernels in formats.items()}
                for method, formats in everything.items()
            }
        if workspace:
            stack.callback(os.chdir, Path.cwd())
            os.chdir(workspace)
        yield


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of a library's private part to `wrapper`, with the original as first argument."""
    if not hasattr(owner, name):  # Assigning alone would miss a renaming.
        raise ImportError(
            f"aidemo must change {owner.__name__}.{name}, which this version no longer has. For a "
            "supported version, run: python -c \"import aidemo; aidemo.setup('quantize')\""
        )
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def _adapt_if_needed(adapt: Any, job: Any) -> None:
    """gptqmodel adapts Granite 4's Mamba layers, and fails on a Granite that has none."""
    if any(layer.mamba is not None for layer in job.model.model.layers):
        adapt(job)


def _ready(kernels: dict[Any, Any]) -> dict[Any, Any]:
    """A format that only compiled kernels can read, such as Marlin's own, keeps them."""
    return {name: each for name, each in kernels.items() if name.value in READY_KERNELS} or kernels


@cache
def _import_gptqmodel() -> Any:
    """Give the module that chooses its kernels."""
    from logbar import LogBar

    # It stays quiet afterwards too, because its layers log on their first use.
    LogBar.shared().setLevel(logging.ERROR)
    root = logging.getLogger()
    level, handlers, disabled = root.level, root.handlers[:], root.manager.disable
    logging.disable(logging.WARNING)
    try:
        from gptqmodel.models.auto import MODEL_MAP
        from gptqmodel.utils import importer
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
    wrap(MODEL_MAP["granitemoehybrid"], "monkey_patch", _adapt_if_needed)
    return importer


def best_clip(awq: Any, weight: Any, inputs: Any) -> Any:
    """AWQ's search for where to clip each group of weights, without the library's slow loop."""
    import torch

    size = awq.qcfg.group_size
    groups = weight.reshape(len(weight), -1, size)
    x = inputs.reshape(-1, groups.shape[1], size).to(weight.device, torch.float32)
    # A weight error `e` costs `e @ H @ e`, where `H = X.T @ X` sums up all the tokens once.
    hessians = torch.einsum("tgi,tgj->gij", x, x)
    largest = groups.abs().amax(-1, keepdim=True)
    limits = torch.stack([largest * (1 - step / 20) for step in range(10)])
    costs = []
    for limit in limits:
        rounded = awq.pseudo_quantize_tensor(groups.clamp(-limit, limit))[0]
        error = (rounded - groups).float()
        costs.append((torch.einsum("rgi,gij->rgj", error, hessians) * error).sum(-1, keepdim=True))
    return limits.gather(0, torch.stack(costs).argmin(0, keepdim=True))[0]
