"""Runs the lessons under nbval: cells tagged nbval-check-output must repeat their stored outputs.

Every other cell only has to run, since a model's words and all times differ between machines.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import pytest
from nbformat import NotebookNode

from tools import lessons, outputs
from tools.run import model_named


def _comparable(found: list[NotebookNode]) -> list[NotebookNode]:
    """Cleaned as stored outputs are, less the warnings, which come and go with versions."""
    return outputs.clean_outputs([output for output in found if output.get("name") != "stderr"])


class CleanedComparison:
    """A pytest plugin that cleans live outputs before nbval compares them."""

    def __init__(self, checked_only: bool) -> None:
        self.checked_only = checked_only

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self.checked_only:
            checked = [item for item in items if "nbval-check-output" in lessons.tags(item.cell)]
            last = {item.path: item.cell_num for item in checked}
            items[:] = [item for item in items if item.cell_num <= last.get(item.path, -1)]

    def pytest_itemcollected(self, item: Any) -> None:
        if "parameters" in lessons.tags(item.cell):
            # The very model of the stored outputs, even where a hub serves a better one.
            stored = model_named(lessons.code_cells(lessons.read(item.path)))
            item.cell.source += f"\nMODEL = {stored!r}"
        compare = item.compare_outputs
        item.compare_outputs = lambda live, stored: compare(_comparable(live), _comparable(stored))


def validate(paths: list[Path], checked_only: bool = False) -> int:
    options = ["-q", "--nbval-lax", "--nbval-current-env", "--show-capture=no"]
    return pytest.main([*options, *map(str, paths)], plugins=[CleanedComparison(checked_only)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lesson", default="")
    parser.add_argument("--checked-only", action="store_true", help="stop at the last such cell")
    args = parser.parse_args()
    sys.exit(validate(lessons.find(args.lesson), args.checked_only))
