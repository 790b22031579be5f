"""Opens a model's files with the settings that fit this machine."""

import atexit
import inspect
import os
import re
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from aidemo.files import memory
from aidemo.files.folder import Folder, sees
from aidemo.files.gguf import Header, read_model
from aidemo.hub.names import projector_beside
from aidemo.machine import resources
from aidemo.machine.engine import has_flash_attention, import_llama_cpp
from aidemo.machine.extras import require
from aidemo.runtime.patches import quiet_gptqmodel
from aidemo.wording import say, size

Options = dict[str, Any]
_log_lock = threading.Lock()  # llama.cpp has one log for the whole process


def load_llama(path: Path, options: Options) -> Any:
    """A GGUF model, with the context and the GPU layers that fit the free memory."""
    llama_cpp = import_llama_cpp()
    projector = options.pop("projector") if "projector" in options else projector_beside(path)
    projector = Path(projector).expanduser().absolute() if projector else None
    if projector and not projector.is_file():
        raise FileNotFoundError(f"There is no file {projector}. projector= takes an mmproj GGUF.")
    image_tokens = options.pop("image_tokens", None)
    # Llama ignores options that it does not know, so a misspelt one would do nothing.
    known = inspect.signature(llama_cpp.Llama.__init__).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise ValueError(f"llama_cpp.Llama has no option {', '.join(unknown)}.")
    header = read_model(path)
    cpus, flash = resources.usable_cpus(), has_flash_attention()
    defaults = {"n_threads": cpus, "n_threads_batch": cpus, "flash_attn": flash, "verbose": False}
    defaults["seed"] = 1 + secrets.randbelow(2**31)  # the library's default repeats after each load
    options = defaults | options
    if options.get("lora_path"):
        options["lora_path"] = os.path.expanduser(options["lora_path"])
    with _ctrl_c_kept(), _log_lock, _llama_log(llama_cpp, options["verbose"]) as errors:
        options |= _fit(header, llama_cpp.llama_supports_gpu_offload(), options, projector)
        try:
            llm = llama_cpp.Llama(str(path), **options)
        except ValueError as error:
            reason = "".join(errors).strip() or str(error)
            lines = [f"llama.cpp could not load {path.name}:", reason]
            if re.search("unknown (model architecture|pre-tokenizer)", reason):
                lines += ["The model may be newer than this llama-cpp-python: upgrade that."]
            if re.search("out of memory|failed to allocate|unable to allocate", reason):
                lines += ["Pass a smaller n_ctx or n_gpu_layers, or free some memory."]
                lines += resources.memory_holders()
            raise ValueError("\n".join(lines)) from error
    llm.projector, llm.image_tokens = projector, image_tokens  # a ChatSession looks for these
    return llm


def _fit(header: Header, can_offload: bool, options: Options, projector: Path | None) -> Options:
    """Choose the context and the GPU layers for the memory that is free now, and say so."""
    free_ram, gpus = resources.available_memory(), resources.gpus()
    free_gpu, chosen = None, {}
    if can_offload and gpus:
        free_gpu = sum(max(gpu.free_bytes - memory.CUDA_BYTES, 0) for gpu in gpus)
        free_gpu = max(free_gpu - (projector.stat().st_size if projector else 0), 0)
    elif can_offload:  # a GPU that nvidia-smi does not list, such as Apple's, which uses the RAM
        chosen = {"n_gpu_layers": -1}
    plan = memory.plan(header, free_ram, free_gpu, **chosen | options)
    offloaded = 0 if free_gpu is None else plan.n_gpu_layers
    in_ram, on_gpu = plan.memory.split(offloaded)
    count = len(plan.memory.layer_weights)
    layers = count if plan.n_gpu_layers < 0 else min(plan.n_gpu_layers, count)
    where = f"{layers} of {count} layers on the GPU" if layers and can_offload else "on the CPU"
    about = size(in_ram + on_gpu)
    summary = f"{header.path.name}: context of {plan.n_ctx} tokens, {where}, about {about}."
    # Weights are mapped from the file and can be read again. The rest must really be in RAM,
    # or the system kills the process without a word.
    rest = replace(plan.memory, weights=0, embeddings=0, layer_weights=[0] * count)
    needed = rest.split(offloaded)[0]
    if not options.get("offload_kqv", True):
        needed = max(needed, plan.memory.kv_cache)
    notes = [resources.shortage(free_ram, free_gpu)] if plan.short or needed > free_ram else []
    if needed > free_ram:
        raise MemoryError("\n".join([summary, *notes, "Pass a smaller n_ctx, or free memory."]))
    if in_ram > free_ram:
        notes.append("The weights will be read from disk again and again: choose a smaller type.")
    if not can_offload and options.get("n_gpu_layers", bool(gpus)):
        notes.append("This llama-cpp-python cannot use a GPU. For one that can: aidemo install")
    if notes or "n_ctx" not in options or (can_offload and "n_gpu_layers" not in options):
        say("\n".join([summary, *notes]))
    return {"n_ctx": plan.n_ctx, "n_gpu_layers": plan.n_gpu_layers}


