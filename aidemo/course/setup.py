"""A lesson's first call: install what it lacks, and choose its models and prompts."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aidemo.course import presets
from aidemo.course.presets import CHATTING, PRESETS, PUBLISHED, best_guess, candidates
from aidemo.files.folder import read_folder
from aidemo.hub import download, names
from aidemo.loading import fetch
from aidemo.machine import extras
from aidemo.machine.engine import EngineState, import_llama_cpp, probe
from aidemo.machine.facts import Machine, describe
from aidemo.machine.install import carry_out, packages, plan_here
from aidemo.machine.install.plan import Options, fits, slow_start
from aidemo.machine.platforms import DATA, home, platform_name


@dataclass(frozen=True)
class Lesson:
    preset: str
    chat_model: str
    source_model: str
    gptq_model: str | None  # a published checkpoint of the source; None means made on the spot
    awq_model: str | None
    lang: str
    prompts: dict[str, Any] = field(repr=False)
    folder: Path = field(repr=False)  # for the files that a lesson writes

    def require_weights(self, *endings: str) -> None:
        """Refuse a source model in which no tensor's name has one of these endings."""
        folder = read_folder(download.locate(names.parse(self.source_model)))
        if not any(name.endswith(endings) for name in folder.tensors):
            raise ValueError(
                f"This lesson looks inside the model, and {self.source_model} has no {endings[0]}. "
                "Leave MODEL empty, or choose a Llama, Mistral, Qwen or Granite in safetensors."
            )


def setup(
    *needs: str,
    role: str | None = None,
    preset: str = "auto",
    model: str = "",
    lang: str = "en",
    hub: str | None = None,
    engine: bool = True,
) -> Lesson:
    """Get this machine ready for a lesson, installing the missing parts of the extras in `needs`.

    `role` names the model to check and to install for: "chat", "tools" or "vision" for
    `chat_model`, "source" or "patient" for `source_model`. `model` replaces the preset's models,
    `hub` sets AIDEMO_HUB, and `engine=False` leaves llama-cpp-python alone.
    """
    role = role and _one_of("role", role, (*CHATTING, "source", "patient"))
    preset = _one_of("preset", preset, ("auto", *PRESETS))
    if preset == "auto":
        preset = _one_of("AIDEMO_PRESET", os.getenv("AIDEMO_PRESET") or "auto", ("auto", *PRESETS))
    lang = _one_of("lang", re.split("[-_]", lang)[0], ("en", "zh"))
    extras.requirements(*needs)  # a misspelt extra is refused before anything is installed
    if hub:
        os.environ["AIDEMO_HUB"] = hub
    if os.environ.get("AIDEMO_HUB", "").strip().lower() == "modelscope":
        needs = (*needs, "modelscope")
    if platform_name() == "autodl" and "HF_HOME" not in os.environ:
        # aidemo's own downloads go to the data disk. This sends the libraries' there too.
        os.environ.setdefault("HF_HUB_CACHE", str(home() / "huggingface" / "hub"))

    before, machine = packages.versions(), describe()
    state = _install_engine(machine) if engine and not fits(machine) else machine.engine
    packages.install(extras.requirements("", *needs), machine)
    packages.check_restart(before)

    own, offloads = model.strip(), bool(state.gpus)
    offered = candidates(preset, role or "chat", lang, offloads)
    if role:
        model = _settle(role, own, list(offered), machine, can_convert=state.works)
    else:
        model = own or best_guess(offered, ask_hub=True)
    if engine and "CUDA" in state.features:
        import_llama_cpp()  # finds CUDA's libraries, so that a plain `import llama_cpp` works
    if note := slow_start(machine, state):
        print(note)
    print(f"Ready: {model}, llama-cpp-python {state}.")

    # The role that was not asked for gets a model too, but without a question to the hub.
    other_role = "source" if role in (*CHATTING, None) else "chat"
    other = own or best_guess(candidates(preset, other_role, lang, offloads), False)
    chat, source = (model, other) if other_role == "source" else (other, model)
    return _lesson(offered.get(model) or next(iter(offered.values())), chat, source, lang)


def _settle(role: str, own: str, offered: list[str], machine: Machine, can_convert: bool) -> str:
    """The name of the model for this role, once all that it needs is installed."""
    if own:
        model, is_gguf = presets.own_model(own, role)
        presets.check_usable(model, role)
    else:
        model, is_gguf = presets.first_served(offered)
        if model != offered[0]:
            print(f"{offered[0]} cannot be had here, so the next best is used.")
    if not is_gguf:
        before = packages.versions()
        packages.install(extras.requirements("transformers"), machine)
        packages.check_restart(before)
    if own and can_convert:
        fetch(model)  # the converter has its own reasons to refuse
    return model


def _one_of(setting: str, value: str, choices: tuple[str, ...]) -> str:
    if value.strip().lower() not in choices:
        raise ValueError(f"{setting} is one of {', '.join(choices)}, not {value!r}.")
    return value.strip().lower()


def _install_engine(machine: Machine) -> EngineState:
    plan = plan_here(machine, Options(compile_cuda=False))
    carry_out(plan)
    state = probe()
    if machine.gpus and not state.gpus:
        advice = plan.notes or ["To compile for it, run lesson 01 or: aidemo install"]
        print("The GPU is not in use yet.", *advice, sep="\n")
    return state


def _lesson(preset: str, chat: str, source: str, lang: str) -> Lesson:
    source = re.sub(r":[\w-]+$", "", source)  # quantizing starts from the model without its type
    published = PUBLISHED.get(source, {})
    prompts = {
        key: texts[lang]
        for path in sorted((DATA / "prompts").glob("*.json"))
        for key, texts in json.loads(path.read_text(encoding="utf-8-sig")).items()
    }
    folder = home() / "lessons"
    folder.mkdir(parents=True, exist_ok=True)
    gptq, awq = published.get("gptq"), published.get("awq")
    return Lesson(preset, chat, source, gptq, awq, lang, prompts, folder)
