import os

import pytest

from aidemo.machine import platforms


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    """No setting of the machine that runs the tests, and a cache of their own."""
    markers = ("KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG", "AutoDLContainerUUID")
    for name in (*markers, "AIDEMO_BUILD", "AIDEMO_WHEELS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platforms, "AUTODL_DATA", tmp_path / "autodl-tmp")
    monkeypatch.setenv("AIDEMO_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AIDEMO_TORCH_INDEX", "none")
    monkeypatch.setenv("PIP_DRY_RUN", "1")  # whatever goes wrong, this environment is not changed


@pytest.fixture
def program(monkeypatch, tmp_path):
    """Put a shell script on PATH, to stand in for a GPU's tools."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write
