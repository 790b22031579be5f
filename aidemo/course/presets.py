"""Which models the lessons use. Each list is in order of merit.

A publisher's ready GGUF comes before a conversion, because it needs no PyTorch.
"""

_SMOL, _GRANITE = "HuggingFaceTB/SmolLM2", "ibm-granite/granite-4.0-350m"
_QWEN, _SMALL_QWEN = "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"
# For each role, the models. "source" is the safetensors model that quantizing starts from.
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
    names = [preset]
    if preset == "auto":
        names = ["qwen", FOR_A_CPU[lang]] if offloads else [FOR_A_CPU[lang]]
    if role == "patient" and preset not in FOR_A_CPU.values():
        names = [FOR_A_CPU[lang]]
    if role == "tools":  # SmolLM2's template has no place for them
        names = ["chinese" if name == "smol" else name for name in names]
    if role == "vision":
        return dict.fromkeys(VISION, names[0])
    kind = "chat" if role in CHATTING else "source"
    return {model: name for name in names for model in PRESETS[name][kind]}
