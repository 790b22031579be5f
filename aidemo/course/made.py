"""The GPTQ, AWQ and rounded models that lessons share: made once, then found in the cache."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from aidemo.files.atomic import one_at_a_time
from aidemo.files.hub import locate
from aidemo.files.texts import calibration_text
from aidemo.files.words import say
from aidemo.machine.paths import home
from aidemo.quantize import quantize
from aidemo.quantize.packed import Plan, plan_packing
from aidemo.quantize.source import model_name, read_config

if TYPE_CHECKING:
    from aidemo.course.setup import Lesson

# Rough minutes on two CPU cores for each gigabyte of 16-bit weights.
_MINUTES_PER_GB = {"rtn": 1, "gptq": 4, "awq": 8}


def made_model(lesson: "Lesson", method: str) -> Path:
    """The folder of the lesson's source model as 4-bit "gptq", "awq" or "rtn".

    A preset's published checkpoint is downloaded. Anything else is made here, the first time.
    """
    if method not in _MINUTES_PER_GB:
        raise ValueError(f"The method is one of {', '.join(_MINUTES_PER_GB)}, not {method!r}.")
    if published := {"gptq": lesson.gptq_model, "awq": lesson.awq_model}.get(method):
        with suppress(FileNotFoundError, PermissionError):  # Not every hub has it.
            return locate(published)
    source = locate(lesson.source_model)
    plan = plan_packing(read_config(source), method)
    out = home() / "made" / _fingerprint(source, plan) / f"{model_name(source)}-{method.upper()}"
    with one_at_a_time(out.with_name("making.lock")):  # Two notebooks may want it at once.
        if not out.exists():
            gigabytes = sum(file.stat().st_size for file in source.glob("*.safetensors")) / 1e9
            minutes = max(1, round(gigabytes * _MINUTES_PER_GB[method]))
            say(f"{out.name} is not in the cache. Making it: about {minutes} min on two CPU cores.")
            quantize(source, method, out)
    return out


def _fingerprint(source: Path, plan: Plan) -> str:
    """Changes when anything that the result depends on does, such as retrained weights."""
    files = sorted(file for file in source.iterdir() if file.is_file())
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    text = calibration_text() if plan.calibration_tokens else ""
    facts = json.dumps([str(source.resolve()), stamps, asdict(plan), text])
    return hashlib.sha256(facts.encode()).hexdigest()[:12]
