import functools
import http.server
import os
import shlex
import shutil
import subprocess
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from aidemo.cli import app
from aidemo.machine import facts, resources, steps
from aidemo.machine.engine import EngineState, probe
from aidemo.machine.install import carry_out, plan, plan_here
from aidemo.machine.install.plan import InstallPlan, Options, Route, cpu_recipe, make_plan
from aidemo.machine.steps import InstallError, Step
from tests.machine.samples import WAITS, machine, real_wheel, tiny_wheel, without_mtmd


@pytest.fixture
def index(monkeypatch, tmp_path):
    """The official index on loopback. Gives its folder of CPU wheels."""
    closing = threading.Event()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            if "0.3.37" not in self.path:
                return super().copyfile(source, target)
            with suppress(OSError):  # this version trickles, never stalling long enough to time out
                while not closing.wait(0.2):
                    target.write(source.read(1))
            return None

    handler = functools.partial(Handler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setattr(plan, "OFFICIAL_INDEX", f"http://127.0.0.1:{server.server_port}")
        folder = tmp_path / "index/cpu/llama-cpp-python"
        folder.mkdir(parents=True)
        yield folder
        closing.set()
        server.shutdown()


def without_compiler(tmp_path):
    return make_plan(machine("linux-cpu", compiler=None, cache=str(tmp_path)), Options())


def test_the_official_wheel_is_downloaded_tried_and_installed(index, tmp_path, capsys):
    real_wheel(index)
    carry_out(without_compiler(tmp_path))
    assert "Verified" in capsys.readouterr().out
    [log] = (tmp_path / "home/logs").glob("*-install-*")
    assert "Would install llama" in log.read_text()
    assert not list(tmp_path.glob("downloads/*"))


def test_pip_does_not_compile_when_the_index_has_only_source(index, tmp_path):
    (index / "llama_cpp_python-0.3.38.tar.gz").touch()
    with pytest.raises(InstallError, match="(?s)pip found no llama.*no C.. compiler.*--wheel"):
        carry_out(without_compiler(tmp_path))


def test_a_trickling_download_is_given_up(index, tmp_path, monkeypatch):
    tiny_wheel(index, version="0.3.37")
    monkeypatch.setattr(steps, "PATIENCE_S", 2)
    with pytest.raises(InstallError, match="too slow"):
        carry_out(without_compiler(tmp_path))


def test_a_lesson_stays_on_the_cpu_when_the_cuda_wheel_is_out_of_reach(index, tmp_path, capsys):
    described = machine("colab-t4", engine=EngineState("0.3.38"), cache=str(tmp_path))
    carry_out(make_plan(described, Options(compile_cuda=False)))
    assert "official cu130 wheel failed" in capsys.readouterr().out


def test_a_wheel_that_does_not_work_is_never_installed(tmp_path):
    crashing = tiny_wheel(tmp_path / "a", "import os; os.kill(os.getpid(), 4)")
    cut = tmp_path / "cut.whl"
    cut.write_bytes(crashing.read_bytes()[:100])
    others = [tiny_wheel(tmp_path, name="other"), tiny_wheel(tmp_path, version="0.2.0")]
    routes = tuple(Route("", str(wheel)) for wheel in (crashing, cut, *others))
    causes = "(?s)another CPU.*Is the file whole.*other.* is not a wheel.*0.2.0.* is not a wheel"
    with pytest.raises(InstallError, match=causes):
        carry_out(InstallPlan(routes))
    assert not (tmp_path / "home/logs").exists()  # pip never ran


def test_a_wheel_with_instructions_that_this_cpu_lacks_is_refused(tmp_path, monkeypatch):
    if "AVX2 = 1" not in probe().features:
        pytest.skip("this build uses no AVX2")
    monkeypatch.setattr(resources, "cpu_features", lambda: ("avx", "sse2"))
    with pytest.raises(InstallError, match="needs .*AVX2.*which this CPU lacks"):
        carry_out(InstallPlan((Route("", str(real_wheel(tmp_path))),)))
    assert not (tmp_path / "home/logs").exists()  # pip never ran


@pytest.mark.skipif(not shutil.which("cmake"), reason="no cmake on PATH")
def test_our_builds_need_no_libstdcxx_from_the_kernel(tmp_path):
    (tmp_path / "waits.cpp").write_text(WAITS)
    project = "project(llama.cpp CXX)\nadd_library(waits SHARED waits.cpp)"
    (tmp_path / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.18)\n{project}")

    def needs(*flags):
        for arguments in (["-S", ".", "-B", "out", *flags], ["--build", "out"]):
            subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True, capture_output=True)
        return subprocess.check_output(["objdump", "-p", tmp_path / "out/libwaits.so"], text=True)

    assert "libstdc++" in needs()
    [compiling] = make_plan(facts.describe(), Options(build=True)).routes
    flags = shlex.split(compiling.steps[-1].env["CMAKE_ARGS"])
    assert "libstdc++" not in needs(*(flag for flag in flags if "lean.cmake" in flag))


