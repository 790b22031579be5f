"""A model name to local files (`fetch`), and to a loaded model (`load`).

Downloads are in `files.hub`, the memory plan in `files.memory`, converting in `quantize`.
"""

import atexit
import inspect
import json
import os
import re
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from aidemo.chat import forks  # noqa: F401  (keeps a loaded model usable in a forked process)
from aidemo.files import conversions, hub, memory, names
from aidemo.files.atomic import one_at_a_time
from aidemo.files.gguf import Header, read_model, shards
from aidemo.files.words import say, size
from aidemo.machine import resources
from aidemo.machine.engine import has_flash_attention, import_llama_cpp
from aidemo.machine.extras import require

_log_lock = threading.Lock()  # llama.cpp has one log for the whole process


def fetch(
    model: str | os.PathLike[str], *, trust_remote_code: bool = False, update: bool = False
) -> Path:
    """The local GGUF file or transformers folder for a name, downloaded and converted once.

    update: ask the hub again, and get the files that have changed or are damaged.

        fetch("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")
    """
    quant = names.parse(model).quant
    path = hub.locate(model, _type_to_make, update)
    if path.suffix in (".safetensors", ".json") and path.is_file():  # one file of a folder
        path = path.parent
    if path.is_dir() and quant:
        return _converted(path, quant, trust_remote_code)
    if path.is_dir() and any(path.glob("*.[gG][gG][uU][fF]")):
        path = hub.pick_in_folder(names.ModelName(path=path))
    if path.is_dir():
        return path
    if quant:
        names.require_type(path.name, quant)
    return shards(path)[0]


def load(model: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any) -> Any:
    """A `llama_cpp.Llama` for GGUF, or a text-generation pipeline for safetensors, GPTQ and AWQ.

    Options go to `Llama(...)` or `transformers.pipeline(...)`, and win over our defaults.

        llm = load("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0", n_ctx=2048)
    """
    path = fetch(model, trust_remote_code=trust_remote_code)
    with explained(path):
        if not path.is_dir():
            return _load_llama(path, options)
        pipeline = _load_pipeline(path, trust_remote_code, options)
    from aidemo.files.checks import check_files

    # transformers loads many a broken folder without an error, and then talks nonsense.
    for finding in check_files(path):
        if finding.severity == "error":
            say(f"{path.name} loaded, but the doctor finds this {finding}")
    return pipeline


def _type_to_make(quant: str) -> str:
    """llama.cpp's spelling of a type. Raises unless this installation can make it."""
    from aidemo.quantize.gguf import gguf_type

    quant = gguf_type(quant)
    require("transformers")
    return quant


