"""Runs the lessons, and stores their cleaned outputs in both editions."""

import argparse
import sys
from pathlib import Path

from aidemo.course.presets import CHATTING, candidates
from tools import execute, lessons, outputs, translate


def store(lesson: Path, folder: Path) -> None:
    """Copy outputs from the run in `folder`, if it was a whole run of the code as it is now."""
    result = execute.saved_results(folder).get(lesson.stem)
    if result is None or result.error or not (folder / lesson.name).exists():
        raise ValueError("it has no passing run")
    roles = (*CHATTING, "source")
    stored = (candidates(lessons.STORED_PRESET, role, "en", offloads=False) for role in roles)
    if not any(result.model in models for models in stored):
        raise ValueError(f"it ran with {result.model}, not the {lessons.STORED_PRESET} preset")
    notebook, executed = lessons.read(lesson), lessons.read(folder / lesson.name)
    ran = [c for c in lessons.code_cells(executed) if "injected-parameters" not in lessons.tags(c)]
    cells = lessons.code_cells(notebook)
    if [cell.source for cell in cells] != [cell.source for cell in ran]:
        raise ValueError("its code has changed since it ran")
    for cell, done in zip(cells, ran, strict=True):
        cell.outputs = done.outputs
    outputs.clean(notebook)
    lessons.write(notebook, lesson)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lesson", default="")
    parser.add_argument("--last-run", action="store_true", help="take the outputs of make execute")
    args = parser.parse_args(arguments)
    paths, folder, status = lessons.find(args.lesson), execute.EXECUTED / "en", 0
    if not args.last_run:
        print(execute.report(execute.execute(paths, folder, lessons.STORED_PRESET)))
    for path in paths:
        try:
            store(path, folder)
        except ValueError as reason:
            print(f"NOT stored {path.stem}: {reason}. Run: make refresh LESSON={path.stem[:2]}")
            status = 1
        else:
            print(f"Stored {path.stem}", *translate.translate(path), sep="\n  ")
    return status


if __name__ == "__main__":
    sys.exit(main())
