"""From a transformers model to GGUF, GPTQ or AWQ: a path in, a path out."""

import os
from pathlib import Path

from aidemo.files.atomic import building, refuse_to_replace
from aidemo.files.corpus import calibration_text
from aidemo.files.folder import sees
from aidemo.hub.download import locate
from aidemo.hub.names import parse
from aidemo.hub.sources import model_name
from aidemo.machine.extras import require
from aidemo.quantize.packed import BITS, pack, plan_packing
from aidemo.quantize.source import read_source
from aidemo.quantize.summary import Summary, describe
from aidemo.quantize.to_gguf import gguf_type, make_gguf, make_projector
from aidemo.runtime.child import progress_bar, run_step


def quantize(
    model: str | Path,
    to: str,
    out: str | Path,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    calibration: str | Path | None = None,
    calibration_tokens: int | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Summary:
    """Quantize a hub model or a local folder, and say what was really made.

    to: a GGUF type such as "Q4_K_M" (`out` is a file), or "gptq", "awq" or "rtn" (a folder).
    The other options are those of `aidemo quantize --help`, and their defaults suit the model.
    """
    packed = to.lower() in BITS
    to = to.lower() if packed else gguf_type(to)
    if not packed and (bits is not None or group_size is not None):
        raise ValueError(f"{to} fixes its own bits and blocks. Choose them for gptq, awq or rtn.")
    calibrated = to in ("gptq", "awq")
    if not calibrated and (calibration is not None or calibration_tokens is not None):
        raise ValueError(f"{to} uses no calibration text. Only gptq and awq do.")
    text = calibration_text(calibration) if calibrated else ""
    out = Path(os.path.abspath(Path(out).expanduser()))
    check_output(out, packed, overwrite)

    folder = locate(parse(model))
    config = read_source(folder).text_config
    if folder.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"{out} holds the source model. Choose another place for the output.")
    plan = plan_packing(config, to, bits, group_size, calibration_tokens) if packed else None
    with building(out) as unfinished:
        if plan:
            require("quantize")
            with progress_bar(f"Making {to.upper()} from {model_name(folder)}") as show:
                places = str(folder.absolute()), str(unfinished)
                run_step(pack, show, *places, plan, text, trust_remote_code)
        else:
            make_gguf(folder, unfinished, to, trust_remote_code=trust_remote_code)
        check_output(out, packed, overwrite)  # It may have appeared during the minutes of work.
    projector = out.with_name(f"mmproj-{out.name}")
    if not packed and sees(folder) and (overwrite or not projector.exists()):
        make_projector(folder, projector, trust_remote_code=trust_remote_code)
    return describe(out, to, original=describe(folder))


def check_output(out: Path, packed: bool, overwrite: bool) -> None:
    """Even with `overwrite`, replace only what an earlier run could have made."""
    if not out.exists() or (packed and out.is_dir() and not any(out.iterdir())):
        return
    is_gguf = out.is_file() and out.suffix.lower() == ".gguf"
    if not ((out / "quantize_config.json").is_file() if packed else is_gguf):
        kind = "a quantized model's folder" if packed else "a .gguf file"
        raise FileExistsError(f"{out} exists and is not {kind}. Choose a new name.")
    refuse_to_replace(out, overwrite)
