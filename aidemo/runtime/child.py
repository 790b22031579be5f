"""Run one heavy step in a child process, and turn its log into a progress bar.

The converter, llama.cpp and gptqmodel print megabytes, ignore Ctrl-C inside native code and
keep their memory. A child process can be read, killed, and gives everything back when it ends.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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


def run_step(step: Callable[..., Any], on_progress: OnProgress, *args: Any, **named: Any) -> Any:
    """Give the result of `step(*args, **named)`, called in a child. Paths must be absolute."""
    # Pickle is safe here: the file is our own, in a folder that only this user can open.
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job.pickle")
        job.write_bytes(pickle.dumps(partial(step, *args, **named)))
        _follow([sys.executable, "-u", "-m", __name__, str(job)], on_progress)
        return pickle.loads(job.read_bytes())


def _follow(command: list[str], on_progress: OnProgress) -> None:
    last_lines: deque[str] = deque(maxlen=4)
    with subprocess.Popen(
        command,
        # Python imports from the working folder, which must not be one that holds a model's code.
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONUTF8": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                if os.environ.get("AIDEMO_DEBUG"):
                    print(line, end="", file=sys.stderr)
                if match := _PROGRESS.match(line):
                    done, total, percent = match.groups()
                    on_progress(int(percent) / 100 if percent else int(done) / max(int(total), 1))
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
        job = Path(sys.argv[1])
        call = pickle.loads(job.read_bytes())
        job.write_bytes(pickle.dumps(call()))
    except Exception as error:
        if os.environ.get("AIDEMO_DEBUG"):
            raise
        sys.exit(f"\n{type(error).__name__}: {' '.join(str(error).split())}")
