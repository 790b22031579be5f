"""The one look of the lessons' figures: small, legible, and safe for colour-blind readers.

Write labels in English in both editions: Colab and AutoDL have no Chinese font for matplotlib.
"""

from typing import Any

COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#777777")
BLUE, ORANGE, GREEN, RED, PURPLE, GREY = COLORS


def figure(
    title: str = "",
    xlabel: str = "",
    ylabel: str = "",
    *,
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (7.0, 3.2),
    **options: Any,
) -> tuple[Any, Any]:
    """Return `(fig, ax)` as `plt.subplots` does, which also gets `options` such as `sharey`."""
    import matplotlib.pyplot as plt

    fig, axes = plt.subplots(rows, columns, figsize=size, dpi=80, layout="constrained", **options)
    for ax in fig.axes:
        ax.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
    if title:
        fig.suptitle(title, fontweight="bold")
    return fig, axes
