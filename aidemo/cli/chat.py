"""`aidemo chat`: read the options and open the model. The conversation is in terminal.py."""

import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from typer import Option

import aidemo

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"
HUBS = re.compile(r"(www\.)?(huggingface\.co|hf\.co|hf-mirror\.com|modelscope\.(cn|ai))")
PAGE = re.compile(r"/(blob|resolve|tree)/|^/v\w+/(?!openai$|v\d+$)[^/]+$")  # a file, or owner/repo


def chat(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A file, a folder, owner/repo[:QUANT], or a server's URL.")
    ] = DEFAULT_MODEL,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    history: Annotated[Path | None, Option(help="Resume from here, and save each turn.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest reply, in tokens.")] = None,
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this much probability.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    min_p: Annotated[float | None, Option(help="Skip tokens below this share of the best.")] = None,
    repeat_penalty: Annotated[float | None, Option(help="Above 1 discourages repeats.")] = None,
    seed: Annotated[int | None, Option(help="Makes replies repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End a reply at this text; repeatable.")] = None,
    thinking: Annotated[bool | None, Option(help="Switch a thinking model's reasoning.")] = None,
    n_ctx: Annotated[int | None, Option(help="Context size, for a GGUF model.")] = None,
    served_model: Annotated[str | None, Option(help="Which of a server's models to use.")] = None,
    api_key_env: Annotated[str | None, Option(help="The variable with the server's key.")] = None,
) -> None:
    """Chat with a model or an OpenAI-compatible server.

    Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands. Piped input is one
    message, and only the reply goes to standard output.
    """
    from aidemo.cli import terminal

    piped = None if sys.stdin.isatty() else terminal.read_pipe()
    with redirect_stdout(sys.stderr):  # Libraries print while they load; that is not the reply.
        llm = open_model(model, n_ctx, served_model, api_key_env)
    ours = ("model", "history", "n_ctx", "served_model", "api_key_env")  # the rest are the chat's
    options = {k: v for k, v in context.params.items() if k not in ours and v not in (None, (), [])}
    conversation = terminal.Terminal(llm, history, **options)
    if piped is None:
        conversation.run()
    else:
        conversation.answer(piped)


def open_model(model: str, n_ctx: int | None, served: str | None, key_name: str | None) -> Any:
    if not is_server(model):
        if served or key_name:
            raise ValueError("--served-model and --api-key-env need a server's URL as the model.")
        return aidemo.load(model, **({} if n_ctx is None else {"n_ctx": n_ctx}))
    if n_ctx is not None:
        raise ValueError("--n-ctx cannot change a server's context. Set it where that starts.")
    if key_name and not os.environ.get(key_name):
        # The name is not repeated here, because it may be the key itself, given by mistake.
        raise ValueError("--api-key-env takes the name of a variable that is set, with no $.")
    return aidemo.connect(model, model=served, api_key=os.environ[key_name] if key_name else None)


def is_server(model: str) -> bool:
    """Tell a server's URL, which is bare or ends in /v1, from a pasted page of a model hub."""
    if not model.lower().startswith(("http://", "https://")):
        return False
    host, path = urlsplit(model).hostname or "", urlsplit(model).path.rstrip("/")
    if HUBS.fullmatch(host) or PAGE.search(path):
        return False
    return not path or bool(re.search(r"/v\d+(alpha|beta)?\d*(/|$)", path))
