"""The result of a comparison, as plain data, a table and JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import PurePath
from statistics import fmean, stdev
from typing import Any

import numpy as np
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from aidemo.chat.handlers import printable
from aidemo.compare.measure import Job
from aidemo.compare.plot import plot
from aidemo.compare.quality import MIN_WINDOWS, Quality, standard_error
from aidemo.files.bits import Contents

_STEPS = "Each model minus the next better by KL. Under twice its ±, it may be noise.\n"


@dataclass(frozen=True)
class Result:
    """One model. A `_se` is a standard error; a `_sd` is the deviation between timed repeats."""

    name: str
    label: str
    bytes: int
    bits_per_weight: float
    perplexity: float
    perplexity_se: float
    kl: float  # in nats, from the reference to this model
    kl_se: float
    top1: float  # from 0 to 1
    top1_se: float
    engine: str
    device: str
    load_s: float
    peak_memory_bytes: int | None
    gpu_memory_bytes: int | None
    prefill_tokens_per_s: float | None
    prefill_sd: float | None
    decode_tokens_per_s: float | None
    decode_sd: float | None

    @property
    def runs_on(self) -> str:
        return f"{self.engine} on {self.device}"

    @classmethod
    def of(cls, name: str, label: str, size: Contents, job: Job, windows: int) -> "Result":
        quality, cost = job.quality, job.cost
        assert cost
        return cls(
            name=name,
            label=label,
            bytes=size.bytes,
            bits_per_weight=size.bits_per_weight,
            perplexity=quality.perplexity,
            perplexity_se=quality.perplexity * standard_error(quality.surprise, windows),
            kl=fmean(quality.kl),
            kl_se=standard_error(quality.kl, windows),
            top1=fmean(quality.top1),
            top1_se=standard_error(quality.top1, windows),
            engine=cost.engine,
            device=cost.device,
            load_s=cost.load_s,
            peak_memory_bytes=cost.peak_memory,
            gpu_memory_bytes=cost.gpu_memory,
            prefill_tokens_per_s=fmean(cost.prefill) if job.repeats else None,
            prefill_sd=stdev(cost.prefill) if job.repeats else None,
            decode_tokens_per_s=fmean(cost.decode) if job.repeats else None,
            decode_sd=stdev(cost.decode) if job.repeats else None,
        )


@dataclass(frozen=True)
class Difference:
    """The scores of `model` minus those of `other`, both named by their labels.

    It is taken token by token, so the part of the error that the text gives to both cancels.
    """

    model: str
    other: str
    perplexity: float
    perplexity_se: float
    kl: float
    kl_se: float
    top1: float
    top1_se: float

    @classmethod
    def of(cls, model: str, other: str, a: Quality, b: Quality, windows: int) -> "Difference":
        # A change in the mean surprise changes a perplexity in proportion to its size.
        effects = a.perplexity * np.array(a.surprise) - b.perplexity * np.array(b.surprise)
        kl, top1 = np.subtract(a.kl, b.kl), np.subtract(a.top1, b.top1)
        return cls(
            model=model,
            other=other,
            perplexity=a.perplexity - b.perplexity,
            perplexity_se=standard_error(effects, windows),
            kl=fmean(kl),
            kl_se=standard_error(kl, windows),
            top1=fmean(top1),
            top1_se=standard_error(top1, windows),
        )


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
        return Group(
            _table([_quality_row(model) for model in self.models]),
            Text(
                f"{self.scored_tokens:,} tokens scored, in {self.windows} x {self.window}. "
                f"± is a standard error{few}.\n"
            ),
            Group(_table(list(map(_difference_row, steps))), Text(_STEPS)) if steps else Group(),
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


def numbered(labels: Sequence[str]) -> list[str]:
    """Differences are found by label, so one that comes again gets its place in the list."""
    return [f"{text} ({n + 1})" if text in labels[:n] else text for n, text in enumerate(labels)]


def _quality_row(model: Result) -> dict[str, str]:
    return {
        "Model": model.label,
        "MB": _megabytes(model.bytes),
        "Bits": f"{model.bits_per_weight:.2f}",
        "Perplexity": _with_spread(model.perplexity, model.perplexity_se, 2),
        "KL": _with_spread(model.kl, model.kl_se, 4),
        "Top-1 %": _with_spread(100 * model.top1, 100 * model.top1_se, 1),
    }


def _difference_row(step: Difference) -> dict[str, str]:
    return {
        "Difference": f"{step.model} - {step.other}",
        "Perplexity": _with_spread(step.perplexity, step.perplexity_se, 2),
        "KL": _with_spread(step.kl, step.kl_se, 4),
        "Top-1 %": _with_spread(100 * step.top1, 100 * step.top1_se, 1),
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
