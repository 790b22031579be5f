"""A program that follows a released manual keeps working.

Each .txt file here is the Python of one page of release 0.1.0's docs. Never edit them.
"""

import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

NAMED_IN_PROSE = """
chat.shelf.SHELF_BYTES compare.compare course.exercises.exercise course.made.made_model
course.widget.ChatPanel doctor.diagnose doctor.repair files.gguf.read_model files.memory.predict
quantize.quantize ChatSession.load Reply ask_many connect fetch handle_stream_output load setup
chat.ContextOverflowError chat.Handler chat.NotebookHandler chat.PlainHandler chat.TemplateError
"""


@pytest.mark.parametrize("name", NAMED_IN_PROSE.split())
def test_documented_name_is_where_it_was(name):
    assert resolve_name(f"aidemo.{name}") is not None


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(Path(__file__).parent.glob("*.txt")), ids=lambda p: p.stem)
def test_examples_run_unchanged(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_bytes(page.read_bytes())
    subprocess.run([sys.executable, script], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
