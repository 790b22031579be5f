"""Makes a run's outputs fit to store: no local paths, progress bars, fragments or timings."""

import re
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

from nbformat import NotebookNode

from aidemo.machine.platforms import home
from tools import lessons

WIDGET = "application/vnd.jupyter.widget-view+json"
CURSOR_MOVE = re.compile(r"\x1b\[[0-9;?]*[A-Za-ln-z]")
PROGRESS_BAR = re.compile(r"\d%\|.*\||\[\d+:\d\d(<[\d:?]+)?, .*(/s|s/it)\b")
KEPT_METADATA = ("tags", "wrong_answer", "translates")


def without_local_paths(text: str) -> str:
    """Write this machine's folders as any reader would know them."""
    names = {
        str(home()): "~/.cache/aidemo",
        str(lessons.ROOT): ".",
        sys.prefix: ".venv",
        tempfile.gettempdir(): "$TMPDIR",
        str(Path.home()): "~",
    }
    for folder in sorted(names, key=len, reverse=True):
        # AutoDL's data disk is a fact that lessons teach, even where /root is home.
        whole = rf"(?<![a-z]){re.escape(folder)}(?![\w-]|/autodl-)"
        text = re.sub(whole, names[folder], text)
    return text


def as_displayed(text: str) -> str:
    """What a terminal is left showing, less the progress bars."""
    lines = CURSOR_MOVE.sub("", text).split("\n")
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return "\n".join(line for line in shown if not PROGRESS_BAR.search(line))


def _merge_streams(outputs: list[NotebookNode]) -> list[NotebookNode]:
    merged: list[NotebookNode] = []
    for output in outputs:
        if merged and "name" in output and merged[-1].get("name") == output.name:
            merged[-1].text += output.text
        else:
            merged.append(output)
    return merged


def _scrub(output: NotebookNode) -> bool:
    """Clean one output in place, and say whether anything in it is worth keeping."""
    if output.output_type == "error":
        return True
    if output.output_type == "stream":
        output.text = without_local_paths(as_displayed(output.text))
        return bool(output.text.strip()) or (output.name == "stdout" and bool(output.text))
    # A widget cannot be drawn without its kernel, and its plain text is only a repr.
    if output.data.pop(WIDGET, None) and set(output.data) <= {"text/plain"}:
        return False
    for kind in output.data:
        if kind.startswith("text/"):
            output.data[kind] = without_local_paths(output.data[kind])
    # rich leaves blank displays behind its progress bars.
    return bool(output.data.get("text/plain", "?").strip())


def clean_outputs(outputs: list[NotebookNode]) -> list[NotebookNode]:
    kept = [output for output in _merge_streams(deepcopy(outputs)) if _scrub(output)]
    return _merge_streams(kept)  # A dropped bar may have stood between two fragments.


def clean(notebook: NotebookNode) -> None:
    """Clean a notebook in place. Cells are numbered in order, since nbval wants a number."""
    for cell in notebook.cells:
        cell.metadata = {key: cell.metadata[key] for key in KEPT_METADATA if cell.metadata.get(key)}
    for number, cell in enumerate(lessons.code_cells(notebook), start=1):
        cell.execution_count = number
        cell.outputs = clean_outputs(cell.outputs)
        for output in cell.outputs:
            if output.output_type == "execute_result":
                output.execution_count = number
