"""Examines a model, alone or beside its base, or else the environment, and makes the report."""

import filecmp
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from aidemo.checks import chat_facts, check_files, gguf_models, weights
from aidemo.checks.finding import BASE, NOT_RUN, Finding, Report, label, quote, repairable
from aidemo.checks.gguf_header import read_shards
from aidemo.checks.tokenizer import PROCESSOR_FILES, ordinary_tokens
from aidemo.files.folder import EMBEDDING, Folder, model_root, read_folder, table
from aidemo.hub import conversions, download, names
from aidemo.loading import fetch
from aidemo.machine import extras
from aidemo.machine.facts import Machine, describe
from aidemo.machine.install.plan import fits
from aidemo.machine.resources import GIB
from aidemo.quantize.to_gguf import gguf_type
from aidemo.wording import size, some

Model = str | os.PathLike[str]
DTYPES = ("float16", "bfloat16", "float32")
# A wrong value in one of these changes the output, and no shape shows it.
SILENT_SETTINGS = ("rope_theta", "rms_norm_eps", "layer_norm_eps", "hidden_act", "model_type")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
WRONG_BASE = "Give the model that these weights were really made from as --base."


def diagnose(
    model: Model | None = None,
    *,
    run: bool = False,
    base: Model | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    update: bool = False,
) -> Report:
    """Check a model, named as for `aidemo.load`. With no model, check the environment.

    run: also load it in a child process, and try its tokenizer, its logits and a chat turn.
    base: the model that it was made from, to compare with.
    dtype: run a transformers model in "float16", "bfloat16" or "float32".
    trust_remote_code: let `run` execute the Python files that come with the model.
    update: first get the publisher's latest files of a model from a hub.
    """
    if dtype and (dtype not in DTYPES or not run):
        raise ValueError(f"--dtype goes with --run, and is one of {', '.join(DTYPES)}.")
    if model is None:
        if run or base or update:
            raise ValueError("--run, --base and --update need a model: aidemo doctor MODEL --run")
        return check_environment()
    name = name_of(model)
    path = find(name, update)
    original = find(name_of(base)) if base else None
    report = Report(os.fspath(model), check_files(path), unchecked=[NOT_RUN])
    if name.quant and path.is_dir() and run and report.ok:
        path = fetch(f"{path}:{name.quant}", trust_remote_code=trust_remote_code)
        report.findings = check_files(path)
    if original:
        report.findings += compare_files(path, original)
    if name.quant and path.is_dir():
        report.unchecked.append(f"{name.quant} itself: only its source exists, until --run.")
    elif run:
        _run(report, path, original, dtype, trust_remote_code)
    if not update and name.repo and any(f.severity != "info" for f in report.findings):
        command = f"aidemo doctor {quote(report.subject)} --update"
        report.notes.append(f"Its publisher may have corrected it since the download: {command}")
    named = quote(os.fspath(base)) if base else BASE
    findings = [replace(f, fix=f.fix.replace(BASE, named)) for f in report.findings]
    return replace(report, findings=findings)


def name_of(model: Model) -> names.ModelName:
    """Unlike for `load`, a link to nothing is a local file too."""
    if not os.fspath(model):
        raise ValueError("The model's name is empty. Give a file, a folder or owner/repo.")
    path = Path(model).expanduser()
    return names.ModelName(path=path) if os.path.lexists(path) else names.parse(model)


def find(name: names.ModelName, update: bool = False) -> Path:
    """Files are taken as they are, however broken. `NAME:QUANT` is its conversion, once made."""
    path = model_root(download.locate(name, gguf_type, update))
    if path.is_dir() and len(models := gguf_models(path)) == 1:
        path = models[0]
    if name.quant and path.is_dir():
        return conversions.find(path, gguf_type(name.quant)) or path
    if name.quant:
        names.require_type(path.name, name.quant)
    return path


