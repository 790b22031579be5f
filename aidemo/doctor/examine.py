"""Runs the checks that were asked for, and gathers what they find into one report."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from aidemo.checks import Finding, check_files, gguf_models
from aidemo.checks.finding import BASE, quote
from aidemo.doctor import verdict
from aidemo.doctor.against_base import chat_facts, compare_files
from aidemo.doctor.environment import check_environment
from aidemo.doctor.report import Report
from aidemo.doctor.verdict import Observed
from aidemo.files.folder import model_root, read_folder, table
from aidemo.hub import conversions, download, names
from aidemo.loading import fetch
from aidemo.quantize.to_gguf import gguf_type
from aidemo.runtime.child import StepError, progress_bar, run_step

Model = str | os.PathLike[str]
DTYPES = ("float16", "bfloat16", "float32")
NOT_RUN = "the weights' values, which may hold NaN, and whether it loads and answers (--run)."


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
    report = Report(os.fspath(model), [], unchecked=[NOT_RUN])
    findings = check_files(path)
    if path.is_dir() and (quant := name.quant):
        if run and all(finding.severity != "error" for finding in findings):
            path, findings = _convert(path, quant, trust_remote_code)
        if path.is_dir():
            report.unchecked.append(f"{quant} itself: only its source exists, until --run or load.")
            run = False
    if original:
        findings += compare_files(path, original)
    if run:
        findings += _run_checks(report, path, original, dtype, trust_remote_code)
    if base:
        findings = [replace(f, fix=f.fix.replace(BASE, quote(os.fspath(base)))) for f in findings]
    if not update and name.repo and any(f.severity != "info" for f in findings):
        command = f"aidemo doctor {quote(report.subject)} --update"
        report.notes.append(f"Its publisher may have corrected it since the download: {command}")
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


def _convert(folder: Path, quant: str, trust_remote_code: bool) -> tuple[Path, list[Finding]]:
    try:
        path = fetch(f"{folder}:{quant}", trust_remote_code=trust_remote_code)
    except (ValueError, RuntimeError) as error:
        message = f"It cannot be converted to {quant}. {error}"
        fix = f"aidemo doctor {quote(folder)} --run"
        return folder, [Finding("error", folder.name, message, fix)]
    return path, check_files(path)


def _run_checks(
    report: Report, path: Path, original: Path | None, dtype: str | None, trust: bool
) -> list[Finding]:
    """The findings of a run. What it measured, and what it left out, is written in `report`."""
    if reason := _why_not_run(path, trust):
        return [reason]
    seen = observe_in_child(path, dtype, trust)
    findings = list(verdict.judge(seen, path, chat_facts(path)))
    report.notes += verdict.notes(seen)
    if seen.perplexity or not seen.finite:
        report.unchecked = ["a chat turn."] if seen.reply is None else []
    if original and seen.perplexity:
        if _why_not_run(original, trust):
            report.unchecked.append("the base's perplexity, because the base cannot be run.")
            return findings
        reference = observe_in_child(original, dtype, trust)
        findings += verdict.against_base(seen, reference, path)
        report.notes += [f"The base: {note}" for note in verdict.notes(reference)]
    return findings


def _why_not_run(path: Path, trust: bool) -> Finding | None:
    if not path.is_dir():
        return None
    if models := gguf_models(path):
        fix = f"aidemo doctor {quote(models[0])} --run"
        return Finding("info", path.name, "Not run: this folder holds several models.", fix)
    folder = read_folder(path)
    auto_map = table(folder.config.get("auto_map"))
    has_text_model = folder.text_config is not folder.config or "AutoModelForCausalLM" in auto_map
    if not folder.config or not (folder.is_language_model or has_text_model):
        return Finding("info", "config.json", verdict.NOT_A_LANGUAGE_MODEL, "")
    if auto_map and not trust:
        message = "Not run: the model comes with Python code, which runs only if you ask for it."
        fix = f"Read its .py files, then:\naidemo doctor {quote(path)} --run --trust-remote-code"
        return Finding("info", "config.json", message, fix)
    return None


def observe_in_child(path: Path, dtype: str | None, trust: bool) -> Observed:
    """A broken model can crash its process, or use up the memory. Then it is not ours."""
    from aidemo.doctor import observe  # brings numpy, which the file checks do without

    with tempfile.TemporaryDirectory() as scratch, progress_bar(f"Running {path.name}") as show:
        out, died = Path(scratch, "observed.json"), ""
        try:
            run_step(observe.main, show, path=path.absolute(), out=out, dtype=dtype, trust=trust)
        except (StepError, MemoryError) as error:
            died = f"The process died. {error.cause if isinstance(error, StepError) else error}"
        seen = Observed(**json.loads(out.read_bytes())) if out.exists() else Observed()
    seen.error = (seen.error or died).replace(str(path.absolute()), str(path))
    return seen
