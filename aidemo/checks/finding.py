"""What the checks find: a finding, the fixes that several share, and a report of them all."""

import json
import shlex
from collections import Counter
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Literal

from aidemo.files.folder import Folder
from aidemo.hub import conversions
from aidemo.hub.sources import model_name, origin
from aidemo.wording import printable

Severity = Literal["error", "warning", "info"]
BASE = "BASE_MODEL"  # stands in a fix until the user says which model theirs was made from
COLOURS = {"error": "#d55e00", "warning": "#e69f00", "info": "#0072b2"}  # the worst first
NOT_RUN = "the weights' values, which may hold NaN, and whether it loads and answers (--run)."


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


@dataclass(repr=False)
class Report:
    """Shown as text in a terminal, as HTML in a notebook, and as JSON for a script."""

    subject: str
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)  # what was measured, or what a repair did
    unchecked: list[str] = field(default_factory=list)  # what the verdict does not cover

    def __post_init__(self) -> None:
        unique = dict.fromkeys(self.findings)
        self.findings = sorted(unique, key=lambda finding: list(COLOURS).index(finding.severity))

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def summary(self) -> str:
        counts = Counter(f.severity for f in self.findings if f.severity != "info")
        parts = [f"{n} {word}s" if n > 1 else f"1 {word}" for word, n in counts.items()]
        clean = "no problems found in what was checked" if self.unchecked else "no problems found"
        return f"{self.subject}: {' and '.join(parts) or clean}"

    def _lines(self) -> list[str]:
        return [*self.notes, *(f"Not checked: {what}" for what in self.unchecked)]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def __repr__(self) -> str:
        top = printable("\n  ".join([self.summary, *self._lines()]))
        return "\n\n".join([top, *map(str, self.findings)])

    def _repr_html_(self) -> str:
        notes = "".join(f"<li>{_html(note)}</li>" for note in self._lines())
        body = f"<b>{_html(self.summary)}</b><ul>{notes}</ul>"
        for each in self.findings:
            style = f"border-left:4px solid {COLOURS[each.severity]};padding:2px 10px;margin:8px 0"
            body += f'<div style="{style}"><b>{each.severity}</b> '
            body += f"<code>{_html(each.file)}</code><br>{_html(each.message)}"
            fix = f'<pre style="white-space:pre-wrap;margin:6px 0 0">Fix: {_html(each.fix)}</pre>'
            body += f"{fix if each.fix else ''}</div>"
        # The classes keep MathJax from reading "$" in a model's text as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _html(text: str) -> str:
    return escape(printable(text))


def label(path: Path) -> str:
    """What to call a model. A hub's cache calls its folder by a hash."""
    return model_name(path) if path.is_dir() else path.name


def quote(path: str | Path) -> str:
    """A path as one word of a command."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def repair_fix(folder: Path) -> str:
    return f"aidemo repair {quote(folder)} --base {BASE} --out {quote(label(folder) + '-repaired')}"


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