def test_a_cpu_wheel_is_refused_on_a_gpu_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # in case the installed one is a CUDA build
    with pytest.raises(InstallError, match="does not fit this machine"):
        carry_out(make_plan(machine("colab-t4"), Options(wheel=real_wheel(tmp_path))))


def test_a_built_wheel_is_kept_even_if_it_cannot_be_verified(tmp_path):
    recipe = cpu_recipe(machine("linux-cpu"))
    wheel = tiny_wheel(facts.wheel_folder() / recipe.key, "raise ImportError")
    assert facts.kept_wheels() == []
    with pytest.raises(InstallError, match="no CUDA backend"):
        carry_out(
            InstallPlan((Route("", str(wheel.parent), recipe=replace(recipe, cuda=(13, 0))),))
        )
    with pytest.raises(InstallError, match="does not fit"):
        carry_out(InstallPlan((Route("", str(wheel.parent), recipe=recipe),)))
    assert facts.kept_wheels() == [facts.Kept(str(wheel), recipe)]


def test_wheels_are_found_in_a_shared_folder(tmp_path, monkeypatch):
    shared, recipe = tmp_path / "My Drive", cpu_recipe(machine("linux-cpu"))
    monkeypatch.setenv("AIDEMO_WHEELS", str(shared))
    assert facts.wheel_folder() == shared
    for version in ("0.3.30", "0.3.38", "0.3.39"):
        tiny_wheel(shared / "wheels/one", version=version)
    facts.keep_wheel(shared / "wheels/one", recipe)
    shutil.copytree(shared / "wheels/one", shared / "damaged")
    (shared / "damaged/recipe.json").write_text("[")
    [kept] = facts.kept_wheels()
    assert "0.3.38" in kept.path
    monkeypatch.setattr(os, "access", lambda *_: False)  # as in a Kaggle dataset
    assert facts.wheel_folder() == tmp_path / "home/wheels"


BACKEND = """import os, shutil
def build_wheel(folder, *_, **__):
    assert "LLAVA" not in os.environ["CMAKE_ARGS"]
    return os.path.basename(shutil.copy({wheel!r}, folder))
"""


def test_build_compiles_anew_although_a_wheel_without_mtmd_is_installed_and_kept(
    tmp_path, monkeypatch
):
    """Real pip, and a source package whose build only hands over a wheel."""
    recipe = without_mtmd(cpu_recipe(machine("linux-cpu")))
    old = tiny_wheel(facts.wheel_folder() / recipe.key, "OLD = 1")
    facts.keep_wheel(old.parent, recipe)
    new, source = tiny_wheel(tmp_path / "new", "NEW = 1"), tmp_path / "llama_cpp_python-0.3.38"
    source.mkdir()
    (source / "backend.py").write_text(BACKEND.format(wheel=str(new)))
    (source / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    )
    shutil.make_archive(str(old.parent / source.name), "gztar", tmp_path, source.name)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(old.parent))  # pip sees the old wheel too
    described = machine(
        "linux-cpu",
        engine=EngineState("0.3.38"),
        kept=tuple(facts.kept_wheels()),
        wheel_folder=str(facts.wheel_folder()),
    )
    [route] = plan_here(described, Options(build=True)).routes
    carry_out(InstallPlan((replace(route, installs=False),)))
    kept = {each.recipe.lacks_images: Path(each.path).read_bytes() for each in facts.kept_wheels()}
    assert kept[False] == new.read_bytes() != kept[True]


