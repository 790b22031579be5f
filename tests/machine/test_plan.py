import itertools
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from aidemo.machine import toolkits
from aidemo.machine.engine import EngineState
from aidemo.machine.facts import Kept, read_machine
from aidemo.machine.install import plan_here
from aidemo.machine.install.plan import Options, make_plan, slow_start
from aidemo.machine.resources import GIB, Gpu
from aidemo.machine.steps import InstallError
from tests.machine.samples import machine, without_mtmd

CPU_ONLY = EngineState("0.3.38", features="CPU : AVX2 = 1 |")
OFFLOADS = EngineState("0.3.38", gpus=("Tesla T4",), features="CUDA : ARCHS = 750 |")
V100 = Gpu("Tesla V100", (7, 0), 16 * GIB, 16 * GIB)
T4, RTX4090 = machine("colab-t4").gpus[0], machine("autodl-4090").gpus[0]


def titles(described, **options):
    return [route.title for route in make_plan(described, Options(**options)).routes]


def build(described, **options):
    return make_plan(described, Options(build=True, **options)).routes[0]


def flags(route):
    return shlex.split(route.steps[-1].env["CMAKE_ARGS"])


def with_toolkit(name, **changes):
    described = machine(name)
    return replace(described, toolkits=(replace(described.toolkits[0], **changes),))


@pytest.mark.parametrize(
    ("name", "tag", "compiled", "jobs"),
    [
        ("colab-t4", "cu130", "with CUDA 13.0 for architecture 75", 2),
        ("kaggle-2xt4", "cu130", "with CUDA 13.0 for architecture 75", 4),
        ("autodl-4090", "cu124", "with CUDA 12.1 for architecture 89", 16),
        ("autodl-5090", "cu130", "with CUDA 13.0 for architecture 120", 16),
        ("autodl-no-gpu", "cpu", "for this CPU", 1),
        ("linux-cpu", "cpu", "for this CPU", 4),  # 8 CPUs, but memory for 4
    ],
)
def test_official_wheel_first_then_a_compile(name, tag, compiled, jobs):
    official, source = make_plan(machine(name), Options()).routes
    assert f"/whl/{tag}/" in str(official.steps[0])
    assert "--only-binary :all: --no-index" in str(official.steps[0])
    assert source.title == f"Compile {compiled}"
    assert source.steps[-1].env["CMAKE_BUILD_PARALLEL_LEVEL"] == str(jobs)
    assert "--no-cache-dir" in source.steps[-1].pip


@pytest.mark.parametrize(
    ("name", "engine", "needs_work"),
    [
        ("colab-t4", OFFLOADS, False),
        ("colab-t4", CPU_ONLY, True),
        ("colab-t4", replace(OFFLOADS, version="0.2.90"), True),
        ("linux-cpu", CPU_ONLY, False),
        ("linux-cpu", EngineState("0.3.38", problem="crashed"), True),
    ],
)
def test_nothing_to_do_only_when_the_install_fits(name, engine, needs_work):
    assert bool(titles(machine(name, engine=engine))) == needs_work
    assert len(titles(machine(name, engine=engine), build=True)) == 1


@pytest.mark.parametrize(
    ("changes", "tag"),
    [
        ({"driver": (13, 2)}, "cu132"),
        ({"cuda_runtimes": (12,)}, "cu125"),  # the libraries that torch brought
        ({"gpus": (V100,)}, "cu125"),
        ({"gpus": (T4, V100)}, "cu125"),
        ({"driver": (12, 0)}, "cu118"),
        ({"driver": (11, 4)}, None),
        ({"glibc": (2, 31)}, None),
        ({"system": "linux-aarch64"}, None),
    ],
)
def test_the_official_wheel_fits_driver_gpu_and_libraries(changes, tag):
    official = [title for title in titles(machine("colab-t4", **changes)) if "official" in title]
    assert official == ([f"Install the official {tag} wheel"] if tag else [])


def test_missing_cuda_libraries_are_added():
    plan = make_plan(machine("autodl-4090", cuda_runtimes=()), Options())
    assert "pip install nvidia-cuda-runtime-cu12 nvidia-cublas-cu12" in str(plan)
    assert "nvidia-" not in str(make_plan(machine("autodl-4090"), Options()))


@pytest.mark.parametrize(
    ("described", "tag"),
    [
        (machine("linux-cpu", system="darwin-arm64"), "metal"),
        (machine("linux-cpu", system="windows-amd64"), "cpu"),
        (machine("autodl-4090", system="windows-amd64", glibc=(0, 0), engine=CPU_ONLY), "cu124"),
        (machine("autodl-4090", system="windows-amd64", driver=(12, 3)), "cpu"),
        (machine("autodl-4090", system="windows-amd64", toolkits=()), "cpu"),
    ],
)
def test_macos_and_windows_get_a_wheel_and_no_build(described, tag):
    assert titles(described) == [f"Install the official {tag} wheel"]
    assert titles(described, build=True) == []


