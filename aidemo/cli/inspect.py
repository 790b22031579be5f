"""`aidemo inspect`: what a GGUF model holds and needs, as text or JSON."""

import json
import math
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

import aidemo
from aidemo.files import memory
from aidemo.files.gguf import Header, read_model, shards
from aidemo.wording import printable, size


def inspect(
    model: Annotated[str, Argument(help="A GGUF file or shard, or a name: owner/repo:Q4_K_M.")],
    n_ctx: Annotated[int | None, Option(min=0, help="Context to predict for; 0 is all.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON; sizes are bytes.")] = False,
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
        "memory": {
            key: getattr(needs, key) for key in ("n_ctx", "weights", "kv_cache", "buffers", "total")
        },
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
