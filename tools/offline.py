"""Downloads and makes all that a preset's lessons need, so that they then run with no network."""

import argparse

import aidemo
from aidemo.course.made import made_model
from aidemo.course.presets import PRESETS
from aidemo.hub.llama_source import llama_source

# Lesson 14 names these, and converts its edition's model itself.
EMBEDDING_MODELS = {
    "en": "sentence-transformers/all-MiniLM-L6-v2",
    "zh": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}


def prepare(preset: str, lang: str = "en") -> None:
    chat = aidemo.setup("course", role="chat", preset=preset, lang=lang)
    aidemo.fetch(chat.chat_model)
    for role in ("tools", "vision"):
        aidemo.fetch(aidemo.setup(role=role, preset=preset, lang=lang).chat_model)
    aidemo.fetch(EMBEDDING_MODELS[chat.lang])
    llama_source()  # It holds the converter, with which lessons make their own GGUF files.
    for role, methods in {"source": ("rtn", "gptq", "awq"), "patient": ("rtn",)}.items():
        lesson = aidemo.setup(role=role, preset=preset, lang=lang)
        aidemo.fetch(lesson.source_model)
        for method in methods:
            made_model(lesson, method)
            print(f"Have {lesson.source_model} as {method.upper()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="", choices=["", "auto", *PRESETS])
    parser.add_argument("--edition", default="en")
    args = parser.parse_args()
    prepare(args.preset or "auto", args.edition)
