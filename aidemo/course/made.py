"""The GPTQ, AWQ and rounded models that lessons share: made once, then found in the cache."""

from contextlib import suppress
from pathlib import Path

from aidemo.course.setup import Lesson
from aidemo.files.atomic import one_at_a_time
from aidemo.files.corpus import calibration_text
from aidemo.hub import conversions, download, names, sources
from aidemo.machine.platforms import home
from aidemo.quantize import quantize
from aidemo.quantize.packed import plan_packing
from aidemo.quantize.source import read_source
from aidemo.wording import say

# Rough minutes on two CPU cores for each gigabyte of 16-bit weights.
_MINUTES_PER_GB = {"rtn": 1, "gptq": 4, "awq": 8}


def made_model(lesson: Lesson, method: str) -> Path:
    """The folder of the lesson's source model as 4-bit "gptq", "awq" or "rtn".

    A preset's published checkpoint is downloaded. Anything else is made here, the first time.
    """
    if method not in _MINUTES_PER_GB:
        raise ValueError(f"The method is one of {', '.join(_MINUTES_PER_GB)}, not {method!r}.")
    if published := {"gptq": lesson.gptq_model, "awq": lesson.awq_model}.get(method):
        with suppress(FileNotFoundError, PermissionError):  # Not every hub has it.
            return download.locate(names.parse(published))
    source = download.locate(names.parse(lesson.source_model))
    plan = plan_packing(read_source(source).text_config, method)
    # The place changes with anything that the result depends on, such as retrained weights.
    text = calibration_text() if plan.calibration_tokens else ""
    recipe = conversions.digest((conversions.place(source).name, plan, text))
    out = home() / "made" / recipe / f"{sources.model_name(source)}-{method.upper()}"
    with one_at_a_time(out.with_name("making.lock")):  # Two notebooks may want it at once.
        if not out.exists():
            gigabytes = sum(file.stat().st_size for file in source.glob("*.safetensors")) / 1e9
            minutes = max(1, round(gigabytes * _MINUTES_PER_GB[method]))
            say(f"{out.name} is not in the cache. Making it: about {minutes} min on two CPU cores.")
            quantize(source, method, out)
    return out
