"""Every command explains itself, and does so without importing the libraries that take time."""

import subprocess
import sys

import pytest
import typer

from aidemo.cli import app

COMMANDS = typer.main.get_command(app).commands

# Prints the help, then each module that this loaded beyond those of the smallest typer program.
PROBE = """
import sys, typer
def example(number: int = 1): ...
bare = typer.Typer(rich_markup_mode=None)
bare.command("one")(example)
bare.command("two")(example)
bare(["one", "--help"], standalone_mode=False)
before = set(sys.modules)
from aidemo.cli import app
for command in [[], *([name] for name in sys.argv[1:])]:
    assert app([*command, "--help"], standalone_mode=False) == 0
print(*(set(sys.modules) - before), file=sys.stderr)
"""


def test_help_imports_only_the_standard_library_and_typer():
    result = subprocess.run(
        [sys.executable, "-c", PROBE, *COMMANDS], capture_output=True, text=True, check=True
    )
    assert result.stdout.count("Usage:") == len(COMMANDS) + 2
    light = {*sys.stdlib_module_names, "typer", "click", "pydantic"}
    others = [
        name
        for name in result.stderr.split()
        if name.partition(".")[0] not in light and not f"{name}.".startswith("aidemo.cli.")
    ]
    header_readers = ["aidemo.files", "aidemo.files.gguf", "aidemo.files.memory"]
    assert sorted(others) == ["aidemo", *header_readers, "aidemo.wording"]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_each_of_its_parameters_are_explained(name):
    command = COMMANDS[name]
    assert command.help
    assert [parameter.name for parameter in command.params if not parameter.help] == []
