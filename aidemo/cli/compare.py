"""`aidemo compare`: size, speed and quality, side by side."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option


def compare(
    reference: Annotated[str, Argument(help="The model that the others are scored against.")],
    models: Annotated[list[str], Argument(help="Models with the same vocabulary.")],
    text: Annotated[Path | None, Option(help="A UTF-8 file to score on instead of ours.")] = None,
    window: Annotated[int, Option(help="Tokens read at once; the second half is scored.")] = 512,
    max_tokens: Annotated[int | None, Option(help="Read only this much of the text.")] = None,
    repeats: Annotated[int, Option(help="Timed runs of each model; 0 leaves speed out.")] = 3,
    plot: Annotated[Path | None, Option(help="Draw the result in a .png, .svg or .pdf.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier plot.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run Python code that comes with a model.")
    ] = False,
) -> None:
    """Compare the size, speed and quality of versions of one model."""
    import aidemo.compare
    from aidemo.files.atomic import building, refuse_to_replace
    from aidemo.machine.extras import require

    if plot:  # Found out now, not after minutes of measuring.
        plot = plot.expanduser()
        if plot.suffix.lower() not in (".png", ".svg", ".pdf") or plot.is_dir():
            raise BadParameter("give a file that ends in .png, .svg or .pdf", param_hint="--plot")
        refuse_to_replace(plot, overwrite)
        require("notebook")
    comparison = aidemo.compare.compare(
        reference,
        *models,
        text=text,
        window=window,
        max_tokens=max_tokens,
        repeats=repeats,
        trust_remote_code=trust_remote_code,
    )
    print(comparison.to_json() if as_json else comparison)
    if plot:
        with building(plot) as unfinished:
            comparison.plot().savefig(unfinished, dpi=150)
            refuse_to_replace(plot, overwrite)  # It may have appeared during the work.
