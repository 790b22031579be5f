"""Real pip in a real environment, with tiny packages that break each other."""

import os
import subprocess
import venv

import pytest

from tests.machine.samples import tiny_wheel
from tools import lessons

INSTALL = """
import sys
from aidemo.machine.install import packages
from aidemo.machine.extras import Requirement
from tests.machine.samples import machine
packages.install([Requirement(sys.argv[1])], machine("linux-cpu"))
"""
USES_IF_THERE = "import importlib.util as u\nif u.find_spec('plugin'):\n    import plugin"


@pytest.mark.slow
def test_an_install_that_breaks_a_package_is_undone(tmp_path):
    index, private = tmp_path / "index", tmp_path / "private"
    present = [
        tiny_wheel(private, "OLD = 1", "base", "1+local"),  # on no index, like a platform's torch
        tiny_wheel(private, "from base import OLD", "mine", requires=["base"]),
        tiny_wheel(private, USES_IF_THERE, "host", requires=["plugin; extra == 'more'"]),
        tiny_wheel(private, "raise ImportError", "broken_before", requires=["base"]),
    ]
    tiny_wheel(index, "", "base", "2")
    tiny_wheel(index, "", "upgrades", requires=["base>=2"])
    tiny_wheel(index, "raise ImportError('no ScalingType')", "plugin")
    tiny_wheel(index, "", "harmless")
    venv.create(tmp_path / "env", with_pip=True)
    env = os.environ | {"PIP_DRY_RUN": "0", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}

    def python(*arguments):
        command = [tmp_path / "env/bin/python", *arguments]
        return subprocess.run(command, cwd=lessons.ROOT, env=env, capture_output=True, text=True)

    python("-m", "pip", "install", *present).check_returncode()
    before = python("-m", "pip", "freeze").stdout
    assert "would break mine" in python("-c", INSTALL, "upgrades").stderr
    assert "would break host" in python("-c", INSTALL, "plugin").stderr
    assert python("-m", "pip", "freeze").stdout == before
    python("-c", INSTALL, "harmless").check_returncode()
    python("-c", "import mine, host, harmless").check_returncode()
