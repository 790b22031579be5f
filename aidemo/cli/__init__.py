"""The `aidemo` command. Each command imports its work when it runs, so that --help is instant."""

import io
import os
import sys

import typer

from aidemo.cli import chat, machine, model_files
from aidemo.wording import printable

app = typer.Typer(
    help="Run quantized language models yourself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    machine.env,
    machine.install,
    chat.chat,
    model_files.inspect,
    model_files.quantize,
    model_files.compare,
    model_files.doctor,
    model_files.repair,
):
    app.command()(command)


def main() -> None:
    # A file or a pipe gets UTF-8 whatever the locale. A terminal shows what it can.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        app(prog_name="aidemo")
    except (OSError, ValueError, ImportError, MemoryError, RuntimeError) as error:
        if os.environ.get("AIDEMO_DEBUG"):
            raise
        sys.exit(f"Error: {printable(str(error))}")  # it may quote a model's file