def _run(report: Report, path: Path, base: Path | None, dtype: str | None, trust: bool) -> None:
    """Add to the report what a run finds, measures and leaves out."""
    from aidemo.doctor.trial_run import TrialRun  # brings numpy, which the file checks do without

    if reason := _why_not_run(path, trust):
        report.findings.append(reason)
        return
    ours = TrialRun(path, dtype, trust, faulty=not report.ok).in_child()
    report.findings += ours.findings
    report.notes += ours.notes
    report.unchecked = ours.unchecked
    if not (base and ours.perplexity):
        return
    theirs = None if _why_not_run(base, trust) else TrialRun(base, dtype, trust).in_child()
    if not (theirs and theirs.perplexity):
        report.unchecked.append("the base's perplexity, because the base cannot be run.")
        return
    report.notes += [f"The base: {note}" for note in theirs.notes]
    # Quantizing to 4 bits adds a tenth to a half, and fine-tuning seldom doubles it.
    if ours.perplexity > 3 * theirs.perplexity:
        message = f"Perplexity is {ours.perplexity:,.1f}, and the base's {theirs.perplexity:,.1f}. "
        message += "Unsure: too few bits or too high a learning rate may have harmed it."
        fix = f"aidemo compare {BASE} {quote(path)}"
        report.findings.append(Finding("warning", ours.name, message, fix))


def _why_not_run(path: Path, trust: bool) -> Finding | None:
    damaged = Finding("info", label(path), "Not run: a file is damaged.", "")
    if not path.is_dir():
        return damaged if read_shards(path)[1] else None
    if models := gguf_models(path):
        fix = f"aidemo doctor {quote(models[0])} --run"
        return Finding("info", label(path), "Not run: this folder holds several models.", fix)
    folder = read_folder(path)
    if folder.damaged.keys() - folder.spare_json:
        return damaged
    auto_map = table(folder.config.get("auto_map"))
    has_text_model = folder.text_config is not folder.config or "AutoModelForCausalLM" in auto_map
    if not folder.config or not (folder.is_language_model or has_text_model):
        return Finding("info", "config.json", "Not run: it does not continue text.", "")
    if auto_map and not trust:
        message = "Not run: the model comes with Python code, which runs only if you ask for it."
        fix = f"Read its .py files, then:\naidemo doctor {quote(path)} --run --trust-remote-code"
        return Finding("info", "config.json", message, fix)
    return None


def base_errors(base: Path) -> str:
    return some((f"{f.file}: {f.message}" for f in check_files(base) if f.severity == "error"), 1)


def compare_files(path: Path, base: Path) -> Iterator[Finding]:
    if errors := base_errors(base):
        message = f"Not compared, because the base is itself faulty. {errors}"
        yield Finding("warning", label(base), message, f"aidemo doctor {BASE}")
        return
    if path.is_dir() and base.is_dir():
        yield from _compare_folders(read_folder(path), read_folder(base))
    try:
        ours, theirs = chat_facts(path), chat_facts(base)
    except (ValueError, OSError):  # a damaged GGUF file, which the file checks report
        return
    if not ours.control:  # there is no tokenizer to compare
        return
    if theirs.template and not ours.template:
        message = "The base has a chat template, and this model has lost it."
        yield Finding("error", ours.template_file, message, ours.fix)
    elif ours.template.split() != theirs.template.split():
        message = "The chat template is not the base's. That is right if training used this one."
        yield Finding("info", ours.template_file, message, "")
    moved = [text for text, id_ in theirs.control.items() if ours.control.get(text, id_) != id_]
    if moved:
        message = f"{some(moved)}: not the same ids as in the base. The tokenizers are different."
        yield Finding("error", ours.stops_file, message, ours.fix)


def _compare_folders(ours: Folder, base: Folder) -> Iterator[Finding]:
    if wrong := shape_differences(ours, base):
        message = f"The weights do not have the base's shapes: {some(wrong, 1)}."
        yield Finding("error", ours.weight_files[0], message, WRONG_BASE)
        return
    if moved := moved_tokens(ours, base):
        message = f"The ids of {some(map(repr, moved))} differ from the base's."
        yield repairable(ours, "tokenizer.json", f"{message} It is another tokenizer.")
    # transformers 5 saves rope_theta one level down.
    settings = ours.text_config | table(ours.text_config.get("rope_parameters"))
    original = base.text_config | table(base.text_config.get("rope_parameters"))
    for key in SILENT_SETTINGS:
        mine, theirs = settings.get(key), original.get(key)
        if ours.config and theirs is not None and mine != theirs:
            message = f"{key} is {mine}, but {theirs} in the base. Unsure: did training change it?"
            fix = f"If not, set {key} to {theirs!r} in config.json."
            yield Finding("warning", "config.json", message, fix)
    code = sorted(name for name in ours.names & base.names if name.endswith(".py"))
    same, _, _ = filecmp.cmpfiles(ours.path, base.path, code, shallow=False)
    if changed := [name for name in code if name not in same]:
        message = f"{some(changed)}: not the same as in the base. Unsure: edited, or a stale copy."
        yield repairable(ours, changed[0], message, "warning")
    processor = () if ours.names & set(PROCESSOR_FILES) else PROCESSOR_FILES  # either will do
    needed = {"generation_config.json", "tokenizer_config.json", *processor}
    if absent := sorted(needed & base.names - ours.names):
        message = f"The base has {some(absent)}, and this folder does not, so defaults are used."
        yield repairable(ours, absent[0], message, "warning")


