"""A step is one command that a learner could type. Run it with a log and a line of progress."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from aidemo.machine.failures import CONFLICT, explain, first_error
from aidemo.machine.platforms import home
from aidemo.machine.resources import MIB, text_of

# GitHub often trickles instead of failing. Under 200 kB a second, compiling is sooner done.
PATIENCE_S, LEAST_BYTES = 15.0, 3 * MIB


class InstallError(RuntimeError):
    """An install that failed, with its cause and fix."""


class ConflictError(InstallError):
    """No versions fit together, so fewer limits might help."""


@dataclass(frozen=True)
class Step:
    title: str
    pip: tuple[str, ...]  # what follows `python -m pip`
    env: dict[str, str] = field(default_factory=dict)
    impatient: bool = False  # a download that is given up when it crawls

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        words = []
        for word in self.pip:
            if re.search(r'["$`!]', word):
                words.append(shlex.quote(word))
            else:  # Double quotes suit Windows too, where commands are planned without settings.
                words.append(word if re.fullmatch(r"[\w./:=@+-]+", word) else f'"{word}"')
        return " \\\n  ".join([*settings, " ".join(["python -m pip", *words])])


def run(step: Step) -> None:
    """Run a step. A failure names its cause, and its log is kept."""
    print(f"{step.title} ...", flush=True)
    logs = home() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(".log", time.strftime(f"%Y%m%d-%H%M%S-{step.pip[0]}-"), logs)
    log = Path(name)
    # A folder of its own shows how much pip has downloaded, and is removed even after Ctrl-C.
    with open(handle, "wb") as output, tempfile.TemporaryDirectory() as temp:
        env = os.environ | step.env | {"TMPDIR": temp, "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            [sys.executable, "-m", "pip", *step.pip, "--no-input"],
            env=env,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            if not _watch(process, log, Path(temp) if step.impatient else None):
                output.write(b"\nGiven up: the download is too slow.\n")
        finally:
            if process.poll() is None and sys.platform != "win32":
                os.killpg(process.pid, signal.SIGKILL)  # or its compilers would outlive Ctrl-C
            process.kill()
            process.wait()
    if process.returncode:
        text = text_of(log)
        cause = explain(text) or first_error(text)
        kind = ConflictError if cause == CONFLICT else InstallError
        raise kind(f"{step.title} failed: {cause}\nThe whole log is in {log}")


def _watch(process: subprocess.Popen[bytes], log: Path, downloads: Path | None) -> bool:
    """Show progress until the process ends. False if its download crawls."""
    live = sys.stdout.isatty() or "ipykernel" in sys.modules
    start = shown = checked = time.monotonic()
    size_before = 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
            print("\n" if live and shown > start else "", end="")
            return True
        now, size = time.monotonic(), 0
        with suppress(OSError):  # pip removes files while they are counted
            size = sum(w.stat().st_size for w in downloads.rglob("*.whl")) if downloads else 0
        if downloads and now - checked > PATIENCE_S:
            if abs(size - size_before) < LEAST_BYTES:
                return False
            checked, size_before = now, size
        if now - shown > (3 if live else 60):
            done = f"downloaded {size // MIB} MiB" if size else "working"
            if compiled := re.findall(r"\[(\d+)/(\d+)\] ", text_of(log)):  # as ninja counts
                done = "compiled {} of {} files".format(*compiled[-1])
            line = f"  {int(now - start) // 60}:{int(now - start) % 60:02} {done}"
            print(f"\r{line:<50}" if live else f"{line}\n", end="", flush=True)
            shown = now