@contextmanager
def _llama_log(llama_cpp: Any, verbose: bool) -> Iterator[list[str]]:
    """Keep llama.cpp's errors, which `verbose=False` throws away."""
    errors: list[str] = []
    # Private, so it is looked up first: failing later would leave llama.cpp a freed callback.
    usual = llama_cpp._logger.llama_log_callback

    @llama_cpp.llama_log_callback
    def keep(level: int, text: bytes, data: object) -> None:
        if verbose:
            usual(level, text, data)
        if level == 4:  # GGML_LOG_LEVEL_ERROR
            errors.append(text.decode(errors="replace"))

    llama_cpp.llama_log_set(keep, None)
    try:
        yield errors
    finally:
        llama_cpp.llama_log_set(usual, None)


@contextmanager
def _ctrl_c_kept() -> Iterator[None]:
    """Hold Ctrl-C back until the end: raised inside llama.cpp's log callback, it would be lost."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # only the main thread hears signals
        return
    pressed = []
    signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(*pressed[0])


@atexit.register
def _keep_llama_cpp_to_the_end() -> None:
    """As it exits, Python empties every listed module, and an open model could not be freed.

    Closing the models here instead would crash a thread or a later exit handler that uses one.
    """
    for name in [name for name in sys.modules if name.startswith("llama_cpp.")]:
        del sys.modules[name]


def load_pipeline(folder: Folder, trust_remote_code: bool, options: Options) -> Any:
    """A safetensors, GPTQ or AWQ model, in the precision that suits the device."""
    require("quantize" if folder.is_gptq_or_awq else "transformers")
    import transformers

    defaults = placement(folder)
    # transformers refuses a setting that is given twice, under either of its names.
    given = {*options, *options.get("model_kwargs", {})}
    for key, other in (("device_map", "device"), ("dtype", "torch_dtype")):
        if given & {key, other}:
            defaults.pop(key)
    options = {**defaults, **options, "trust_remote_code": trust_remote_code}
    with quiet_gptqmodel() if folder.is_gptq_or_awq else nullcontext():
        if sees(folder.path):
            with suppress(ImportError, OSError, ValueError):  # it may still serve for text
                return _with_eyes(folder, options)
        return transformers.pipeline("text-generation", model=str(folder.path), **options)


def _with_eyes(folder: Folder, options: Options) -> Any:
    import transformers

    class Seeing(transformers.TextGenerationPipeline):
        def check_model_type(self, supported: object) -> None:
            """A vision model writes text too, though transformers does not list it for that."""

    whole = transformers.pipeline("image-text-to-text", model=str(folder.path), **options)
    processor, cutter = whole.processor, whole.processor.image_processor
    if whole.device.type == "cpu" and hasattr(cutter, "max_image_size"):
        # SmolVLM's kind enlarges any picture to as many as 16 tiles, which takes a CPU a minute.
        cutter.size = {"longest_edge": 2 * cutter.max_image_size["longest_edge"]}
    device = None if hasattr(whole.model, "hf_device_map") else whole.device  # or it would move
    return Seeing(
        whole.model, processor.tokenizer, processor=processor, device=device, task="text-generation"
    )


def placement(folder: Folder) -> Options:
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
    say(f"Loading {size(stored)} in bfloat16 to save memory.\n{resources.shortage(free, None)}")
    return {"device_map": "cpu", "dtype": "bfloat16"}
