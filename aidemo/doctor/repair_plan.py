"""Decides what goes into a repaired folder. Nothing is written here.

The rule: the weights are the user's. Code is the base's. A file or a setting of the user's stays
if it is sound, since it may be there on purpose, and the base supplies all the rest.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aidemo.checks import check_damage, code, packing, template, tokenizer, weights
from aidemo.doctor.against_base import moved_tokens, shape_differences
from aidemo.files.damage import MAX_TEXT_BYTES
from aidemo.files.folder import INDEX, WEIGHT_FILES, WEIGHTS, Folder, table
from aidemo.wording import some

SMALL_FILE = re.compile(r".*\.(json|txt|model|tiktoken|spm|jinja|py|md)|LICENSE.*")
VOCABULARY = re.compile(tokenizer.VOCABULARY_FILE.pattern + r"|merges\.txt")
TOKEN_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILE = re.compile(r"chat_template\.(jinja|json)")
QUANTIZER_FILES = ("quantize_config.json", "quant_config.json")
CODE_KEYS = ("auto_map", "tokenizer_class", "processor_class", "image_processor_type")
Json = dict[str, Any]


@dataclass(frozen=True)
class Part:
    """One file of the new folder."""

    content: Path | Json  # a file to copy, or JSON to write
    origin: str


def plan_repair(ours: Folder, base: Folder) -> dict[str, Part]:
    """Raises ValueError when the base's files cannot make these weights work."""
    _refuse_unless_related(ours, base)
    too_many_tokens = 0 < ours.embedding_rows < len(tokenizer.ordinary_tokens(ours))
    foreign = bool(moved_tokens(ours, base)) or too_many_tokens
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

    parts = _copies(base, "base") | _copies(ours, "yours")
    parts |= {n: part for n, part in _copies(base, "base").items() if n.endswith(".py")}
    for kind, source in ((VOCABULARY, words), (TEMPLATE_FILE, voice)):
        chosen = _copies(source, "yours" if source is ours else "base")
        parts = {n: p for n, p in parts.items() if not kind.fullmatch(n)}
        parts |= {n: p for n, p in chosen.items() if kind.fullmatch(n)}
    parts = {n: p for n, p in parts.items() if n not in TOKEN_SETTINGS}
    parts |= {name: _setting_part(name, content, ours, base) for name, content in settings.items()}
    return dict(sorted((parts | _weights(ours)).items()))


def _refuse_unless_related(ours: Folder, base: Folder) -> None:
    if weights.is_adapter(ours):
        raise ValueError(f"An adapter must be merged first.\n{weights.check_adapter(ours)}")
    if not ours.weight_files:
        raise ValueError(f"{ours.path} holds no weights, and a repair keeps only yours.")
    for finding in check_damage(ours):
        if finding.file.endswith((".safetensors", ".bin")):
            raise ValueError(f"The base's files cannot replace damaged weights.\n{finding}")
    if wrong := shape_differences(ours, base):
        fix = "Give the model that these weights were really made from as the base."
        raise ValueError(f"The shapes disagree: {some(wrong, 2)}. {fix}")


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
        found = weights.check_fit(replace(ours, json={"config.json": config}))
        faults = [finding for finding in found if finding.severity == "error"]
        if not faults:
            return config
    raise ValueError(f"The base's config does not fit these weights. {faults[0].message}")


def _quantization(ours: Folder) -> Json:
    """What the config declares, or the quantizer's own file, or failing those the shapes."""
    declared, inferred = ours.quantization, packing.infer_quantization(ours)
    plain = ours.tensors and not packing.packed_format(ours)
    if plain and declared.get("quant_method") in ("gptq", "awq"):
        return {}
    if declared and not packing.contradictions(declared, inferred):
        return declared
    noted = next((ours.json[name] for name in QUANTIZER_FILES if name in ours.json), {})
    if inferred and noted.get("quant_method") and not packing.contradictions(noted, inferred):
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
    fault = template.template_fault(facts)
    sound = not fault or fault.severity == "info" or template.needs_parts(facts)
    voice = ours if facts.template and sound else base
    if config := settings.get("tokenizer_config.json"):
        config.pop("chat_template", None)
        config |= {k: v for k, v in voice.tokenizer_config.items() if k == "chat_template"}
    facts = replace(facts, template=template.folder_template(voice)[1])
    if not template.template_fault(facts) and (ending := template.unstopped_ending(facts)):
        file, stops = template.stop_ids(merged)
        settings[file] = settings[file] | {"eos_token_id": [facts.control[ending], *stops]}
    return voice


def _copies(folder: Folder, origin: str) -> dict[str, Part]:
    """The undamaged small files: no other weights, and no state of the optimizer."""
    patterns = ("additional_chat_templates/*.jinja", "[0-9]_*/*.json", "[a-z]*/*.py")
    nested = [f.relative_to(folder.path).as_posix() for p in patterns for f in folder.path.glob(p)]
    skipped = {*WEIGHT_FILES, "adapter_config.json"}
    if origin == "base":
        skipped |= {*QUANTIZER_FILES, "README.md", "trainer_state.json"}
    return {
        name: Part(folder.path / name, origin)
        for name in {*folder.names, *nested} - skipped
        if SMALL_FILE.fullmatch(name)
        and (folder.path / name).is_file()
        and name not in folder.damaged
    }


def _setting_part(name: str, content: Json, ours: Folder, base: Folder) -> Part:
    mine, theirs = ours.json.get(name, {}), base.json.get(name, {})
    if content == theirs:
        return Part(content, "base")
    if content == mine:
        return Part(content, "yours")
    changed = sorted(key for key in content if content[key] != theirs.get(key))
    kept = [key for key in changed if content[key] == mine.get(key)]
    made = [key for key in changed if key not in kept]
    origin = f"base, with your {some(kept, 6)}" if kept else "base"
    return Part(content, f"{origin}, with new {some(made)}" if made else origin)


def _weights(ours: Folder) -> dict[str, Part]:
    files = [name for name in ours.weight_files if not name.endswith(".index.json")]
    if len(files) == 1 and files[0].endswith(".safetensors"):
        return {WEIGHTS: Part(ours.path / files[0], "yours")}
    if not ours.tensors:
        return {name: Part(ours.path / name, "yours") for name in ours.weight_files}
    index = {
        "metadata": {"total_size": sum((ours.path / name).stat().st_size for name in files)},
        "weight_map": {name: tensor.file for name, tensor in ours.tensors.items()},
    }
    parts = {name: Part(ours.path / name, "yours") for name in files}
    return parts | {INDEX: Part(index, "new, from your shards' headers")}
