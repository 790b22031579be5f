"""Multi-turn chat with a llama.cpp model, a transformers pipeline or a server.

This folder imports nothing else from aidemo. Copy it next to a script, under any name,
and it works with only the engine's own library installed.
"""

from .engines.connection import connect
from .errors import ContextOverflowError, NonFiniteLogitsError, SchemaError, TemplateError
from .handlers import Handler, NotebookHandler, PlainHandler, handle_stream_output
from .many import ask_many
from .reply import Piece, Reply, ToolCall
from .session import ChatSession

__all__ = ["ChatSession", "Piece", "Reply", "ToolCall", "ask_many", "connect"]
__all__ += ["Handler", "NotebookHandler", "PlainHandler", "handle_stream_output"]
__all__ += ["ContextOverflowError", "NonFiniteLogitsError", "SchemaError", "TemplateError"]
