"""`aidemo doctor` and `aidemo repair`: why a model fails, and a mended copy of it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let --run execute the model's code.")]


def doctor(
    model: Annotated[str | None, Argument(help="Without a model: the environment.")] = None,
    run: Annotated[bool, Option("--run", help="Also load the model and try it.")] = False,
    base: Annotated[str | None, Option(help="The model that it was made from.")] = None,
    dtype: Annotated[str | None, Option(help="Run it in float16, bfloat16 or float32.")] = None,
    trust_remote_code: Trust = False,
    update: Annotated[bool, Option("--update", help="First get its latest files.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say why a model will not load or talks nonsense."""
    from aidemo.doctor import diagnose

    report = diagnose(
        model, run=run, base=base, dtype=dtype, trust_remote_code=trust_remote_code, update=update
    )
    print(report.to_json() if as_json else report)
    raise Exit(0 if report.ok else 1)


def repair(
    model: Annotated[str, Argument(help="The folder whose weights are kept.")],
    base: Annotated[str, Option(help="The model that it was made from.")],
    out: Annotated[Path, Option(help="The new folder.")],
    as_json: AsJson = False,
) -> None:
    """Write a new folder from your weights and the base model's other files."""
    import aidemo.doctor

    report = aidemo.doctor.repair(model, base, out)
    print(report.to_json() if as_json else report)
    raise Exit(0 if report.ok else 1)
