"""Tiny lessons for the tools to work on."""

from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tests.conftest import SMALL
from tools import lessons


def write_lesson(path, title="# A lesson", **code):
    """A title, the parameters, and a checked code cell for each keyword."""
    defaults = 'PRESET = "auto"\nLANG = "en"\n'
    defaults += f'print("Ready: {SMALL}, llama-cpp-python")'
    cells = [
        new_markdown_cell(title, id="title"),
        new_code_cell(defaults, id="parameters", metadata={"tags": ["parameters"]}),
    ]
    for name, source in code.items():
        cells.append(new_code_cell(source, id=name, metadata={"tags": ["nbval-check-output"]}))
    lessons.write(new_notebook(cells=cells), path)
    return path


def edit(path, cell_id, source):
    notebook = lessons.read(path)
    next(cell for cell in notebook.cells if cell.id == cell_id).source = source
    lessons.write(notebook, path)
