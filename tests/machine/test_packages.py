import functools
import http.server
import sys
import threading
from contextlib import nullcontext
from dataclasses import replace

import pytest

from aidemo.machine.extras import Requirement
from aidemo.machine.install import packages
from aidemo.machine.steps import InstallError
from tests.machine.samples import machine, tiny_wheel

WANTED = [Requirement("torch", ">=2.6"), Requirement("quantizer")]


@pytest.fixture
def resolve(monkeypatch, tmp_path):
    """What real pip would install, from a folder where the newest quantizer needs a new torch."""
    for version in ("2.5.0", "2.8.0", "2.10.0", "2.14.1"):
        tiny_wheel(tmp_path, name="torch", version=version)
    tiny_wheel(tmp_path, name="quantizer", version="7.7", requires=["torch>=2.14.1"])
    for name, value in {"NO_INDEX": 1, "IGNORE_INSTALLED": 1, "FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")

    monkeypatch.setattr(packages, "undone_if_harmful", nullcontext)
    monkeypatch.setattr(packages, "unmet", list)

    def run(name, torch):
        monkeypatch.setattr(packages, "versions", lambda: {"torch": torch} if torch else {})
        packages.install(WANTED, machine(name))
        logs = "".join(log.read_text() for log in (tmp_path / "home/logs").iterdir())
        return logs.partition("Would install ")[2].splitlines()[0]

    return run


def test_an_older_release_that_accepts_the_present_torch_is_preferred(resolve, tmp_path):
    tiny_wheel(tmp_path, name="quantizer", version="7.0", requires=["torch>=2.8"])
    assert resolve("colab-t4", "2.8.0") == "quantizer-7.0 torch-2.8.0"


def test_torch_is_replaced_only_with_one_that_the_driver_runs(resolve, tmp_path):
    tiny_wheel(tmp_path, name="quantizer", version="7.0", requires=["torch>=2.8"])
    assert resolve("autodl-4090", "2.5.0") == "quantizer-7.0 torch-2.10.0"


def test_torch_is_left_alone_when_nothing_fits_the_driver(resolve):
    with pytest.raises(InstallError, match="torch was left alone"):
        resolve("autodl-4090", "2.8.0")


def test_a_cuda_13_driver_may_take_the_newest_torch(resolve):
    assert resolve("colab-t4", "2.8.0") == "quantizer-7.7 torch-2.14.1"


def test_without_a_gpu_torch_comes_from_the_cpu_index_if_that_answers(
    resolve, tmp_path, monkeypatch
):
    tiny_wheel(tmp_path / "cpu/torch", name="torch", version="2.14.1+cpu")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("AIDEMO_TORCH_INDEX", f"http://127.0.0.1:{server.server_port}/cpu/")
        assert resolve("linux-cpu", None) == "quantizer-7.7 torch-2.14.1+cpu"
        for name, have in [
            ("colab-t4", {}),
            ("autodl-no-gpu", {}),
            ("linux-cpu", {"torch": "2.8"}),
        ]:
            assert packages.cpu_torch_links(WANTED, have, machine(name)) == []
        server.shutdown()
    assert packages.cpu_torch_links(WANTED, {}, machine("linux-cpu")) == []


def test_what_only_gptqmodel_would_replace_is_left_alone():
    chosen = {"gptqmodel": "7.6.0", "torchao": "0.18.0", "numpy": "2.2.6", "protobuf": "7.37"}
    colab = {"numpy": "2.1.3", "protobuf": "6.33.6", "torchao": "0.10.0"}
    assert list(packages.without_needless(chosen, colab)) == ["gptqmodel"]
    kept = packages.without_needless(chosen, {"numpy": "1.26.4"})
    assert list(kept) == ["gptqmodel", "numpy", "protobuf"]


def test_the_gentlest_attempt_comes_first():
    have = {"torch": "2.11.0+cu130", "torchaudio": "2.11", "numpy": "2.1", "ipywidgets": "7.7.1"}
    ladder = packages.attempts(WANTED, have, 13)
    assert ladder[0] == ["torch==2.11.0+cu130", "numpy==2.1", "ipywidgets==7.7.1"]
    assert ladder[-1] == ["torchaudio", "ipywidgets==7.7.1"]
    assert packages.attempts(WANTED, {"torch": "2.0.0+cu118"}, 11) == []


def test_torch_may_upgrade_setuptools_but_not_past_pkg_resources():
    """A new environment of Python 3.11 has 65.5, and losing a module would undo the install."""
    assert all("setuptools<82" in x for x in packages.attempts(WANTED, {"setuptools": "65.5"}, 13))
    assert packages.attempts(WANTED, {"setuptools": "84.0"}, 13) == [[]]


def test_which_cuda_a_machine_runs():
    v100 = replace(machine("colab-t4").gpus[0], capability=(7, 0))
    assert packages.newest_cuda(machine("colab-t4", gpus=(v100,))) == 12
    assert packages.newest_cuda(machine("autodl-no-gpu")) == 12
    assert packages.newest_cuda(machine("linux-cpu")) is None


def test_a_restart_is_asked_for_only_when_a_loaded_package_changed(monkeypatch):
    now = {"numpy": "2.4", "rich": "14"}
    monkeypatch.setattr(packages, "versions", lambda: now)
    monkeypatch.setitem(sys.modules, "numpy", sys)
    packages.check_restart(now)
    with pytest.raises(RuntimeError, match="Restart the kernel.*numpy"):
        packages.check_restart(now | {"numpy": "1.26"})
    monkeypatch.delitem(sys.modules, "numpy")
    packages.check_restart(now | {"numpy": "1.26"})


def test_a_start_up_hook_of_a_replaced_package_is_no_reason_to_restart(monkeypatch, capsys):
    monkeypatch.setattr(packages, "versions", lambda: {"setuptools": "84"})
    monkeypatch.setitem(sys.modules, "_distutils_hack", sys)
    monkeypatch.delitem(sys.modules, "setuptools", raising=False)
    monkeypatch.delitem(sys.modules, "pkg_resources", raising=False)
    packages.check_restart({"setuptools": "65"})
    assert capsys.readouterr().out == ""
    monkeypatch.setitem(sys.modules, "setuptools", sys)
    packages.check_restart({"setuptools": "65"})
    assert "again: setuptools changed" in capsys.readouterr().out
