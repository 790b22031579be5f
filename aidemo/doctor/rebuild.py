"""Rebuilds a model's folder from its weights and its base's files.

The rule: the weights are the user's. Code is the base's. A file or a setting of the user's stays
if it is sound, since it may be there on purpose, and the base supplies all the rest.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from aidemo.checks import check_damage, code, template, tokenizer, weights
from aidemo.checks.finding import Report
from aidemo.doctor import examine
from aidemo.doctor.examine import Model, find, name_of
from aidemo.files.atomic import building
from aidemo.files.damage import MAX_TEXT_BYTES
from aidemo.files.folder import INDEX, WEIGHT_FILES, WEIGHTS, Folder, read_folder, table
from aidemo.wording import some

SMALL_FILE = re.compile(r".*\.(json|txt|model|tiktoken|spm|jinja|py|md)|LICENSE.*")
VOCABULARY = re.compile(tokenizer.VOCABULARY_FILE.pattern + r"|merges\.txt")
TOKEN_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILE = re.compile(r"chat_template\.(jinja|json)")
QUANTIZER_FILES = ("quantize_config.json", "quant_config.json")
CODE_KEYS = ("auto_map", "tokenizer_class", "processor_class", "image_processor_type")
Json = dict[str, Any]
Plan = dict[str, Path | Json]  # for each file of the new folder, one to copy or JSON to write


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
    if errors := examine.base_errors(original):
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
    report = examine.diagnose(out, base=base)
    for origin, files in sorted(by_origin.items(), reverse=True):
        report.notes.append(f"{origin}: {', '.join(files)}")
    if unused := [name for name in ours.names - plan.keys() if path / name not in plan.values()]:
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


def plan_repair(ours: Folder, base: Folder) -> Plan:
    """Raises ValueError when the base's files cannot make these weights work."""
    if weights.is_adapter(ours):
        raise ValueError(f"An adapter must be merged first.\n{weights.check_adapter(ours)}")
    if not ours.weight_files:
        raise ValueError(f"{ours.path} holds no weights, and a repair keeps only yours.")
    for finding in check_damage(ours):
        if finding.file.endswith((".safetensors", ".bin")):
            raise ValueError(f"The base's files cannot replace damaged weights.\n{finding}")
    if wrong := examine.shape_differences(ours, base):
        raise ValueError(f"The shapes disagree: {some(wrong, 2)}. {examine.WRONG_BASE}")
    too_many_tokens = 0 < ours.embedding_rows < len(tokenizer.ordinary_tokens(ours))
    foreign = bool(examine.moved_tokens(ours, base)) or too_many_tokens
    faulty = [f.file for f in tokenizer.check_tokenizer(ours) if f.file != "tokenizer_config.json"]
    faulty += filter(VOCABULARY.fullmatch, ours.damaged)
    keep_vocabulary = tokenizer.has_vocabulary(ours) and not faulty and not foreign
    sound_code = all(finding.severity != "error" for finding in code.check_code(ours))
    keep_code = sound_code and any(code.references(ours)) and not any(code.references(base))
    # A foreign tokenizer's settings name its own tokens and ids, so they go with it.
    mine = {n: c for n, c in ours.json.items() if not (foreign and n in TOKEN_SETTINGS)}
    settings = {
        name: _merge(mine.get(name, {}), base.json.get(name, {}), keep_code)
        for name in {*mine, *base.json} - set(QUANTIZER_FILES)
        if name.endswith("config.json") or name in TOKEN_SETTINGS
    }
    settings["config.json"] = _config(ours, base, settings["config.json"], keep_code)
    words = ours if keep_vocabulary else base
    if not keep_vocabulary and not foreign:
        settings |= _with_added_tokens(ours, base, settings)
    merged = replace(ours, json={**words.json, **settings}, damaged={})
    voice = _whose_template(merged, ours, base, settings)
    return _copies(ours, base, words, voice) | settings | _weights(ours)


def _merge(mine: Json, theirs: Json, keep_code: bool) -> Json:
    if any(key.startswith("rope_") for key in mine):  # two spellings, which must not be mixed
        theirs = {key: value for key, value in theirs.items() if key != "rope_parameters"}
    if not keep_code:
        mine = {key: value for key, value in mine.items() if key not in CODE_KEYS}
    return theirs | mine


def _config(ours: Folder, base: Folder, merged: Json, keep_code: bool) -> Json:
    """The user's settings if they fit the weights, and otherwise the base's."""
    if "auto_map" in base.config or ("auto_map" in ours.config and not keep_code):
        merged |= {k: base.config[k] for k in ("model_type", "architectures") if k in base.config}
    related = keep_code or merged.get("model_type") == base.config.get("model_type")
    fixed: Json = {}
    rows = ours.embedding_rows
    if rows and base.embedding_rows in (0, base.config.get("vocab_size")):
        fixed["vocab_size"] = rows
    if quantization := _quantization(ours):
        fixed["quantization_config"] = quantization
    if "lm_head.weight" in ours.tensors.keys() - base.tensors.keys() and not ours.config:
        fixed["tie_word_embeddings"] = False  # training gave it a head of its own
    for candidate in [merged, base.config] if related else [base.config]:
        config = {k: v for k, v in candidate.items() if k != "quantization_config"} | fixed
        misfit = weights.check_fit(replace(ours, json={"config.json": config}))
        if not misfit or misfit.severity != "error":
            return config
        fault = misfit.message
    raise ValueError(f"The base's config does not fit these weights. {fault}")