def moved_tokens(ours: Folder, base: Folder) -> list[str]:
    """Tokens whose id changed, although the embedding kept its size and so its meaning."""
    if ours.embedding_rows != base.embedding_rows:
        return []
    mine, theirs = ordinary_tokens(ours), ordinary_tokens(base)
    moved = [text for text, id_ in theirs.items() if mine.get(text) != id_]
    renamed = len(moved) < 1000 and not mine.keys() & moved  # reserved tokens, given a use
    return [] if renamed or not mine else moved


def shape_differences(ours: Folder, base: Folder) -> list[str]:
    """Where the weights cannot have come from the base. The vocabulary may have another size."""
    if not (ours.tensors and base.tensors):  # .bin files, whose shapes only unpickling shows
        sizes = [(key, ours.config.get(key), base.config.get(key)) for key in SIZES]
        return [f"{key} is {a}, and {b} in the base" for key, a, b in sizes if a and b and a != b]
    mine, theirs = weights.plain_shapes(ours), weights.plain_shapes(base)
    rows, wrong = base.embedding_rows, []
    for name in sorted(mine.keys() & theirs.keys()):
        # A classifier has a row for each label, and an embedding one for each token.
        free = theirs[name][:1] == (rows,) or "classifier" in name or EMBEDDING.search(name)
        first = 1 if free else 0
        if mine[name][first:] != theirs[name][first:]:
            wrong.append(f"{name} is {list(mine[name])}, and {list(theirs[name])} in the base")
    layers, original = weights.stored_layers(ours), weights.stored_layers(base)
    # A base may hold an extra layer that predicts further tokens, which training drops.
    if layers and original and layers not in (original, base.config.get("num_hidden_layers")):
        wrong.append(f"there are {layers} layers, and {original} in the base")
    if not mine.keys() & theirs.keys():
        wrong.append("no tensor has the same name as one of the base's")
    return wrong


def check_environment() -> Report:
    """Whether this machine and its packages can run a model."""
    machine = describe()
    findings = list(check_machine(machine))
    for extra, models in {"transformers": "Safetensors", "quantize": "GPTQ and AWQ"}.items():
        try:
            extras.require(extra)
        except extras.MissingExtraError as error:
            message = f"{models} models cannot run. {error.cause}"
            findings.append(Finding("info", extra, message, error.fix))  # an extra is optional
            break
    try:
        download.chosen_hub()
    except ValueError as error:
        findings.append(Finding("error", "AIDEMO_HUB", str(error), "unset AIDEMO_HUB"))
    return Report("This environment", findings, str(machine).splitlines())


def check_machine(machine: Machine) -> Iterator[Finding]:
    engine, supported = machine.engine, extras.supported_engine()
    if not engine.works:
        yield Finding("error", extras.ENGINE, f"It is {engine}.", "aidemo install")
    elif not supported.accepts(engine.version):
        message = f"Version {engine.version} is installed, and aidemo needs {supported.versions}."
        yield Finding("error", extras.ENGINE, message, "aidemo install")
    elif not fits(machine):
        message = f"It is {engine}, so the {machine.gpus[0].name} stays idle."
        yield Finding("warning", extras.ENGINE, message, "aidemo install")
    if machine.memory_bytes < GIB:
        message = f"Only {size(machine.memory_bytes)} is free, so a load may be killed."
        yield Finding("warning", "memory", message, "Shut down other notebooks' kernels.")
    if machine.disk_bytes < 2 * GIB:
        message = f"Only {size(machine.disk_bytes)} is free, and a full disk cuts files short."
        fix = "export AIDEMO_HOME=/larger/disk/aidemo HF_HOME=/larger/disk/huggingface"
        yield Finding("warning", machine.cache, message, fix)