def test_a_failed_build_names_the_cause_and_keeps_the_log(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    )
    compile_it = "subprocess.run(['cc', '-E', '-'], input=b'#include <absent.h>', check=True)"
    (project / "backend.py").write_text(f"import subprocess\n{compile_it}")
    with pytest.raises(InstallError, match="the header absent.h is missing") as error:
        steps.run(Step("Compiling", ("wheel", "--no-build-isolation", "--no-index", str(project))))
    [log] = (tmp_path / "home/logs").iterdir()
    assert str(log) in str(error.value) and "fatal error" in log.read_text()


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("c++: fatal error: Killed signal terminated program cc1plus", "--jobs 1"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_120'", "compile for compute_120"),
        ("#error -- unsupported GNU version! gcc versions later than 12", "CUDAHOSTCXX"),
        ("links to:\n\n    CUDA::cuda_driver\n\n  but the target was not found", "libcuda.so"),
        ("ld: warning: libgomp.so.1, needed by libggml.so, not found", "OpenMP"),
        ("the provided PTX was compiled with an unsupported toolchain.", "newer CUDA"),
        ("CUDA error: no kernel image is available for execution", "no code for this GPU"),
        ("libm.so.6: version `GLIBC_2.38' not found", "GLIBC_2.38"),
        ("Read timed out\nFAILED: a.o\nwrite: No space left on device", "disk is full"),
    ],
)
def test_known_failures(log, words):
    assert words in steps.explain(log)


def test_an_unknown_failure_quotes_its_first_error():
    log = "Retrying: timed out\nFAILED: a.o\na.cu(3): error: odd\x1b thing\nERROR: Failed building"
    assert steps.explain(log) is None
    assert steps.first_error(log) == "a.cu(3): error: odd thing"


def test_a_full_gpu_is_no_reason_to_reinstall():
    with pytest.raises(InstallError, match="memory is full"):
        plan_here(machine("colab-t4", engine=EngineState("0.3.38", steps.GPU_FULL)), Options())


def test_spellings_of_an_architecture(monkeypatch):
    monkeypatch.setattr(facts, "describe", lambda: machine("colab-t4"))
    result = CliRunner().invoke(app, ["install", "--dry-run", "--arch", "75, 8.9;SM_86 120a-real"])
    assert "for architecture 75, 86, 89, 120" in result.output
    monkeypatch.setenv("HOME", str(Path(__file__).parent))
    result = CliRunner().invoke(app, ["install", "--dry-run", f"--wheel=~/{Path(__file__).name}"])
    assert __file__ in result.output
    for wrong in (["--arch", "T4"], ["--arch", "7"], ["--wheel", "absent.whl"]):
        assert CliRunner().invoke(app, ["install", "--dry-run", *wrong]).exit_code == 2


def test_a_long_step_shows_its_progress(tmp_path, monkeypatch, capsys):
    (tmp_path / "pip.py").write_text("import time\nprint('[3/9] Building')\ntime.sleep(2.5)")
    monkeypatch.setattr(steps, "PATIENCE_S", 1)
    steps.run(Step("Compiling", ("wheel",), {"PYTHONPATH": str(tmp_path)}))
    shown = capsys.readouterr().out
    assert "compiled 3 of 9 files" in shown and shown.endswith("\n")


def test_a_dry_run_runs_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(facts, "describe", lambda: machine("autodl-no-gpu"))
    result = CliRunner().invoke(app, ["install", "--dry-run", "--arch", "89", "--jobs", "3"])
    assert "CMAKE_BUILD_PARALLEL_LEVEL=3" in result.output
    assert not (tmp_path / "home").exists()
    result = CliRunner().invoke(app, ["install", "--dry-run", "--arch", "120"])
    assert "a newer toolkit" in str(result.exception)
    assert "Add --arch" in CliRunner().invoke(app, ["install", "--quick"]).output
