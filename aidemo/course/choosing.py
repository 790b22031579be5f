"""Settle a lesson's model in its set-up cell: a preset's first, or the learner's own.

A name that cannot work is refused here, with the reason, and not ten cells later.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from aidemo.course.presets import CHATTING
from aidemo.files.folder import model_root, sees
from aidemo.files.gguf import read_model
from aidemo.hub import download, names
from aidemo.hub.names import projector_beside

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
            return Choice(model, download.offers_gguf(names.parse(model), ask_hub))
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
    name = replace(name, path=model_root(name.path)) if name.path else name
    if role in CHATTING:
        is_gguf = download.offers_gguf(name)
        quant = name.quant or ("" if is_gguf else CHAT_TYPE)
        return Choice(str(replace(name, quant=quant)), is_gguf)
    name = replace(name, quant="")
    download.chosen_hub()  # so that the ValueError below can only mean "several GGUF files"
    with suppress(ValueError):
        if not download.offers_gguf(name):
            return Choice(str(name), is_gguf=False)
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
        folder = read_source(path)  # refuses what is damaged, or quantized already
        template = folder_template(folder)[1]
    else:
        template = read_model(path).metadata.get("tokenizer.chat_template", "")
    if role == "vision" and not (sees(path) or projector_beside(path)):
        raise ValueError(f"{model} cannot see images. Leave MODEL empty, or name a vision model.")
    if not template:
        raise ValueError(
            f"{model} has no chat template, so the lessons cannot chat with it. It is probably a "
            "base model: set MODEL to its Instruct version."
        )
