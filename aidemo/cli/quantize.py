"""`aidemo quantize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option


def quantize(
    context: Context,
    model: Annotated[str, Argument(help="owner/repo, or a folder of safetensors weights.")],
    to: Annotated[str, Option(help="A GGUF type such as Q4_K_M or Q8_0, or gptq, awq or rtn.")],
    out: Annotated[Path, Option(help="The GGUF file to write, or the folder for the others.")],
    bits: Annotated[int | None, Option(help="2, 3, 4 (the default) or 8; awq has only 4.")] = None,
    group_size: Annotated[int | None, Option(help="Weights that share one scale.")] = None,
    calibration: Annotated[Path | None, Option(help="UTF-8 text for gptq and awq to see.")] = None,
    calibration_tokens: Annotated[int | None, Option(help="Take this much of that text.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the model's own Python files run.")
    ] = False,
) -> None:
    """Make a GGUF, GPTQ or AWQ model from a transformers model."""
    from aidemo.quantize import quantize as make

    print(make(**context.params))  # the options above, under the same names
