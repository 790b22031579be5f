"""The result of a comparison, as plain data, a table and JSON."""

import json
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from aidemo.compare.plot import plot
from aidemo.compare.quality import MIN_WINDOWS, Difference, Result, Scores
from aidemo.wording import printable


@dataclass(frozen=True, repr=False)
class Comparison:
    """`print()` it for the tables. `models` is in the order given, the reference first."""

    models: list[Result]
    window: int
    windows: int
    scored_tokens: int
    differences: list[Difference] = field(default_factory=list)  # every pair, in both orders

    def difference(self, model: str, other: str) -> Difference:
        """How `model` differs from `other`, given their labels."""
        for each in self.differences:
            if (each.model, each.other) == (model, other):
                return each
        raise ValueError(f"Give two of these labels: {[each.label for each in self.models]}.")

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def plot(self) -> Any:
        """A matplotlib figure: quality against size, and speed if it was timed."""
        return plot(self.models)

    def __rich__(self) -> Group:
        # Engines are numbered and named below the table, so that it fits in 80 columns.
        engines = list(dict.fromkeys(model.runs_on for model in self.models))
        costs = [_cost_row(model, engines.index(model.runs_on) + 1) for model in self.models]
        ranked = [model.label for model in sorted(self.models, key=lambda model: model.kl)]
        steps = [self.difference(worse, better) for better, worse in pairwise(ranked)]
        few = f", too small under {MIN_WINDOWS} windows" if self.windows < MIN_WINDOWS else ""
        quality = [
            {"Model": m.label, "MB": _megabytes(m.bytes), "Bits": f"{m.bits_per_weight:.2f}"}
            | _score_cells(m)
            for m in self.models
        ]
        gaps = [{"Difference": f"{s.model} - {s.other}"} | _score_cells(s) for s in steps]
        scored = f"{self.scored_tokens:,} tokens scored, in {self.windows} x {self.window}."
        noise = "Each model minus the next better by KL. Under twice its ±, it may be noise.\n"
        return Group(
            _table(quality),
            Text(f"{scored} ± is a standard error{few}.\n"),
            Group(_table(gaps), Text(noise)) if gaps else Group(),
            _table(costs),
            Text("Speeds are in tokens/s. ± is the deviation between repeats."),
            *(Text(f"Engine {number}: {engine}") for number, engine in enumerate(engines, 1)),
        )

    def __repr__(self) -> str:
        console = Console(width=100, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())


def short_labels(names: list[str]) -> list[str]:
    """The last part of each name, or the whole name where two would look alike."""
    ends = {name: PurePath(name).name or name for name in names}
    taken = list(ends.values())
    return [printable(ends[name] if taken.count(ends[name]) == 1 else name) for name in names]


def _score_cells(scores: Scores) -> dict[str, str]:
    return {
        "Perplexity": _with_spread(scores.perplexity, scores.perplexity_se, 2),
        "KL": _with_spread(scores.kl, scores.kl_se, 4),
        "Top-1 %": _with_spread(100 * scores.top1, 100 * scores.top1_se, 1),
    }


def _cost_row(model: Result, engine_number: int) -> dict[str, str]:
    return {
        "Model": model.label,
        "RAM MB": _megabytes(model.peak_memory_bytes),
        "GPU MB": _megabytes(model.gpu_memory_bytes),
        "Load s": f"{model.load_s:.1f}",
        "Prefill": _with_spread(model.prefill_tokens_per_s, model.prefill_sd, 0),
        "Decode": _with_spread(model.decode_tokens_per_s, model.decode_sd, 1),
        "Engine": str(engine_number),
    }


def _table(rows: list[dict[str, str]]) -> Table:
    """Columns that are empty for every model are left out."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(row[heading]) for heading in headings))
    return table


def _with_spread(value: float | None, spread: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f} ±{spread:.{digits}f}"


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f}"
