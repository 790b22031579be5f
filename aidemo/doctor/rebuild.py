"""Carries out a repair: writes the planned folder, and has the doctor examine it."""

import json
import os
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from aidemo.doctor.against_base import base_errors
from aidemo.doctor.examine import Model, diagnose, find, name_of
from aidemo.doctor.repair_plan import Json, plan_repair
from aidemo.doctor.report import Report
from aidemo.files.atomic import building
from aidemo.files.folder import INDEX, Folder, read_folder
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
            fix = "For a GGUF file, repair the folder that it was made from, and convert that."
            raise ValueError(f"{source.name} is not a transformers folder. {fix}")
        if source.resolve() in target.resolve().parents:
            raise ValueError(f"{target} is inside {source}, which is never changed. Name another.")
    if errors := base_errors(original):
        raise ValueError(f"The base is itself faulty; try another hub's copy. {errors}")
    ours, theirs = read_folder(path), read_folder(original)
    plan = plan_repair(ours, theirs)
    by_origin = defaultdict(list)
    with building(target) as folder:
        for name, content in sorted(plan.items()):
            file = folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, file)  # not a link, or a later save would change both
            else:
                file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            by_origin[_origin(name, content, ours, theirs)].append(name)
    report = diagnose(out, base=base)
    for origin, files in sorted(by_origin.items(), reverse=True):
        report.notes.append(f"{origin}: {', '.join(files)}")
    unused = [name for name in ours.names - plan.keys() if path / name not in plan.values()]
    if unused:
        report.notes.append(f"left out: {some(sorted(unused), 8)}")
    return report


def _origin(name: str, content: Path | Json, ours: Folder, base: Folder) -> str:
    if isinstance(content, Path):
        return "base" if content == base.path / name else "yours"
    if name == INDEX:
        return "new, from your shards' headers"
    mine, theirs = ours.json.get(name, {}), base.json.get(name, {})
    if content == mine and content != theirs:
        return "yours"
    changed = sorted(key for key in content if content[key] != theirs.get(key))
    kept = [key for key in changed if content[key] == mine.get(key)]
    made = [key for key in changed if key not in kept]
    origin = f"base, with your {some(kept, 6)}" if kept else "base"
    return f"{origin}, with new {some(made)}" if made else origin
