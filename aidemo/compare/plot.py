"""Draw a comparison: what each model loses for its size, and how fast it runs."""

from typing import Any

from aidemo.compare.quality import Result
from aidemo.machine.extras import require


def plot(models: list[Result]) -> Any:
    require("notebook")
    import matplotlib.pyplot as plt

    timed = models[0].decode_tokens_per_s is not None
    layout: Any = [["quality"] * 2, ["prefill", "decode"]] if timed else [["quality"]]
    size = (7.5, 7.0 if timed else 4.0)
    engines = list(dict.fromkeys(model.runs_on for model in models))
    # Labels are file names, in which a $ must not start a formula.
    with plt.rc_context({"text.parse_math": False}):
        figure, axes = plt.subplot_mosaic(layout, figsize=size, dpi=80, layout="constrained")
        _draw_quality(axes["quality"], models, engines)
        if timed:
            _draw_speeds(axes["prefill"], axes["decode"], models, engines)
    for ax in axes.values():
        ax.spines[["top", "right"]].set_visible(False)
    # Or a notebook would show it twice: as an open figure, and as the value of the cell.
    plt.close(figure)
    return figure


def _draw_quality(ax: Any, models: list[Result], engines: list[str]) -> None:
    for number, engine in enumerate(engines):
        points = [(m.bytes / 1e6, m.kl, m.kl_se) for m in models if m.runs_on == engine]
        ax.errorbar(*zip(*points, strict=True), fmt="o", color=f"C{number}", label=engine)
    ax.set(xlabel="file size (MB)", ylabel="KL divergence from the reference")
    ax.set_title("Lower and further left is better")
    ax.margins(x=0.15, y=0.1)
    ax.legend(fontsize="small")
    # GPTQ and AWQ often land on one spot, so a label moves up to clear its neighbours.
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    width, line = right - left, (top - bottom) / 20
    placed: list[tuple[float, float]] = []
    for model in sorted(models, key=lambda model: model.kl):
        x = model.bytes / 1e6
        y = max([model.kl, *(y + line for other_x, y in placed if abs(other_x - x) < width / 8)])
        ax.text(x + width / 70, y, model.label, va="center", fontsize="small")
        placed.append((x, y))


def _draw_speeds(prefill: Any, decode: Any, models: list[Result], engines: list[str]) -> None:
    for y, model in enumerate(models):
        color = f"C{engines.index(model.runs_on)}"
        prefill.barh(y, model.prefill_tokens_per_s, xerr=model.prefill_sd, color=color)
        decode.barh(y, model.decode_tokens_per_s, xerr=model.decode_sd, color=color)
    downwards = (len(models) - 0.5, -0.5)
    prefill.set_yticks(range(len(models)), [model.label for model in models])
    prefill.set(xlabel="prefill (tokens/s)", ylim=downwards)
    decode.set(xlabel="decode (tokens/s)", ylim=downwards, yticks=[])
