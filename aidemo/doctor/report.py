"""The doctor's report, as text for a terminal, HTML for a notebook and JSON for a script."""

import json
from dataclasses import asdict, dataclass, field
from html import escape

from aidemo.checks import Finding
from aidemo.wording import printable

COLOURS = {"error": "#d55e00", "warning": "#e69f00", "info": "#0072b2"}  # the worst first


@dataclass(repr=False)
class Report:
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
        severities = [finding.severity for finding in self.findings]
        counts = {word: severities.count(word) for word in ("error", "warning")}
        parts = [f"{n} {word}s" if n > 1 else f"1 {word}" for word, n in counts.items() if n]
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
        cards = "".join(map(_card, self.findings))
        # The classes keep MathJax from reading "$" in a model's text as a formula.
        body = f"<b>{_html(self.summary)}</b><ul>{notes}</ul>{cards}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _card(finding: Finding) -> str:
    fix = f'<pre style="white-space:pre-wrap;margin:6px 0 0">Fix: {_html(finding.fix)}</pre>'
    return (
        f'<div style="border-left:4px solid {COLOURS[finding.severity]};padding:2px 10px;'
        f'margin:8px 0"><b>{finding.severity}</b> <code>{_html(finding.file)}</code><br>'
        f"{_html(finding.message)}{fix if finding.fix else ''}</div>"
    )


def _html(text: str) -> str:
    return escape(printable(text))
