import json
import os
import subprocess
import sys
import zipfile

import pytest

from aidemo.machine import extras, platforms, resources, toolkits
from aidemo.machine.engine import probe
from aidemo.machine.extras import Requirement
from aidemo.machine.resources import GIB, MIB
from tests.machine.samples import tiny_wheel


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.mark.parametrize(
    ("cgroup", "files", "cpus", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 46, 64 * GIB),
        (
            "0::/",
            {
                "cpu.max": "50000 100000",
                "memory.max": 2 * GIB,
                "memory.current": 2 * GIB,
                "memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file {MIB}",
            },
            1,
            GIB + MIB,
        ),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/memory.max": GIB}, 4, GIB),
        (
            "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x",
            {
                "cpu/cpu.cfs_quota_us": "1200000\n",
                "cpu/cpu.cfs_period_us": "100000\n",
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.usage_in_bytes": 3 * GIB,
            },
            12,
            5 * GIB,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 46, 64 * GIB),
    ],
)
def test_container_limits(monkeypatch, tmp_path, cgroup, files, cpus, memory):
    write(tmp_path / "proc", {"self/cgroup": cgroup, "meminfo": f"MemAvailable: {64 * MIB} kB"})
    write(tmp_path / "cgroup", files)
    monkeypatch.setattr(resources, "PROC", tmp_path / "proc")
    monkeypatch.setattr(resources, "CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(46)))
    assert (resources.usable_cpus(), resources.available_memory()) == (cpus, memory)


NVIDIA_SMI = """case "$1" in
--query-gpu*) echo "0, GPU-aa, Tesla T4, 7.5, 15360, 15000"
              echo "1, GPU-bb, NVIDIA GeForce RTX 5090, 12.0, 32607, 100";;
--query-compute*) echo "77, 4096";;
*) echo "| NVIDIA-SMI 580.82   Driver Version: 580.82   CUDA Version: 13.0 |";;
esac"""


@pytest.mark.parametrize(
    ("visible", "found"), [(None, [75, 120]), ("1", [120]), ("GPU-a", [75]), ("", []), ("-1", [])]
)
def test_gpus(program, monkeypatch, visible, found):
    program("nvidia-smi", NVIDIA_SMI)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.architecture for gpu in resources.gpus()] == found
    assert resources.driver_cuda() == (13, 0)


@pytest.mark.parametrize("script", ["echo No devices were found; exit 6", ""])
def test_a_driver_without_a_gpu(program, script):
    program("nvidia-smi", script)
    assert (resources.gpus(), resources.driver_cuda()) == ([], None)


def test_another_kernel_is_named_as_holding_memory(program, monkeypatch, tmp_path):
    program("nvidia-smi", NVIDIA_SMI)
    write(tmp_path, {"77/cmdline": "python\0-m\0ipykernel_launcher", "77/status": "VmRSS:\t9 kB"})
    monkeypatch.setattr(resources, "PROC", tmp_path)
    assert resources.memory_holders() == [
        "another notebook's kernel (process 77) holds 4.0 GiB of GPU memory"
    ]


def test_an_nvcc_alone_is_an_incomplete_toolkit(program, tmp_path):
    program("nvcc", '[ $1 = --version ] && echo "release 12.4, V12.4.1" || echo compute_89')
    headers = {"cuda_runtime.h": "", "crt/host_config.h": "#if __GNUC__ > 13"}
    write(tmp_path / "targets/x86_64-linux/include", headers)
    write(tmp_path, {"lib64/libcudart.so": ""})
    [found] = [each for each in toolkits.find_toolkits() if each.root == str(tmp_path)]
    assert (found.version, found.architectures, found.newest_gcc) == ((12, 4), (89,), 13)
    assert (found.missing, found.has_nvml) == (("cublas_v2.h", "libcublas.so"), False)


