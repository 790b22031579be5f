"""The Makefile, copied away from the checkout and asked what it would do."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from aidemo.machine import extras
from tools import lessons


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(lessons.ROOT / name, tmp_path)
    env = {"PATH": os.environ["PATH"]}  # Without the flags of the make that runs these tests.
    return lambda *words: subprocess.check_output(
        ["make", *words], cwd=tmp_path, env=env, text=True
    )


def test_it_lists_its_targets_and_each_sets_itself_up(make):
    listed = re.findall(r"^make (\S+)", make(), re.MULTILINE)
    targets = re.findall(r"^([a-z-]+):", (lessons.ROOT / "Makefile").read_text(), re.MULTILINE)
    assert ["help", *listed] == targets
    assert [target for target in listed if "-m venv .venv" not in make("-n", target)] == ["bundle"]


def test_lab_installs_little_and_opens_the_first_lesson(make):
    commands = make("-n", "lab", "EDITION=zh")
    assert "setup('lab')" in commands and "/lab/tree/notebooks/zh/00_first_chat.ipynb" in commands
    assert "torch" not in [each.name for each in extras.requirements("", "lab")]


def test_setup_is_repeated_only_when_the_dependencies_change(make, tmp_path):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/pip").touch()
    (tmp_path / ".venv" / ".ready-dev").touch()
    assert "pip install" not in make("-n", "execute")
    os.utime(tmp_path / ".venv" / ".ready-dev", (0, 0))
    assert "pip install" in make("-n", "execute")


def test_the_active_environment_is_used_on_request(make):
    commands = make("-n", "execute", "ENV=active", f"PYTHON={sys.executable}", "LESSON=03")
    assert "-m venv" not in commands
    assert f'"{sys.executable}" -m tools.execute --lesson "03"' in commands
