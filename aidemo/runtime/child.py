"""Run one heavy step in a child process, and turn its log into a progress bar.

The converter, llama.cpp and gptqmodel print megabytes, ignore Ctrl-C inside native code and
keep their memory. A child process can be read, killed, and gives everything back when it ends.
"""

import json
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from aidemo.wording import FixableError, printable

# llama.cpp's quantizer and our own steps print "[ 12/272]"; the converter, "Writing:  45%".
_PROGRESS = re.compile(r"\[ *(\d+)/ *(\d+)\]|Writing: +(\d+)%")

OnProgress = Callable[[float], None]


class StepError(FixableError, RuntimeError):
    """A child process failed."""


@contextmanager
def progress_bar(label: str) -> Iterator[OnProgress]:
    """One bar on stderr, moved with a fraction from 0 to 1. A pipe gets just the label."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    if not live:
        print(f"{label}...", file=sys.stderr, flush=True)
    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn()
    options: dict[str, Any] = {"disable": not live, "transient": True, "refresh_per_second": 2}
    with Progress(*columns, TimeElapsedColumn(), console=console, **options) as bar:
        task = bar.add_task(label, total=1)
        yield lambda fraction: bar.update(task, completed=fraction)


def fraction_done(line: str) -> float | None:
    """How far a step is, if this line of its log says so."""
    if not (match := _PROGRESS.match(line)):
        return None
    done, total, percent = match.groups()
    return int(percent) / 100 if percent else int(done) / max(int(total), 1)


def run_step(step: Callable[..., None], on_progress: OnProgress, **arguments: Any) -> None:
    """Call `step(**arguments)` in a child process. Paths must be absolute and arrive as text."""
    last_lines: deque[str] = deque(maxlen=4)
    with subprocess.Popen(
        [sys.executable, "-u", "-m", __name__, step.__module__, step.__name__],
        # Python imports from the working folder, which must not be one that holds a model's code.
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONUTF8": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                json.dump(arguments, child.stdin, default=str)
            for line in child.stdout:
                if os.environ.get("AIDEMO_DEBUG"):
                    print(line, end="", file=sys.stderr)
                if (fraction := fraction_done(line)) is not None:
                    on_progress(fraction)
                elif text := printable(line).strip():
                    last_lines.append(text[:500])
        except BaseException:
            child.kill()
            child.wait()
            raise
    if child.returncode == -9:
        fix = "Close other notebooks, or use a smaller model."
        raise MemoryError(f"The system killed the job, most likely for lack of memory. {fix}")
    if child.returncode:
        # What came before the error is seldom its cause, unless the library printed none.
        errors = [line for line in last_lines if re.search(r"error|failed", line, re.IGNORECASE)]
        fix = "Nothing was written. Set AIDEMO_DEBUG=1 to see the whole log."
        raise StepError("\n".join(errors or last_lines), fix)


if __name__ == "__main__":
    try:
        getattr(import_module(sys.argv[1]), sys.argv[2])(**json.load(sys.stdin))
    except Exception as error:
        if os.environ.get("AIDEMO_DEBUG"):
            raise
        sys.exit(f"\n{type(error).__name__}: {' '.join(str(error).split())}")