def test_only_the_architectures_present_and_not_the_builders_cpu():
    mixed = flags(build(machine("colab-t4", gpus=(RTX4090, T4, T4))))
    assert "-DCMAKE_CUDA_ARCHITECTURES=75-real;89-real" in mixed
    assert "-DGGML_NATIVE=OFF" in mixed
    assert "-DGGML_NATIVE=ON" in flags(build(machine("linux-cpu")))
    assert "-DGGML_AVX2=OFF" in flags(build(machine("colab-t4", cpu_features=("avx",))))


def test_no_gpu_mode_never_guesses_and_leaves_the_install_alone():
    assert "-DGGML_CUDA=ON" not in flags(build(machine("autodl-no-gpu")))
    plan = make_plan(machine("autodl-no-gpu", engine=CPU_ONLY), Options(architectures=(89,)))
    assert "-DCMAKE_CUDA_ARCHITECTURES=89-real" in flags(plan.routes[0])
    assert not plan.routes[0].installs
    assert "--force-reinstall" not in str(plan)


def test_linking_the_driver():
    assert any("/usr/local/nvidia/lib64" in f for f in flags(build(machine("kaggle-2xt4"))))
    assert "-DGGML_CUDA_NO_VMM=ON" in flags(build(with_toolkit("colab-t4", libcuda=None)))
    assert "-DGGML_CUDA_NO_VMM=ON" not in flags(build(machine("colab-t4")))


def test_a_missing_nvml_header_is_fetched():
    fetch, compile_ = build(with_toolkit("autodl-4090", has_nvml=False)).steps
    assert fetch.pip[-1] == "nvidia-nvml-dev-cu12"
    assert compile_.env["CPATH"].startswith(fetch.pip[-2])


def test_quick_says_what_it_gives_up():
    plan = make_plan(machine("colab-t4"), Options(build=True, quick=True))
    assert "-DGGML_CUDA_FA=OFF" in flags(plan.routes[0])
    assert "flash attention" in str(plan)
    assert not any("_FA" in flag for flag in flags(build(machine("colab-t4"))))


