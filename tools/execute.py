"""Executes the lessons, carrying on past a failure, and reports on each.

The folder that it fills holds each executed notebook, its HTML copy, index.html and results.json.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from aidemo.course.presets import PRESETS
from aidemo.files.atomic import building
from aidemo.hub.names import parse
from tools import lessons, pages
from tools.run import Result, run_lesson

EXECUTED = lessons.ROOT / "build" / "executed"


def saved_results(folder: Path) -> dict[str, Result]:
    """The latest result of each lesson that has been executed into this folder."""
    path = folder / "results.json"
    rows = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
    return {row["lesson"]: Result(**row) for row in rows}


def _save(results: dict[str, Result], folder: Path) -> None:
    rows = [results[name] for name in sorted(results)]
    with building(folder / "results.json") as file:
        file.write_text(json.dumps(list(map(asdict, rows)), indent=1), encoding="utf-8")
    pages.write_index(rows, folder)


def execute(paths: list[Path], folder: Path, preset: str, model: str = "") -> list[Result]:
    folder.mkdir(parents=True, exist_ok=True)
    results, begun = saved_results(folder), []
    try:
        for path in paths:
            print(f"Running {path.stem} ...", flush=True)
            # First, so that a run stopped half-way is not taken for the pass before it.
            for earlier in (f"{path.stem}.html", path.name):
                (folder / earlier).unlink(missing_ok=True)
            results[path.stem] = Result(path.stem, preset, 0, 0, error="The run was interrupted.")
            _save(results, folder)
            begun.append(path)
            result = results[path.stem] = run_lesson(path, folder / path.name, preset, model)
            _save(results, folder)
            if result.error:
                print(f"  failed: {result.failure()}", flush=True)
    finally:
        for path in begun:  # Only now is it known which lessons a link can lead to.
            if (folder / path.name).exists():
                pages.write_page(folder / path.name, path.parent, results[path.stem])
        _save(results, folder)
    return [results[path.stem] for path in paths]


def report(results: list[Result]) -> str:
    failures = [f"{result.lesson}, {result.failure()}\n" for result in results if result.error]
    rows = [pages.HEADINGS, *map(Result.columns, results)]
    table = ["{:<28}{:<9}{:<6}{:>8}{:>13}  {}".format(*row) for row in rows]
    minutes = sum(result.seconds for result in results) / 60
    total = f"{len(results) - len(failures)} passed, {len(failures)} failed in {minutes:.1f} min"
    return "\n".join(["", *failures, *table, total])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lesson", default="")
    parser.add_argument("--preset", default="", choices=["", "auto", *PRESETS])
    parser.add_argument("--model", default="")
    parser.add_argument("--edition", default="en", choices=lessons.EDITIONS)
    args = parser.parse_args(arguments)
    paths, folder = lessons.find(args.lesson, args.edition), EXECUTED / args.edition
    model = str(parse(args.model)) if args.model else ""  # Each kernel starts in another folder.
    results = execute(paths, folder, args.preset or "auto", model)
    print(f"HTML copies: {folder / 'index.html'}", report(results), sep="\n")
    return 1 if any(result.error for result in results) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    except (FileNotFoundError, ValueError) as error:
        sys.exit(str(error))
