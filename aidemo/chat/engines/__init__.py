"""What writes the reply: llama.cpp, a transformers pipeline or a server."""

import sys
from typing import Any

from .base import Engine


def engine_for(llm: Any, template: str | None, thinking: bool | None) -> Engine:
    # A library that was never imported cannot have made this object, so none is imported here.
    if "llama_cpp" in sys.modules and isinstance(llm, sys.modules["llama_cpp"].Llama):
        from .llama import LlamaEngine

        return LlamaEngine(llm, template, thinking)
    if getattr(llm, "task", None) == "text-generation":
        from .pipeline import PipelineEngine

        return PipelineEngine(llm, template, thinking)
    from .connection import Server
    from .server import ServerEngine

    if isinstance(llm, Server):
        return ServerEngine(llm, template, thinking)
    raise TypeError(
        "Expected a llama_cpp.Llama, a transformers text-generation pipeline or connect(url), "
        f"not {type(llm).__name__}. Load a model name first: llm = aidemo.load(name)."
    )
