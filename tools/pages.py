"""HTML copies of executed lessons, with an index, to read or hand out without Jupyter."""

import os
import re
from html import escape
from pathlib import Path

from nbconvert import HTMLExporter
from nbformat import NotebookNode
from nbformat.v4 import new_raw_cell

from aidemo.files.atomic import building
from tools import lessons, outputs
from tools.run import Result

RELATIVE_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+(?=[)#])")
HEADINGS = ("Lesson", "Preset", "Result", "Time", "Peak memory", "Model")
INDEX = """<!doctype html>
<meta charset="utf-8">
<title>Executed lessons</title>
<style>
body {{ font: 16px sans-serif; margin: 2em }}
td, th {{ padding: .3em 1em; text-align: left }}
</style>
<h1>Executed lessons</h1>
<table>
<tr><th>{headings}<th>Error
{rows}
</table>
"""


def write_page(executed: Path, source_folder: Path, result: Result) -> None:
    """Links to lessons that were executed lead to their pages, and others to the original files."""

    def relink(link: re.Match[str]) -> str:
        if (executed.parent / link[0]).is_file() and link[0].endswith(".ipynb"):
            return link[0].removesuffix(".ipynb") + ".html"
        return Path(os.path.relpath(source_folder / link[0], executed.parent)).as_posix()

    notebook = lessons.read(executed)
    outputs.clean(notebook)
    for cell in lessons.prose_cells(notebook):
        cell.source = RELATIVE_LINK.sub(relink, cell.source)
    if result.error:  # A dead kernel or an interrupt leaves no error in any cell.
        _mark_failure(notebook, result)
    page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": executed.stem}})
    executed.with_suffix(".html").write_text(page, encoding="utf-8")


def _mark_failure(notebook: NotebookNode, result: Result) -> None:
    """Say so at the top of the page, and again under the cell that was running."""
    text = escape(f"This run FAILED, and later cells did not run. {result.failure()}")
    banner = f'<pre style="color:#d55e00;font-weight:bold;white-space:pre-wrap">{text}</pre>'
    failed = [number for number, cell in enumerate(notebook.cells, 1) if cell.id == result.cell]
    for position in (*failed, 0):
        notebook.cells.insert(
            position, new_raw_cell(banner, metadata={"raw_mimetype": "text/html"})
        )


def write_index(results: list[Result], folder: Path) -> None:
    rows = []
    for result in results:
        name, *rest = map(escape, (*result.columns(), result.failure()))
        if (folder / f"{result.lesson}.html").exists():
            name = f'<a href="{name}.html">{name}</a>'
        rows.append("<tr><td>" + "<td>".join((name, *rest)))
    page = INDEX.format(headings="<th>".join(HEADINGS), rows="\n".join(rows))
    with building(folder / "index.html") as file:
        file.write_text(page, encoding="utf-8")
