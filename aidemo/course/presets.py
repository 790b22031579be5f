"""Which model a lesson uses: a preset's first that can be had, or the learner's own."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from aidemo.files.folder import model_root, sees
from aidemo.files.gguf import read_model
from aidemo.hub import download, names

CHAT_TYPE = "Q8_0"  # for a name without a type: hard to tell from the original, at half the size
_SMOL, _GRANITE = "HuggingFaceTB/SmolLM2", "ibm-granite/granite-4.0-350m"
_QWEN, _SMALL_QWEN = "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"
# For each role, the models in order of merit. A ready GGUF comes before a conversion, because it
# needs no PyTorch. "source" is the safetensors model that quantizing starts from.
PRESETS = {
    "smol": {
        "chat": [f"{_SMOL}-360M-Instruct-GGUF:Q8_0", f"{_SMOL}-360M-Instruct:Q8_0"],
        "source": [f"{_SMOL}-135M-Instruct"],
    },
    "chinese": {
        "chat": [f"{_SMALL_QWEN}-GGUF:Q8_0", f"{_GRANITE}:Q8_0"],
        "source": [_SMALL_QWEN, _GRANITE],
    },
    "qwen": {"chat": [f"{_QWEN}-GGUF:Q4_K_M"], "source": [_QWEN]},
    "mistral": {"chat": ["bartowski/Mistral-7B-Instruct-v0.3-GGUF:Q4_K_M"], "source": [_QWEN]},
}
VISION = ["ggml-org/SmolVLM-256M-Instruct-GGUF:Q8_0", "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"]
FOR_A_CPU = {"en": "smol", "zh": "chinese"}
CHATTING = ("chat", "tools", "vision")  # the roles that settle a lesson's chat_model
# Checkpoints from the source's own publisher. Those of other models are made on the spot.
PUBLISHED = {
    source: {"gptq": f"{source}-GPTQ-Int4", "awq": f"{source}-AWQ"}
    for source in (_QWEN, _SMALL_QWEN)
}


def candidates(preset: str, role: str, lang: str, offloads: bool) -> dict[str, str]:
    """The models that may play a role, best first, each with the name of its preset.

    Only "auto" goes on from one preset to the next. Lesson 10's "patient" is copied many
    times, so it always comes from a small one.
    """
    tried = [preset]
    if preset == "auto":
        tried = ["qwen", FOR_A_CPU[lang]] if offloads else [FOR_A_CPU[lang]]
    if role == "patient" and preset not in FOR_A_CPU.values():
        tried = [FOR_A_CPU[lang]]
    if role == "tools":  # the lesson reads the calls of Qwen and Granite by hand
        tried = [{"smol": "chinese", "mistral": "qwen"}.get(name, name) for name in tried]
    if role == "vision":
        return dict.fromkeys(VISION, tried[0])
    kind = "chat" if role in CHATTING else "source"
    return {model: name for name in tried for model in PRESETS[name][kind]}


def first_served(models: Iterable[str], ask_hub: bool = True) -> tuple[str, bool]:
    """The first that is downloaded already or that the hub will send, and whether it is GGUF."""
    errors = []
    for model in models:
        try:
            return model, download.offers_gguf(names.parse(model), ask_hub)
        except OSError as error:
            errors.append(error)
            if isinstance(error, ConnectionError):  # each further try would wait as long
                ask_hub = False
    raise errors[0]


def best_guess(models: Iterable[str], ask_hub: bool) -> str:
    """For a role that the caller did not ask about, where no failure is worth an error."""
    with suppress(OSError, ValueError):
        return first_served(models, ask_hub)[0]
    return next(iter(models))


def own_model(model: str, role: str) -> tuple[str, bool]:
    """The learner's name as this role needs it (with a type only to chat), and if it is GGUF."""
    name = names.parse(model)
    name = replace(name, path=model_root(name.path)) if name.path else name
    if role in CHATTING:
        is_gguf = download.offers_gguf(name)
        quant = name.quant or ("" if is_gguf else CHAT_TYPE)
        return str(replace(name, quant=quant)), is_gguf
    name = replace(name, quant="")
    download.chosen_hub()  # so that the ValueError below can only mean "several GGUF files"
    with suppress(ValueError):
        if not download.offers_gguf(name):
            return str(name), False
    raise ValueError(
        f"{model} is a finished GGUF model, and this lesson starts from unquantized safetensors "
        "weights. Set MODEL to the original, whose name usually has no -GGUF, or leave it empty."
    )


def check_usable(model: str, role: str) -> None:
    """Download the learner's model, and refuse one that no lesson could use. Needs no PyTorch."""
    from aidemo.checks.template import folder_template
    from aidemo.quantize.source import read_source
    from aidemo.quantize.to_gguf import gguf_type

    path = download.locate(name := names.parse(model), check_type=gguf_type)
    if path.is_dir():
        gguf_type(name.quant or CHAT_TYPE)
        template = folder_template(read_source(path))[1]  # refuses what is damaged, or quantized
    else:
        template = read_model(path).metadata.get("tokenizer.chat_template", "")
    if role == "vision" and not (sees(path) or names.projector_beside(path)):
        raise ValueError(f"{model} cannot see images. Leave MODEL empty, or name a vision model.")
    if not template:
        raise ValueError(f"{model} has no chat template. Set MODEL to its Instruct version.")
