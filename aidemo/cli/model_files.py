"""The commands that read, make, measure, examine and repair a model's files."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Exit, Option

import aidemo
from aidemo.files import memory
from aidemo.files.gguf import Header, read_model, shards
from aidemo.wording import printable, size

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of text; sizes are bytes.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let the model's own Python files run.")]


def inspect(
    model: Annotated[str, Argument(help="A GGUF file or shard, or a name: owner/repo:Q4_K_M.")],
    n_ctx: Annotated[int | None, Option(min=0, help="Context to predict for; 0 is all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a GGUF model's header, chat template, tensor types and memory needs."""
    path = aidemo.fetch(model)
    if path.is_dir():
        fix = f"To convert it and inspect the result, add a type: aidemo inspect {model}:Q8_0"
        raise ValueError(f"{model} is not a GGUF model. {fix}")
    report = overview(read_model(path), n_ctx)
    print(json.dumps(report, indent=2) if as_json else printable(as_text(report, path.name)))


def overview(header: Header, n_ctx: int | None = None) -> dict[str, Any]:
    """Plain data that fits JSON. Without `n_ctx`, the context that `load` tries first."""
    if n_ctx is None:
        n_ctx = min(memory.CONTEXTS[0], memory.trained_context(header))
    needs = memory.predict(header, n_ctx)
    parts = "n_ctx", "weights", "kv_cache", "buffers", "total"
    metadata = {key: _brief(value) for key, value in header.metadata.items()}
    template = metadata.pop("tokenizer.chat_template", None)
    return {
        "files": [str(path) for path in shards(header.path)],
        "version": header.version,
        "architecture": header.architecture,
        "weights": header.weights,
        "bits_per_weight": header.bits_per_weight,
        "missing_bytes": header.missing_bytes,
        "metadata": metadata,
        "template": template,
        "types": [asdict(row) for row in header.types()],
        "memory": {part: getattr(needs, part) for part in parts},
    }


def as_text(report: dict[str, Any], name: str) -> str:
    needs = report["memory"]
    lines = [
        f"{name}: {report['architecture']}, {report['weights']:,} weights, "
        f"{report['bits_per_weight']:.2f} bits each, in {len(report['files'])} file(s)",
        f"\nHeader (GGUF version {report['version']})",
        *(f"  {key:<45} {_one_line(value)}" for key, value in report["metadata"].items()),
        "\nChat template",
        str(report["template"] or "  None: to chat, pass template= to ChatSession."),
        f"\n{'Type':<10}{'Tensors':>8}{'Weights':>17}{'Size':>12}{'Bits per weight':>17}",
        *(
            f"{row['type']:<10}{row['tensors']:>8}{row['weights']:>17,}"
            f"{size(row['bytes']):>12}{row['bits_per_weight']:>17.2f}"
            for row in report["types"]
        ),
        f"\nMemory with a context of {needs['n_ctx']} tokens",
        f"  Weights   {size(needs['weights']):>12}",
        f"  KV cache  {size(needs['kv_cache']):>12}",
        f"  Buffers   {size(needs['buffers']):>12}  (an allowance)",
        f"  Total     {size(needs['total']):>12}",
    ]
    if missing := report["missing_bytes"]:
        lines.append(f"\nCut short: {missing:,} bytes of weights are missing. Run `aidemo doctor`.")
    return "\n".join(lines)


def _brief(value: Any) -> Any:
    """A vocabulary becomes its length. JSON has no NaN or infinity, so those become text."""
    if isinstance(value, list):
        return [_brief(item) for item in value] if len(value) <= 16 else {"items": len(value)}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _one_line(value: Any) -> str:
    if isinstance(value, dict):
        return f"[{value['items']:,} items]"
    text = f"{value:g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= 50 else f"{text[:47]}..."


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
    trust_remote_code: Trust = False,
) -> None:
    """Make a GGUF, GPTQ or AWQ model from a transformers model."""
    from aidemo.quantize import quantize as make

    print(make(**context.params))  # the options above, under the same names


def compare(
    reference: Annotated[str, Argument(help="The model that the others are scored against.")],
    models: Annotated[list[str], Argument(help="Models with the same vocabulary.")],
    text: Annotated[Path | None, Option(help="A UTF-8 file to score on instead of ours.")] = None,
    window: Annotated[int, Option(help="Tokens read at once; the second half is scored.")] = 512,
    max_tokens: Annotated[int | None, Option(help="Read only this much of the text.")] = None,
    repeats: Annotated[int, Option(help="Timed runs of each model; 0 leaves speed out.")] = 3,
    plot: Annotated[Path | None, Option(help="Draw the result in a .png, .svg or .pdf.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier plot.")] = False,
    as_json: AsJson = False,
    trust_remote_code: Trust = False,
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
