"""Settle a lesson's model in its set-up cell: a preset's first, or the learner's own.

A name that cannot work is refused here, with the reason, and not ten cells later.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from aidemo.files import hub, names

CHAT_TYPE = "Q8_0"  # for a name without a type: hard to tell from the original, at half the size


@dataclass(frozen=True)
class Choice:
    model: str
    is_gguf: bool  # False: safetensors, which need PyTorch even if only to be converted


def first_served(models: Iterable[str], ask_hub: bool = True) -> Choice:
    """The first that is downloaded already, or that the hub will send. Else the first's error."""
    errors = []
    for model in models:
        try:
            return Choice(model, hub.offers_gguf(names.parse(model), ask_hub))
        except OSError as error:
            errors.append(error)
            if isinstance(error, ConnectionError):  # each further try would wait as long
                ask_hub = False
    raise errors[0]


def best_guess(models: Iterable[str], ask_hub: bool) -> str:
    """For a role that the caller did not ask about, where no failure is worth an error."""
    with suppress(OSError, ValueError):
        return first_served(models, ask_hub).model
    return next(iter(models))


def own_model(model: str, role: str) -> Choice:
    """The learner's name in the form that this role needs: with a type to chat, else without."""
    name = names.parse(model)
    if name.path and name.path.suffix in (".safetensors", ".json") and name.path.is_file():
        name = replace(name, path=name.path.parent)
    if role == "chat":
        is_gguf = hub.offers_gguf(name)
        return Choice(
            str(name if is_gguf or name.quant else replace(name, quant=CHAT_TYPE)), is_gguf
        )
    name = replace(name, quant="")
    hub.chosen_hub()  # so that the ValueError below can only mean "several GGUF files"
    with suppress(ValueError):
        if not hub.offers_gguf(name):
            return Choice(str(name), is_gguf=False)
    raise ValueError(
        f"{model} is a finished GGUF model, and this lesson starts from unquantized safetensors "
        "weights. Set MODEL to the original, whose name usually has no -GGUF, or leave it empty."
    )


def check_usable(model: str) -> None:
    """Download the learner's model, and refuse one that no lesson could use. Needs no PyTorch."""
    from aidemo.files.checks.folder import read_folder
    from aidemo.files.checks.template import folder_template
    from aidemo.files.gguf import read_model
    from aidemo.quantize.gguf import gguf_type
    from aidemo.quantize.source import read_config

    path = hub.locate(model, check_type=gguf_type)
    if path.is_dir():
        gguf_type(names.parse(model).quant or CHAT_TYPE)
        read_config(path)  # refuses what is damaged, or quantized already
        template = folder_template(read_folder(path))[1]
    else:
        template = read_model(path).metadata.get("tokenizer.chat_template", "")
    if not template:
        raise ValueError(
            f"{model} has no chat template, so the lessons cannot chat with it. It is probably a "
            "base model: set MODEL to its Instruct version."
        )


def check_weights(model: str, endings: tuple[str, ...]) -> None:
    from aidemo.files.checks.folder import read_folder

    if not any(name.endswith(endings) for name in read_folder(hub.locate(model)).tensors):
        raise ValueError(
            f"This lesson looks inside the model, and {model} has no {endings[0]} in a "
            "safetensors file. Leave MODEL empty, or choose a model whose layers are named as in "
            "Llama, Mistral, Qwen or Granite."
        )