def _converted(folder: Path, quant: str, trust_remote_code: bool) -> Path:
    if made := conversions.find(folder, quant):
        return made
    from aidemo.quantize.gguf import make_gguf
    from aidemo.quantize.source import model_name

    quant = _type_to_make(quant)
    out = conversions.place(folder) / f"{model_name(folder)}-{quant}.gguf"
    shelf = out.parents[1]
    with one_at_a_time(shelf.with_suffix(".lock")), explained(folder):
        if not out.exists():  # another process may have made it while we waited
            for killed in shelf.glob("*/.*.gguf.*.partial"):
                shutil.rmtree(killed, ignore_errors=True)
            make_gguf(folder, out, quant, trust_remote_code=trust_remote_code)
            if earlier := [file for file in shelf.glob("*/*.gguf") if file.parent != out.parent]:
                taken = size(sum(file.stat().st_size for file in earlier))
                say(f"Conversions of its earlier files are kept in {shelf}, and take {taken}.")
    return out


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """When the work fails and the files are at fault, say that before the library's words."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        findings = []
        with suppress(Exception):  # an error in the checks must not hide the real one
            from aidemo.files.checks import check_files

            findings = [each for each in check_files(path) if each.severity == "error"]
        if not findings and isinstance(error, OSError | ValueError | ImportError | RuntimeError):
            raise
        lines = [f"- {each.file}: {each.message}\n  Fix: {each.fix}" for each in findings]
        raise ValueError(
            "\n".join([f"{path} cannot be loaded.", *lines, f"{type(error).__name__}: {error}"])
        ) from error


def _load_llama(path: Path, options: dict[str, Any]) -> Any:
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
    with _ctrl_c_kept(), _llama_log(llama_cpp) as errors:
        options |= _fit(header, llama_cpp.llama_supports_gpu_offload(), options)
        if not options["verbose"]:
            try:
                return llama_cpp.Llama(str(path), **options)
            except ValueError as error:
                raise ValueError(_why_llama_failed(path, "".join(errors) or str(error))) from error
    with _ctrl_c_kept():
        return llama_cpp.Llama(str(path), **options)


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
    summary = (
        f"{header.path.name}: context of {plan.n_ctx} tokens, {where}, "
        f"about {size(in_ram + on_gpu)}."
    )
    notes = [_shortage(free_ram, free_gpu)] if plan.short else []
    # Weights are mapped from the file and can be read again. The rest must really be in RAM,
    # or the system kills the process without a word.
    needed = plan.memory.without_weights().split(offloaded)[0]
    if not options.get("offload_kqv", True):
        needed = max(needed, plan.memory.kv_cache)
    if needed > free_ram:
        shortage = _shortage(free_ram, free_gpu)
        raise MemoryError(f"{summary}\n{shortage}\nPass a smaller n_ctx, or free some memory.")
    if in_ram > free_ram:
        notes.append("The weights will be read from disk again and again: choose a smaller type.")
    if not can_offload and options.get("n_gpu_layers", bool(gpus)):
        notes.append("This llama-cpp-python cannot use a GPU. For one that can: aidemo install")
    if notes or "n_ctx" not in options or (can_offload and "n_gpu_layers" not in options):
        say("\n".join([summary, *notes]))
    return {"n_ctx": plan.n_ctx, "n_gpu_layers": plan.n_gpu_layers}


def _shortage(free_ram: int, free_gpu: int | None) -> str:
    on_gpu = "" if free_gpu is None else f" and {size(free_gpu)} of GPU memory"
    lines = [f"Memory is short: {size(free_ram)} of RAM{on_gpu} free.", *resources.memory_holders()]
    return "\n  ".join(lines)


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


def _why_llama_failed(path: Path, reason: str) -> str:
    message = f"llama.cpp could not load {path.name}:\n{reason.strip()}"
    if re.search("unknown (model architecture|pre-tokenizer)", reason):
        return f"{message}\nThe model may be newer than this llama-cpp-python: upgrade that."
    if re.search("out of memory|failed to allocate|unable to allocate", reason):
        fix = "Pass a smaller n_ctx or n_gpu_layers, or free some memory."
        return "\n".join([message, fix, *resources.memory_holders()])
    return message


def _load_pipeline(folder: Path, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    method = str((config.get("quantization_config") or {}).get("quant_method", "")).lower()
    packed = method in ("gptq", "awq")
    require("quantize" if packed else "transformers")
    import transformers

    from aidemo.quantize.packed import quiet_gptqmodel

    defaults = placement(folder, packed)
    # transformers refuses a setting that is given twice, under either of its names.
    given = {*options, *options.get("model_kwargs", {})}
    for key, other in (("device_map", "device"), ("dtype", "torch_dtype")):
        if given & {key, other}:
            defaults.pop(key)
    with quiet_gptqmodel() if packed else nullcontext():
        return transformers.pipeline(
            "text-generation",
            model=str(folder),
            trust_remote_code=trust_remote_code,
            **defaults,
            **options,
        )


def placement(folder: Path, packed: bool) -> dict[str, Any]:
    import torch

    if torch.cuda.is_available():
        # A T4 only emulates bfloat16, and the GPTQ and AWQ kernels are written for float16.
        native = torch.cuda.get_device_capability()[0] >= 8 and not packed
        return {"device_map": "auto", "dtype": "bfloat16" if native else "float16"}
    if packed:  # gptqmodel's CPU kernels are made for bfloat16; float32 can be ten times slower
        return {"device_map": "cpu", "dtype": "bfloat16"}
    if torch.backends.mps.is_available():
        return {"device_map": "mps", "dtype": "float16"}
    stored = sum(p.stat().st_size for p in folder.iterdir() if p.suffix in (".safetensors", ".bin"))
    free = resources.available_memory()
    # Most CPUs are fastest in float32, which takes twice the room of the 16-bit files.
    if 2.5 * stored <= free:
        return {"device_map": "cpu", "dtype": "float32"}
    say(f"Loading {size(stored)} of weights in bfloat16 to save memory.\n{_shortage(free, None)}")
    return {"device_map": "cpu", "dtype": "bfloat16"}
