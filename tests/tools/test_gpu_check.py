"""The GPU check without a GPU: all of it runs, and it does not pass where it should not."""

import os
import subprocess
import sys
import venv

import pytest

from tests.machine.samples import real_wheel
from tools import gpu_check, lessons


def test_it_fails_when_the_layers_stay_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_placement", lambda _: ["layer 0 assigned to device CPU"])
    trial = gpu_check.Trial(tmp_path, None, "", on_gpu=True)
    report, passed = gpu_check.run_checks(trial, [gpu_check.offload, gpu_check.chat])
    assert not passed and "offload: FAIL" in report and "chat: pass" in report


@pytest.mark.rehearsal
def test_every_check_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "REPORT", tmp_path / "report.md")
    assert gpu_check.main(["--cpu"]) == 0
    assert "rehearsed without a GPU" in gpu_check.REPORT.read_text(encoding="utf-8")


@pytest.mark.rehearsal
def test_given_a_wheel_it_needs_no_index(tmp_path):
    wheel = real_wheel(tmp_path / "carried")
    beside = ["download", "-q", "-d", wheel.parent, wheel]
    subprocess.run([sys.executable, "-m", "pip", *beside], check=True)
    venv.create(tmp_path / "env", with_pip=True)
    run = f"import sys, tools.gpu_check as g; g.REPORT = g.Path({str(tmp_path)!r}, 'r'); g.main()"
    command = [tmp_path / "env/bin/python", "-c", run, "--cpu", "--wheel", wheel]
    env = os.environ | {"PIP_INDEX_URL": "http://127.0.0.1:1", "AIDEMO_TORCH_INDEX": "none"}
    report = subprocess.check_output(command, cwd=lessons.ROOT, env=env, text=True)
    assert all(f"{check}: pass" in report for check in ("engine", "offload", "chat"))
    assert "packed: FAIL" in report  # PyTorch was not carried
