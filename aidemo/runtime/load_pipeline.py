"""Loads a safetensors, GPTQ or AWQ model in the precision that suits the device."""

from contextlib import nullcontext, suppress
from typing import Any

from aidemo.files.folder import Folder, sees
from aidemo.machine import resources
from aidemo.machine.extras import require
from aidemo.runtime.patches import quiet_gptqmodel
from aidemo.wording import say, size


def load_pipeline(folder: Folder, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    packed = folder.is_gptq_or_awq
    require("quantize" if packed else "transformers")
    import transformers

    defaults = placement(folder)
    # transformers refuses a setting that is given twice, under either of its names.
    given = {*options, *options.get("model_kwargs", {})}
    for key, other in (("device_map", "device"), ("dtype", "torch_dtype")):
        if given & {key, other}:
            defaults.pop(key)
    with quiet_gptqmodel() if packed else nullcontext():
        options = defaults | options | {"trust_remote_code": trust_remote_code}
        if sees(folder.path):
            with suppress(ImportError, OSError, ValueError):  # it may still serve for text
                return _with_eyes(folder, options)
        return transformers.pipeline("text-generation", model=str(folder.path), **options)


def _with_eyes(folder: Folder, options: dict[str, Any]) -> Any:
    import transformers

    class Seeing(transformers.TextGenerationPipeline):
        def check_model_type(self, supported: object) -> None:
            """A vision model writes text too, though transformers does not list it for that."""

    whole = transformers.pipeline("image-text-to-text", model=str(folder.path), **options)
    processor, cutter = whole.processor, whole.processor.image_processor
    if whole.device.type == "cpu" and hasattr(cutter, "max_image_size"):
        # SmolVLM's kind enlarges any picture to as many as 16 tiles, which takes a CPU a minute.
        cutter.size = {"longest_edge": 2 * cutter.max_image_size["longest_edge"]}
    return Seeing(whole.model, processor.tokenizer, processor=processor, task="text-generation")


def placement(folder: Folder) -> dict[str, Any]:
    import torch

    packed = folder.is_gptq_or_awq
    if torch.cuda.is_available():
        # A T4 only emulates bfloat16, and the GPTQ and AWQ kernels are written for float16.
        native = torch.cuda.get_device_capability()[0] >= 8 and not packed
        return {"device_map": "auto", "dtype": "bfloat16" if native else "float16"}
    if packed:  # gptqmodel's CPU kernels are made for bfloat16; float32 can be ten times slower
        return {"device_map": "cpu", "dtype": "bfloat16"}
    if torch.backends.mps.is_available():
        return {"device_map": "mps", "dtype": "float16"}
    stored = sum((folder.path / n).stat().st_size for n in folder.names & {*folder.weight_files})
    free = resources.available_memory()
    # Most CPUs are fastest in float32, which takes twice the room of the 16-bit files.
    if 2.5 * stored <= free:
        return {"device_map": "cpu", "dtype": "float32"}
    shortage = resources.shortage(free, None)
    say(f"Loading {size(stored)} of weights in bfloat16 to save memory.\n{shortage}")
    return {"device_map": "cpu", "dtype": "bfloat16"}
