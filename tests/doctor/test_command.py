"""The two commands, the report's three forms, and the check of the environment."""

import json
import shlex
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import aidemo
from aidemo.cli import app
from aidemo.doctor import Finding, Report, diagnose
from aidemo.doctor.examine import check_machine
from aidemo.machine.engine import EngineState
from aidemo.machine.facts import describe
from aidemo.machine.resources import GIB, Gpu
from tests.checks.models import cut


def test_json_exit_status_and_a_fix_that_can_be_pasted(folder, small_folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    folder = folder.rename("my model's $copy")
    healthy = CliRunner().invoke(app, ["doctor", str(folder)])
    assert healthy.exit_code == 0 and "no problems found" in healthy.stdout
    cut(folder / "tokenizer.json", 1000)
    result = CliRunner().invoke(app, ["doctor", str(folder), "--json", "--base", str(small_folder)])
    (finding,) = json.loads(result.stdout)["findings"]
    assert result.exit_code == 1 and list(finding) == ["severity", "file", "message", "fix"]
    pasted = CliRunner().invoke(app, shlex.split(finding["fix"])[1:])
    assert pasted.exit_code == 0 and "yours: model.safetensors" in pasted.stdout


def test_text_from_a_model_stays_text():
    text = "<img src=x>\x1b[2J"
    report = Report(text, [Finding("error", text, text, text)], [text])
    assert "<img" not in report._repr_html_() and "&lt;img" in report._repr_html_()
    assert "\x1b" not in str(report) + report.to_json()


@pytest.mark.parametrize(
    "options", [{"run": True}, {"model": ""}, {"model": ".", "run": True, "dtype": "int4"}]
)
def test_bad_options(options):
    with pytest.raises(ValueError):
        diagnose(**options)


def test_environment(monkeypatch):
    monkeypatch.setenv("AIDEMO_HUB", "nowhere")
    report = diagnose()
    assert [f.file for f in report.findings if f.severity == "error"] == ["AIDEMO_HUB"]
    machine = replace(describe(), memory_bytes=8 * GIB, disk_bytes=8 * GIB, gpus=())
    assert list(check_machine(machine)) == []
    t4, cpu_only = Gpu("T4", (7, 5), GIB, GIB), EngineState(machine.engine.version)
    for change, words in [
        ({"gpus": (t4,), "engine": cpu_only}, "T4 stays idle"),
        ({"engine": EngineState()}, "not installed"),
        ({"engine": EngineState("0.2.0")}, "aidemo needs"),
        ({"disk_bytes": 0}, "full disk"),
    ]:
        (finding,) = check_machine(replace(machine, **change))
        assert words in finding.message


def test_a_verdict_says_what_it_did_not_check(folder):
    report = diagnose(folder)
    assert report.summary.endswith("no problems found in what was checked")
    assert all("NaN" in form for form in (str(report), report.to_json(), report._repr_html_()))


def test_a_type_stands_for_the_converted_file(folder, small_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("AIDEMO_HOME", str(tmp_path / "home"))
    assert "Not checked: Q8_0 itself" in str(diagnose(f"{folder}:Q8_0"))
    for name, words in [(f"{folder}:Q9_BOGUS", "not a GGUF type"), (f"{small_gguf}:Q4_0", "apply")]:
        with pytest.raises(ValueError, match=words):
            diagnose(name)

    def make_gguf(folder, out, *_, **__):
        out.parent.mkdir(exist_ok=True)
        out.symlink_to(small_gguf)

    monkeypatch.setattr("aidemo.quantize.to_gguf.make_gguf", make_gguf)
    cut(made := aidemo.fetch(f"{folder}:Q8_0"), 5_000_000)
    (finding,) = diagnose(f"{folder}:q8_0").findings
    assert finding.file == made.name and "cut short" in finding.message
    assert finding.fix.endswith(f"rm -f {made} && aidemo doctor {folder}:Q8_0 --run")
    made.unlink()
    report = diagnose(f"{folder}:Q8_0", run=True)
    assert made.exists() and report.summary.endswith("no problems found")
    assert "llama.cpp" in report.notes[0]
