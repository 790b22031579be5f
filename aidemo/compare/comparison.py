"""The result of a comparison, as plain data, JSON, tables and a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from rich.cells import cell_len, set_cell_size

from aidemo.compare.measure import MIN_WINDOWS
from aidemo.machine.extras import require
from aidemo.wording import printable


@dataclass(frozen=True)
class Scores:
    perplexity: float
    perplexity_se: float  # standard error
    kl: float  # in nats, from the reference to this model
    kl_se: float
    top1: float  # from 0 to 1
    top1_se: float


@dataclass(frozen=True)
class Result(Scores):
    name: str
    label: str
    bytes: int
    bits_per_weight: float
    engine: str
    device: str
    load_s: float
    peak_memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    prefill_tokens_per_s: float | None = None
    prefill_sd: float | None = None  # the deviation between timed repeats
    decode_tokens_per_s: float | None = None
    decode_sd: float | None = None

    @property
    def runs_on(self) -> str:
        return f"{self.engine} on {self.device}"


@dataclass(frozen=True)
class Difference(Scores):
    """The scores of `model` minus those of `other`, both named by their labels."""

    model: str
    other: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """`print()` it for the tables. `models` is in the order given, the reference first."""

    models: list[Result]
    window: int
    windows: int
    scored_tokens: int
    differences: list[Difference]  # every pair, in both orders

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
        require("notebook")
        import matplotlib.pyplot as plt

        timed = self.models[0].decode_tokens_per_s is not None
        layout: Any = [["quality"] * 2, ["prefill", "decode"]] if timed else [["quality"]]
        size = (7.5, 7.0 if timed else 4.0)
        # Labels are file names, in which a $ must not start a formula.
        style: Any = {"text.parse_math": False}
        with plt.rc_context(style | {"axes.spines.top": False, "axes.spines.right": False}):
            figure, axes = plt.subplot_mosaic(layout, figsize=size, dpi=80, layout="constrained")
            _draw_quality(axes["quality"], self.models, self._engines)
            if timed:
                prefill: Any = axes["prefill"]
                decode: Any = axes["decode"]
                for y, m in enumerate(self.models):
                    color = f"C{self._engines.index(m.runs_on)}"
                    prefill.barh(y, m.prefill_tokens_per_s, xerr=m.prefill_sd, color=color)
                    decode.barh(y, m.decode_tokens_per_s, xerr=m.decode_sd, color=color)
                downwards = (len(self.models) - 0.5, -0.5)
                prefill.set_yticks(range(len(self.models)), [m.label for m in self.models])
                prefill.set(xlabel="prefill (tokens/s)", ylim=downwards)
                decode.set(xlabel="decode (tokens/s)", ylim=downwards, yticks=[])
        # Or a notebook would show it twice: as an open figure, and as the value of the cell.
        plt.close(figure)
        return figure

    @property
    def _engines(self) -> list[str]:
        return list(dict.fromkeys(model.runs_on for model in self.models))

    def __repr__(self) -> str:
        quality = [
            {"Model": m.label, "MB": _megabytes(m.bytes), "Bits": f"{m.bits_per_weight:.2f}"}
            | _score_cells(m)
            for m in self.models
        ]
        scored = f"{self.scored_tokens:,} tokens scored, in {self.windows} x {self.window}."
        few = f", too small under {MIN_WINDOWS} windows" if self.windows < MIN_WINDOWS else ""
        lines = [*_table(quality), f"{scored} ± is a standard error{few}.\n"]
        ranked = [model.label for model in sorted(self.models, key=lambda model: model.kl)]
        if steps := [self.difference(worse, better) for better, worse in pairwise(ranked)]:
            gaps = [{"Difference": f"{s.model} - {s.other}"} | _score_cells(s) for s in steps]
            noise = "Each model minus the next better by KL. Under twice its ±, it may be noise.\n"
            lines += [*_table(gaps), noise]
        # Engines are numbered and named below the table, so that it fits in 80 columns.
        lines += _table([_cost_row(m, self._engines.index(m.runs_on) + 1) for m in self.models])
        lines.append("Speeds are in tokens/s. ± is the deviation between repeats.")
        lines += [f"Engine {number}: {engine}" for number, engine in enumerate(self._engines, 1)]
        return "\n".join(lines)


def short_labels(names: list[str], given: Sequence[str] | None = None) -> list[str]:
    """Those given, or the last part of each name: the whole name where two would look alike."""
    ends = {name: PurePath(name).name or name for name in names}
    taken = list(ends.values())
    given = given or [printable(ends[n] if taken.count(ends[n]) == 1 else n) for n in names]
    # Differences are found by label, so one that comes again gets its place in the list.
    return [f"{each} ({n + 1})" if each in given[:n] else each for n, each in enumerate(given)]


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


def _table(rows: list[dict[str, str]]) -> list[str]:
    """Names on the left, numbers on the right. A column that is empty in every row is left out."""
    headings = {heading: heading for heading in rows[0] if any(row[heading] for row in rows)}
    # A Chinese character is two cells wide.
    widths = {key: max(cell_len(row[key]) for row in [headings, *rows]) for key in headings}
    name, *numbers = headings
    lines = []
    for row in [headings, *rows]:
        cells = [row[key].rjust(widths[key]) for key in numbers]
        lines.append("  ".join([set_cell_size(row[name], widths[name]), *cells]))
    return [lines[0], "─" * cell_len(lines[0]), *lines[1:]]


def _with_spread(value: float | None, spread: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f} ±{spread:.{digits}f}"


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f}"


def _draw_quality(ax: Any, models: list[Result], engines: list[str]) -> None:
    for number, engine in enumerate(engines):
        points = [(m.bytes / 1e6, m.kl, m.kl_se) for m in models if m.runs_on == engine]
        ax.errorbar(*zip(*points, strict=True), fmt="o", color=f"C{number}", label=engine)
    ax.set(xlabel="file size (MB)", ylabel="KL divergence from the reference")
    ax.set_title("Lower and further left is better")
    ax.margins(x=0.15, y=0.1)
    ax.legend(fontsize="small")
    # GPTQ and AWQ often land on one spot, so neighbours' labels go to opposite sides.
    for rank, model in enumerate(sorted(models, key=lambda model: model.kl)):
        label, edge = f"  {model.label}  ", "right" if rank % 2 else "left"
        ax.text(model.bytes / 1e6, model.kl, label, ha=edge, va="center", fontsize="small")
