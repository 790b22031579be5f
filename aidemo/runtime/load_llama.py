"""Loads a GGUF model with the context and the GPU layers that fit the free memory."""

import atexit
import inspect
import os
import re
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from aidemo.files import memory
from aidemo.files.gguf import Header, read_model
from aidemo.hub.names import projector_beside
from aidemo.machine import resources
from aidemo.machine.engine import has_flash_attention, import_llama_cpp
from aidemo.wording import say, size

_log_lock = threading.Lock()  # llama.cpp has one log for the whole process


def load_llama(path: Path, options: dict[str, Any]) -> Any:
    projector = options.pop("projector", projector_beside(path))
    image_tokens = options.pop("image_tokens", None)
    llm = _open(path, options)
    llm.projector, llm.image_tokens = projector, image_tokens  # a ChatSession looks for these
    return llm


def _open(path: Path, options: dict[str, Any]) -> Any:
    llama_cpp = import_llama_cpp()
    # Llama ignores options that it does not know, so a misspelt one would do nothing.
    known = inspect.signature(llama_cpp.Llama.__init__).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise ValueError(f"llama_cpp.Llama has no option {', '.join(unknown)}.")
    header = read_model(path)
    options = {
        "n_threads": resources.usable_cpus(),
        "n_threads_batch": resources.usable_cpus(),
        "flash_attn": has_flash_attention(),
        "seed": 1 + secrets.randbelow(2**31),  # the library's default repeats after each load
        "verbose": False,
        **options,
    }
    if options.get("lora_path"):
        options["lora_path"] = os.path.expanduser(options["lora_path"])
    with _ctrl_c_kept():
        with _llama_log(llama_cpp) as errors:
            options |= _fit(header, llama_cpp.llama_supports_gpu_offload(), options)
            try:
                if not options["verbose"]:
                    return llama_cpp.Llama(str(path), **options)
            except ValueError as error:
                reason = "".join(errors).strip() or str(error)
                lines = [f"llama.cpp could not load {path.name}:", reason, *_advice(reason)]
                raise ValueError("\n".join(lines)) from error
        return llama_cpp.Llama(str(path), **options)


def _advice(reason: str) -> list[str]:
    if re.search("unknown (model architecture|pre-tokenizer)", reason):
        return ["The model may be newer than this llama-cpp-python: upgrade that."]
    if re.search("out of memory|failed to allocate|unable to allocate", reason):
        fix = "Pass a smaller n_ctx or n_gpu_layers, or free some memory."
        return [fix, *resources.memory_holders()]
    return []


def _fit(header: Header, can_offload: bool, options: dict[str, Any]) -> dict[str, int]:
    """Choose the context and the GPU layers for the memory that is free now, and say so."""
    free_ram, gpus = resources.available_memory(), resources.gpus()
    free_gpu, chosen = None, {}
    if can_offload and gpus:
        free_gpu = sum(max(gpu.free_bytes - memory.CUDA_BYTES, 0) for gpu in gpus)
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
    notes = [resources.shortage(free_ram, free_gpu)] if plan.short else []
    # Weights are mapped from the file and can be read again. The rest must really be in RAM,
    # or the system kills the process without a word.
    rest = replace(plan.memory, weights=0, embeddings=0, layer_weights=[0] * count)
    needed = rest.split(offloaded)[0]
    if not options.get("offload_kqv", True):
        needed = max(needed, plan.memory.kv_cache)
    if needed > free_ram:
        shortage = resources.shortage(free_ram, free_gpu)
        raise MemoryError(f"{summary}\n{shortage}\nPass a smaller n_ctx, or free some memory.")
    if in_ram > free_ram:
        notes.append("The weights will be read from disk again and again: choose a smaller type.")
    if not can_offload and options.get("n_gpu_layers", bool(gpus)):
        notes.append("This llama-cpp-python cannot use a GPU. For one that can: aidemo install")
    if notes or "n_ctx" not in options or (can_offload and "n_gpu_layers" not in options):
        say("\n".join([summary, *notes]))
    return {"n_ctx": plan.n_ctx, "n_gpu_layers": plan.n_gpu_layers}


@contextmanager
def _llama_log(llama_cpp: Any) -> Iterator[list[str]]:
    """Keep llama.cpp's errors, which `verbose=False` throws away, and drop the rest of its log."""
    errors: list[str] = []
    # Private, so it is looked up first: failing later would leave llama.cpp a freed callback.
    usual = llama_cpp._logger.llama_log_callback

    @llama_cpp.llama_log_callback
    def keep(level: int, text: bytes, _: object) -> None:
        if level == 4:  # GGML_LOG_LEVEL_ERROR
            errors.append(text.decode(errors="replace"))

    with _log_lock:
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
