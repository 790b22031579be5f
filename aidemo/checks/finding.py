"""One thing that a check found, and the fixes that several checks share."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aidemo.files.folder import Folder
from aidemo.hub import conversions
from aidemo.hub.sources import origin
from aidemo.wording import printable

Severity = Literal["error", "warning", "info"]
BASE = "BASE_MODEL"  # stands in a fix until the user says which model theirs was made from


@dataclass(frozen=True)
class Finding:
    """An error stops the model from working, a warning may, and an info is only worth knowing.

    `message` gives the evidence and then the cause. A cause that is a guess follows "Unsure:".
    """

    severity: Severity
    file: str
    message: str
    fix: str

    def __str__(self) -> str:
        text = f"{self.severity}: {self.file}: {self.message}"
        if self.fix:
            text += "\n  Fix: " + self.fix.replace("\n", "\n    ")
        return printable(text)


def quote(path: str | Path) -> str:
    """A path as one word of a command."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def repair_fix(folder: Path) -> str:
    out = f"{folder.absolute().name}-repaired"
    return f"aidemo repair {quote(folder)} --base {BASE} --out {quote(out)}"


def download_fix(path: Path) -> str:
    """How to get a damaged file anew. A publisher's own copy can be the bad one."""
    if source := conversions.source_of(path):
        command = f"rm -f {quote(path)} && aidemo doctor {quote(source)} --run"
        return f"aidemo converted this file. Delete it, and have it made again:\n{command}"
    if name := origin(path):
        advice = "Get the publisher's latest copy; AIDEMO_HUB=modelscope tries another hub's:"
        return f"{advice}\naidemo doctor {quote(str(name))} --update"
    command = f"hf download OWNER/REPO {quote(path.name)} --force-download --local-dir"
    return f"Copy, save or convert it again. If it came from a hub:\n{command} {quote(path.parent)}"


def repairable(folder: Folder, file: str, message: str, severity: Severity = "error") -> Finding:
    """A finding that the base model's files can cure."""
    return Finding(severity, file, message, repair_fix(folder.path))
