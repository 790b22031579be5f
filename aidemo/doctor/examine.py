"""Runs the checks that were asked for, and gathers what they find into one report."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from aidemo.checks import check_files, gguf_models
from aidemo.checks.finding import BASE, NOT_RUN, Finding, Report, label, quote
from aidemo.checks.gguf_header import read_shards
from aidemo.doctor.against_base import compare_files
from aidemo.files.folder import model_root, read_folder, table
from aidemo.hub import conversions, download, names
from aidemo.loading import fetch
from aidemo.machine import extras
from aidemo.machine.facts import Machine, describe
from aidemo.machine.install.plan import fits
from aidemo.machine.resources import GIB
from aidemo.quantize.to_gguf import gguf_type
from aidemo.wording import size

Model = str | os.PathLike[str]
DTYPES = ("float16", "bfloat16", "float32")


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


def check_environment() -> Report:
    """Whether this machine and its packages can run a model."""
    machine = describe()
    findings = list(check_machine(machine))
    for extra, models in {"transformers": "Safetensors", "quantize": "GPTQ and AWQ"}.items():
        try:
            extras.require(extra)
        except extras.MissingExtraError as error:
            # An extra is optional. One that is here in an unsupported version is a trap.
            unmet = extras.unmet(extras.requirements(extra))
            stale = any(extras.installed_version(each.name) for each in unmet)
            message = f"{models} models cannot run. {error.cause}"
            findings.append(Finding("warning" if stale else "info", extra, message, error.fix))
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
