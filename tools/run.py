"""Runs one lesson in a fresh kernel with papermill, measuring its time and memory."""

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbformat import NotebookNode

from tools import lessons

CELL_LIMIT_S = 3600  # Longer than the slowest cell, a CUDA compile; ends a cell that hangs.


@dataclass
class Result:
    lesson: str
    preset: str
    seconds: float
    peak_bytes: int
    cell: str = ""  # The id of the cell that failed.
    error: str = ""
    model: str = ""  # As the set-up cell named it.

    def columns(self) -> tuple[str, ...]:
        verdict = "FAIL" if self.error else "pass"
        memory = f"{self.peak_bytes / 1e9:.1f} GB"
        return self.lesson, self.preset, verdict, f"{self.seconds:.0f} s", memory, self.model

    def failure(self) -> str:
        return f"cell {self.cell}: {self.error}" if self.cell else self.error


class OwnPython(AsyncKernelManager):
    """Starts this environment's Python, whatever else is registered as "python3"."""

    transport_encryption = "auto"  # Otherwise every kernel starts with a warning.

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


@contextlib.contextmanager
def memory_samples() -> Iterator[list[int]]:
    """Sample the resident memory of the kernel together with all that it starts."""
    samples, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            with contextlib.suppress(psutil.Error):  # A process may end while being counted.
                children = psutil.Process().children(recursive=True)
                samples.append(sum(child.memory_info().rss for child in children))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def run_lesson(lesson: Path, out: Path, preset: str = "smol", model: str = "") -> Result:
    """Execute a lesson into `out`. A failure is reported in the result, not raised."""
    out.parent.mkdir(parents=True, exist_ok=True)
    out.unlink(missing_ok=True)
    started, error = time.perf_counter(), ""
    with memory_samples() as samples:
        try:
            papermill.execute_notebook(
                lesson.resolve(),
                out.resolve(),
                parameters={"PRESET": preset, "MODEL": model},
                cwd=lesson.parent,
                kernel_name="python3",
                kernel_manager_class=OwnPython,
                execution_timeout=CELL_LIMIT_S,
                progress_bar=False,
            )
        except papermill.PapermillExecutionError as failure:
            error = f"{failure.ename}: {failure.evalue}"
        except Exception as failure:  # A dead kernel, a time-out or a damaged notebook.
            error = f"{type(failure).__name__}: {failure}"
    seconds = round(time.perf_counter() - started, 1)
    cells = lessons.code_cells(lessons.read(out)) if out.exists() else []
    last = _last_started(cells)
    if last and not error and any(output.output_type == "error" for output in last.outputs):
        error = "The run ended early."  # papermill takes sys.exit() for a success.
    cell = last.id if last and error else ""
    return Result(lesson.stem, preset, seconds, max(samples), cell, error, model_named(cells))


def model_named(cells: list[NotebookNode]) -> str:
    """The model in the last Ready line among these cells' outputs."""
    text = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    return ["", *re.findall(r"^Ready: (.+), llama-cpp-python", text, re.MULTILINE)][-1]


def _last_started(cells: list[NotebookNode]) -> NotebookNode | None:
    started = [cell for cell in cells if cell.metadata.get("papermill", {}).get("start_time")]
    return started[-1] if started else None