@pytest.mark.parametrize(
    ("described", "words"),
    [
        (with_toolkit("colab-t4", missing=("cublas_v2.h",)), "libcublas-dev"),
        (machine("colab-t4", driver=(12, 4)), "newer than the driver"),
        (machine("autodl-4090", gpus=machine("autodl-5090").gpus), "a newer toolkit"),
        (machine("colab-t4", gpus=(V100,)), "an older toolkit"),
        (machine("autodl-4090", compiler="gcc 13.2.0"), "CUDAHOSTCXX=g++-12"),
        (machine("colab-t4", toolkits=()), "no CUDA toolkit"),
        (machine("linux-cpu", compiler=None), "build-essential"),
        (machine("linux-cpu", temp_bytes=GIB), "TMPDIR"),
        (machine("linux-cpu", memory_bytes=GIB // 2), "memory"),
    ],
)
def test_a_doomed_compile_is_not_started(described, words):
    plan = make_plan(described, Options(build=True))
    assert not plan.routes
    assert words in " ".join(plan.obstacles)


def test_the_toolkit_that_fits_is_chosen_among_several():
    both = (*machine("colab-t4").toolkits, *machine("autodl-4090").toolkits)
    assert build(machine("autodl-4090", toolkits=both)).recipe.cuda == (12, 1)


def test_no_cuda_compile_unasked(monkeypatch):
    assert titles(machine("colab-t4"), compile_cuda=False) == [
        "Install the official cu130 wheel",
        "Install the official cpu wheel",
        "Compile for this CPU",
    ]
    plan = make_plan(machine("colab-t4", engine=CPU_ONLY), Options(compile_cuda=False))
    assert [route.offloads for route in plan.routes] == [True]
    monkeypatch.setenv("AIDEMO_BUILD", "1")
    plan = plan_here(machine("colab-t4"), Options(compile_cuda=False))
    assert [route.recipe.architectures for route in plan.routes] == [(75,)]


@pytest.mark.parametrize(
    ("built_on", "changes", "reused"),
    [
        ("colab-t4", {"toolkits": (), "compiler": None, "python": "3.10.0"}, True),
        ("colab-t4", {"cpu_features": ("avx", "avx2", "bmi2", "f16c", "fma")}, True),
        ("colab-t4", {"cpu_features": ("avx",)}, False),
        ("colab-t4", {"gpus": (RTX4090,)}, False),
        ("colab-t4", {"gpus": ()}, False),
        ("colab-t4", {"driver": (12, 8)}, False),
        ("colab-t4", {"glibc": (2, 31)}, False),
        ("linux-cpu", {}, True),
        ("linux-cpu", {"cpu_features": ("avx",)}, False),
        ("linux-cpu", {"gpus": (T4,), "driver": (13, 0)}, False),
    ],
)
def test_a_kept_wheel_is_used_only_where_it_runs(built_on, changes, reused):
    kept = (Kept("kept.whl", build(machine(built_on)).recipe),)
    assert ("kept" in titles(machine(built_on, kept=kept, **changes))[0]) == reused


def test_a_full_build_is_preferred_to_a_quick_one():
    kept = [Kept(f"{q}.whl", build(machine("colab-t4"), quick=q).recipe) for q in (True, False)]
    assert kept[0].recipe.key != kept[1].recipe.key
    plan = make_plan(machine("colab-t4", kept=tuple(kept)), Options())
    assert plan.routes[0].source == "False.whl"


@pytest.mark.parametrize("name", ["colab-t4", "linux-cpu"])
def test_a_wheel_without_mtmd_is_the_last_choice_before_a_compile(name):
    old = Kept("old.whl", without_mtmd(build(machine(name)).recipe))
    new = Kept("new.whl", build(machine(name), quick=True).recipe)
    assert make_plan(machine(name, kept=(old, new)), Options()).routes[0].source == "new.whl"
    official, kept, compiled = titles(machine(name, kept=(old,)))
    assert "official" in official and "kept" in kept and "Compile" in compiled


def test_a_wheel_for_a_class_is_built_again_only_if_the_kept_one_falls_short():
    def compiles(recipe, **options):
        described = machine("autodl-no-gpu", kept=(Kept("kept.whl", recipe),))
        return bool(titles(described, architectures=(89,), **options))

    full = build(machine("autodl-no-gpu"), architectures=(89,)).recipe
    quick = replace(full, quick=True)
    assert not compiles(full) and not compiles(quick, quick=True)
    assert compiles(quick) and compiles(without_mtmd(full))


def test_a_shell_reads_the_printed_commands_as_they_are_run():
    awkward = ["/My Drive/课程", "/it's $HOME", '/a"b;c`d`']
    for folder, name in itertools.product(awkward, ["colab-t4", "linux-cpu"]):
        step = build(machine(name, wheel_folder=folder, package=folder)).steps[-1]
        script = f'python() {{ printf "%s\\n" "$CMAKE_ARGS" "$@"; }}\n{step}'
        seen = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
        assert seen == [step.env["CMAKE_ARGS"], "-m", "pip", *step.pip]
        assert f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={folder}/lean.cmake" in shlex.split(seen[0])


def test_a_given_wheel_is_the_only_route():
    assert titles(machine("colab-t4", engine=OFFLOADS), wheel=Path("a.whl")) == ["Install a.whl"]


def test_a_description_survives_json(tmp_path):
    kept = (Kept("kept.whl", build(machine("colab-t4")).recipe),)
    described = machine("kaggle-2xt4", kept=kept, engine=OFFLOADS)
    (tmp_path / "env.json").write_text(described.to_json(), encoding="utf-8-sig")
    assert read_machine(tmp_path / "env.json") == described


def test_under_an_old_conda_the_official_cuda_wheel_gives_way_to_its_cure(monkeypatch, tmp_path):
    def under_conda(symbols):
        (tmp_path / "libstdc++.so.6").write_bytes(symbols)
        return machine("autodl-4090", has_old_conda=toolkits.has_old_conda())

    monkeypatch.setattr(toolkits, "conda_libstdcxx", lambda: tmp_path / "libstdc++.so.6")
    old = under_conda(b"GLIBCXX_3.4.3\0GLIBCXX_3.4.29\0")
    assert titles(old) == ["Compile with CUDA 12.1 for architecture 89"]
    plan = make_plan(old, Options(compile_cuda=False))
    assert "cu124" not in str(plan) and "#   conda install" in str(plan)
    assert "cu124" in titles(under_conda(b"GLIBCXX_3.4.29\0GLIBCXX_3.4.30\0"))[0]


def test_a_sound_cuda_wheel_is_not_replaced_for_condas_fault():
    with pytest.raises(InstallError, match="conda install"):
        plan_here(
            machine("autodl-4090", engine=EngineState("0.3.38", toolkits.conda_too_old())),
            Options(),
        )


@pytest.mark.parametrize(
    ("name", "archs", "slow"),
    [
        ("autodl-5090", "750,800,860,890,900", True),
        ("autodl-5090", "1200", False),
        ("autodl-4090", "750,800,860,890,900", False),
    ],
)
def test_a_gpu_newer_than_the_wheels_machine_code_is_told_of_the_wait(name, archs, slow):
    engine = replace(OFFLOADS, features=f"CUDA : ARCHS = {archs} | FORCE_MMQ = 1 |")
    assert ("5090" in (slow_start(machine(name), engine) or "")) == slow
