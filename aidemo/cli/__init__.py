"""The `aidemo` command. Each command imports its work when it runs, so that --help is instant."""

import io
import os
import sys

import typer

from aidemo.cli import chat, compare, doctor, inspect, machine, quantize
from aidemo.wording import printable

app = typer.Typer(
    help="Run quantized language models yourself.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(machine.env)
app.command()(machine.install)
app.command()(chat.chat)
app.command()(inspect.inspect)
app.command()(quantize.quantize)
app.command()(compare.compare)
app.command()(doctor.doctor)
app.command()(doctor.repair)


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