def test_platforms(monkeypatch, tmp_path):
    monkeypatch.delenv("AIDEMO_HOME")
    script = "export no_proxy=a,b\nexport http_proxy=http://p:1 && export https_proxy='http://p:2'"
    write(tmp_path, {"turbo": script})
    monkeypatch.setattr(platforms, "AUTODL_TURBO", tmp_path / "turbo")
    assert (platforms.platform_name(), platforms.github_proxy()) == ("local", {})
    monkeypatch.setenv("AutoDLContainerUUID", "x")
    assert platforms.home().parent == platforms.AUTODL_DATA
    proxy = {"no_proxy": "a,b", "http_proxy": "http://p:1", "https_proxy": "http://p:2"}
    assert platforms.github_proxy() == proxy
    monkeypatch.setenv("COLAB_RELEASE_TAG", "x")
    assert platforms.platform_name() == "colab"
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "x")
    assert platforms.platform_name() == "kaggle"


def unpacked(tmp_path, code):
    with zipfile.ZipFile(tiny_wheel(tmp_path, code)) as wheel:
        wheel.extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import os; os.kill(os.getpid(), 4)", "another CPU"),
        ("import os; os.kill(os.getpid(), 11)", "signal 11"),
        ("raise RuntimeError('libcudart.so.9: cannot open shared object file')", "libcudart.so.9"),
    ],
)
def test_a_broken_binary_is_explained(tmp_path, code, words):
    engine = probe(unpacked(tmp_path, code))
    assert not engine.works
    assert words in engine.problem


def aidemo_env(*arguments, **env):
    command = [sys.executable, "-m", "aidemo", "env", *arguments]
    return subprocess.check_output(command, env=os.environ | env, text=True)


def test_env_reports_the_real_engine_and_survives_a_crashing_one(tmp_path):
    engine = json.loads(aidemo_env("--json"))["engine"]
    assert (engine["problem"], "CPU :" in engine["features"]) == (None, True)
    report = aidemo_env(PYTHONPATH=str(unpacked(tmp_path, "import os; os.abort()")))
    assert "broken" in report and "Run: aidemo install" in report


def test_a_library_off_the_path_is_found_in_pips_nvidia_packages(tmp_path):
    site = unpacked(tmp_path, f"import ctypes; ctypes.CDLL('{tmp_path}/libneeds.so')")
    library = site / "nvidia/cu99/lib/libcublas.so.99"
    library.parent.mkdir(parents=True)
    cc = ["cc", "-shared", "-Wl,--no-as-needed", "-xc", os.devnull, "-xnone", "-o"]
    subprocess.run([*cc, library, f"-Wl,-soname,{library.name}"], check=True)
    subprocess.run([*cc, tmp_path / "libneeds.so", library], check=True)

    def runs(code):
        env = os.environ | {"PYTHONPATH": str(site)}
        return not subprocess.run([sys.executable, "-c", code], env=env).returncode

    assert not runs("import llama_cpp")
    assert runs("from aidemo.machine.engine import import_llama_cpp; import_llama_cpp()")


@pytest.mark.parametrize(
    ("version", "accepted"),
    [("0.3.30", True), ("0.3.100+cu124", True), ("0.3.9", False), ("0.4", False), (None, False)],
)
def test_version_ranges(version, accepted):
    assert Requirement("x", "<0.4,>=0.3.30").accepts(version) == accepted


def test_nested_extras_are_expanded_and_aidemo_is_never_named():
    names = {each.name for each in extras.requirements("dev")}
    assert {"pytest", "gptqmodel", "torch", "openai", "uvicorn"} <= names
    assert "aidemo" not in names
    assert "torch" not in {each.name for each in extras.requirements("", "notebook")}


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    extras.require("notebook")
    monkeypatch.setattr(extras, "installed_version", lambda name: None)
    with pytest.raises(ImportError, match=r"missing: .*openai.*\n.*aidemo.setup\('server'\)"):
        extras.require("server")