def _quantization(ours: Folder) -> Json:
    """What the config declares, or the quantizer's own file, or failing those the shapes."""
    declared, inferred = ours.quantization, weights.infer_quantization(ours)
    if ours.is_gptq_or_awq and ours.tensors and not weights.packed_format(ours):
        return {}
    if declared and not weights.contradictions(declared, inferred):
        return declared
    noted = next((ours.json[name] for name in QUANTIZER_FILES if name in ours.json), {})
    if inferred and noted.get("quant_method") and not weights.contradictions(noted, inferred):
        return noted
    return inferred


def _with_added_tokens(ours: Folder, base: Folder, settings: dict[str, Json]) -> dict[str, Json]:
    """The base's tokenizer, with the tokens that training added and gave a row to."""
    rows = ours.embedding_rows or float("inf")
    described = table(ours.tokenizer_config.get("added_tokens_decoder"))
    entries = {id_: {"content": text} for text, id_ in tokenizer.added_tokens(ours).items()}
    entries = {id_: entry | table(described.get(str(id_))) for id_, entry in entries.items()}
    entries |= {entry["id"]: entry for entry in _listed_tokens(ours.path / "tokenizer.json")}
    known = {*tokenizer.added_tokens(base).values(), *tokenizer.ordinary_tokens(base).values()}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    new = [flags | e | {"id": n} for n, e in sorted(entries.items()) if n < rows and n not in known]
    changed: dict[str, Json] = {}
    if new and (original := base.json.get("tokenizer.json")):
        changed["tokenizer.json"] = original | {"added_tokens": original["added_tokens"] + new}
    config = settings.get("tokenizer_config.json", {})
    if new or described:
        decoder = dict(table(base.tokenizer_config.get("added_tokens_decoder")))
        decoder |= {str(e["id"]): {k: v for k, v in e.items() if k != "id"} for e in new}
        changed["tokenizer_config.json"] = config | {"added_tokens_decoder": decoder}
    if listed := settings.get("added_tokens.json"):
        usable = {text: n for text, n in listed.items() if entries.get(n) and n < rows}
        changed["added_tokens.json"] = usable
    return changed


def _listed_tokens(path: Path) -> list[Json]:
    """tokenizer.json lists its added tokens first, so they can be read even when it is cut."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        if path.is_file() and path.stat().st_size < MAX_TEXT_BYTES:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            start = text.index("[", text.index('"added_tokens"'))
            listed, _ = json.JSONDecoder().raw_decode(text, start)
            return [entry for entry in listed if isinstance(entry["id"], int) and entry["content"]]
    return []


def _whose_template(merged: Folder, ours: Folder, base: Folder, settings: Json) -> Folder:
    """Whose template to use. Puts it, and the stop token that it needs, into `settings`."""
    facts = replace(template.folder_facts(merged), template=template.folder_template(ours)[1])
    trial = template.try_template(facts)
    voice = ours if not trial.fault or trial.expects_other_input else base
    if config := settings.get("tokenizer_config.json"):
        config.pop("chat_template", None)
        config |= {k: v for k, v in voice.tokenizer_config.items() if k == "chat_template"}
    facts = replace(facts, template=template.folder_template(voice)[1])
    if ending := template.try_template(facts).unstopped:
        file, stops = template.stop_ids(merged)
        settings[file] = settings[file] | {"eos_token_id": [facts.control[ending], *stops]}
    return voice


def _copies(ours: Folder, base: Folder, words: Folder, voice: Folder) -> Plan:
    """`words` gives the vocabulary, and `voice` the template."""
    theirs = _small_files(base) - {*QUANTIZER_FILES, "README.md", "trainer_state.json"}
    mine = _small_files(ours) - {name for name in theirs if name.endswith(".py")}
    for kind, source in ((VOCABULARY, words), (TEMPLATE_FILE, voice)):
        unused = theirs if source is ours else mine
        unused.difference_update({name for name in unused if kind.fullmatch(name)})
    return {name: (ours if name in mine else base).path / name for name in mine | theirs}


def _small_files(folder: Folder) -> set[str]:
    """The undamaged ones: no other weights, and no state of the optimizer."""
    patterns = ("additional_chat_templates/*.jinja", "[0-9]_*/*.json", "[a-z]*/*.py")
    nested = [f.relative_to(folder.path).as_posix() for p in patterns for f in folder.path.glob(p)]
    skipped = {*WEIGHT_FILES, *TOKEN_SETTINGS, "adapter_config.json", *folder.damaged}
    names = {*folder.names, *nested} - skipped
    return {name for name in names if SMALL_FILE.fullmatch(name) and (folder.path / name).is_file()}


def _weights(ours: Folder) -> Plan:
    files = [name for name in ours.weight_files if not name.endswith(".index.json")]
    if len(files) == 1 and files[0].endswith(".safetensors"):
        return {WEIGHTS: ours.path / files[0]}
    plan: Plan = {name: ours.path / name for name in ours.weight_files}
    if ours.tensors:
        plan[INDEX] = {
            "metadata": {"total_size": sum((ours.path / name).stat().st_size for name in files)},
            "weight_map": {name: tensor.file for name, tensor in ours.tensors.items()},
        }
    return plan
