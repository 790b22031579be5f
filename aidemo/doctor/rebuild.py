"""Carries out a repair: writes the planned folder, and has the doctor examine it."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

from aidemo.doctor.against_base import base_errors
from aidemo.doctor.examine import Model, diagnose, find, name_of
from aidemo.doctor.repair_plan import plan_repair
from aidemo.doctor.report import Report
from aidemo.files.atomic import building
from aidemo.files.folder import read_folder
from aidemo.wording import some


def repair(model: Model, base: Model, out: Model) -> Report:
    """Write the folder `out` from the weights of `model` and the other files of `base`.

    What the fine-tune changed on purpose is kept: added tokens, its template, its quantization.
    The report's notes say where each file came from, and its findings are about the result.
    """
    target = Path(out).expanduser()
    if os.path.lexists(target):
        raise FileExistsError(f"{target} exists already. A repair writes a new folder: name one.")
    path, original = (find(replace(name_of(each), quant="")) for each in (model, base))
    for source in (path, original):
        if not source.is_dir():
            raise ValueError(
                f"{source.name} is not a transformers folder. A GGUF file cannot be repaired: "
                "repair the folder that it was made from, and convert that again."
            )
        if source.resolve() in target.resolve().parents:
            raise ValueError(f"{target} is inside {source}, which is never changed. Name another.")
    if errors := base_errors(original):
        raise ValueError(f"The base is itself faulty; try another hub's copy. {errors}")
    ours = read_folder(path)
    parts = plan_repair(ours, read_folder(original))
    with building(target) as folder:
        for name, part in parts.items():
            (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(part.content, Path):
                shutil.copyfile(part.content, file)  # not a link, or a later save would change both
            else:
                file.write_text(json.dumps(part.content, indent=2) + "\n", encoding="utf-8")
    report = diagnose(out, base=base)
    for origin in sorted({part.origin for part in parts.values()}, reverse=True):
        files = [name for name, part in parts.items() if part.origin == origin]
        report.notes.append(f"{origin}: {', '.join(files)}")
    copied = {part.content.name for part in parts.values() if isinstance(part.content, Path)}
    if left_out := sorted(ours.names - parts.keys() - copied):
        report.notes.append(f"left out: {some(left_out, 8)}")
    return report
