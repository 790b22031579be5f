"""A lesson from the bundle, alone in a folder, in a kernel of a platform's own packages.

The environments are real, and are built anew for each run. They have no GPU, and their engine is
this machine's build, offered as a kept wheel. The models are the miniature Qwen's.
"""

import json
import os
import shutil
import subprocess
import zipfile

import papermill
import pytest

from aidemo.machine import facts
from aidemo.machine.facts import describe
from aidemo.machine.install.plan import cpu_recipe
from tests.machine.samples import WAITS, real_wheel
from tools import bundle
from tools.programs import micromamba

pytestmark = pytest.mark.rehearsal
AUTODL = {
    "marker": "AutoDLContainerUUID",
    "conda": ["python=3.12", "pip", "libstdcxx-ng=11.2"],
    "pip": "ipykernel ipywidgets matplotlib torch==2.8.0 torchvision==0.23.0 transformers",
    "imports": "import transformers.modeling_utils, torchvision",
}
# From github.com/googlecolab/backend-info, pip-freeze.txt at commit 003ff57: what the lessons
# use, and some packages that depend on those which gptqmodel would like to replace.
COLAB = {
    "marker": "COLAB_RELEASE_TAG",
    "conda": ["python=3.13", "pip"],
    "pip": """
        accelerate==1.15.0 datasets==4.8.5 dill==0.4.1 filelock==4.2.4 huggingface_hub==1.33.0
        ipykernel==6.17.1 ipython==7.34.0 ipywidgets==7.7.1 Jinja2==3.1.6 jupyter_client==7.4.9
        markdown-it-py==4.2.0 matplotlib==3.10.0 numba==0.61.2 numpy==2.1.3 pandas==2.2.3
        peft==0.21.2 pillow==11.3.0 protobuf==6.33.6 psutil==5.9.5 pyarrow==23.0.1
        requests==2.32.4 rich==13.9.4 safetensors==0.8.0 sentencepiece==0.2.2 setuptools==80.10.2
        tokenizers==0.23.3 torch==2.11.0 torchao==0.10.0 torchtune==0.6.1 torchvision==0.26.0
        traitlets==5.7.1 transformers==5.21.0 typer==0.27.3
    """,
    "imports": "import transformers.modeling_utils, torchtune, peft, numba",
}


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("course")
    bundle.bundle(folder / "course.zip")
    zipfile.ZipFile(folder / "course.zip").extractall(folder)
    return folder


@pytest.fixture(autouse=True)
def tidy(tmp_path):
    yield
    shutil.rmtree(tmp_path)  # pytest would keep each environment's gigabytes


class Platform:
    """An environment, and a kernel that runs in it."""

    def __init__(self, folder, monkeypatch, conda, pip):
        self.folder, self.prefix = folder, folder / "env"
        self.python = self.prefix / "bin/python"
        micromamba("create", self.prefix, *conda)
        monkeypatch.delenv("PYTHONPATH", raising=False)
        monkeypatch.setenv("PATH", f"{self.python.parent}{os.pathsep}{os.environ['PATH']}")
        self.run("-m", "pip", "install", "-q", "--no-compile", *pip.split())
        spec = folder / "kernels/platform/kernel.json"
        spec.parent.mkdir(parents=True)
        argv = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec.write_text(json.dumps({"argv": argv, "display_name": "Python", "language": "python"}))
        monkeypatch.setenv("JUPYTER_PATH", str(folder))

    def run(self, *arguments):
        return subprocess.check_output([self.python, *arguments], cwd=self.folder, text=True)

    def packages(self):
        return set(self.run("-m", "pip", "list", "--format=freeze").split())

    def run_all(self, lesson):
        """What the lesson prints, when it is the only file that was uploaded."""
        upload = self.folder / "far/from/the/bundle" / lesson.name
        upload.parent.mkdir(parents=True, exist_ok=True)
        upload.write_bytes(lesson.read_bytes())
        options = {"kernel_name": "platform", "cwd": upload.parent, "progress_bar": False}
        done = papermill.execute_notebook(upload, upload, {"PRESET": "qwen"}, **options)
        upload.unlink()
        return "".join(
            out.get("text", "") for cell in done.cells for out in cell.get("outputs", [])
        )


def offer_engine(folder, monkeypatch):
    recipe = cpu_recipe(describe())
    wheel = real_wheel(folder / recipe.key)
    facts.keep_wheel(wheel.parent, recipe)
    monkeypatch.setenv("AIDEMO_WHEELS", str(folder))
    monkeypatch.setenv("AIDEMO_BUILD", "1")
    return wheel


@pytest.mark.parametrize("image", [AUTODL, COLAB], ids=["autodl", "colab"])
def test_run_all_with_no_restart_and_no_harm(image, course, qwen_hub, tmp_path, monkeypatch):
    offer_engine(tmp_path / "wheels", monkeypatch)
    platform = Platform(tmp_path, monkeypatch, image["conda"], image["pip"])
    monkeypatch.setenv(image["marker"], "rehearsal")
    platform.run("-c", image["imports"])
    before = platform.packages()
    for name in ("00_first_chat", "06_chat_widget", "08_awq_gptq"):
        assert "Ready: Qwen/Qwen2.5-1.5B" in platform.run_all(course / f"notebooks/{name}.ipynb")
    platform.run("-c", image["imports"])
    replaced = {line.partition("==")[0].lower() for line in before - platform.packages()}
    print("replaced:", *replaced)
    assert not replaced & {"torch", "torchao", "numpy", "protobuf", "ipywidgets"}


def test_a_wheel_that_condas_libstdcxx_cannot_load_gets_a_cure_that_works(
    course, qwen_hub, tmp_path, monkeypatch
):
    wheel = offer_engine(tmp_path / "wheels", monkeypatch)
    # Like the official CUDA library, this one needs GLIBCXX_3.4.30. Having a RUNPATH, it gets
    # the system's libstdc++ in a plain Python.
    compile_it = ["c++", "-shared", "-fPIC", "-xc++", "-", "-Wl,--enable-new-dtags,-rpath,/none"]
    subprocess.run([*compile_it, "-o", tmp_path / "libwaits.so"], input=WAITS.encode(), check=True)
    platform = Platform(tmp_path, monkeypatch, AUTODL["conda"], "ipykernel")
    platform.run("-m", "pip", "install", "-q", wheel)
    [package] = platform.prefix.glob("lib/python3.12/site-packages/llama_cpp/__init__.py")
    loads = f"import ctypes; ctypes.CDLL({str(tmp_path / 'libwaits.so')!r})\n"
    package.write_text(loads + package.read_text())
    platform.run("-c", "import llama_cpp")

    lesson = course / "notebooks/zh/00_first_chat.ipynb"
    with pytest.raises(papermill.PapermillExecutionError) as failure:
        platform.run_all(lesson)
    assert "aidemo.setup(" in failure.value.source
    *cure, wanted = failure.value.evalue.splitlines()[-1].split()
    assert cure == ["conda", "install", "-y", "-p", str(platform.prefix), "-c", "conda-forge"]
    micromamba("install", platform.prefix, wanted.strip("'"))
    assert "Ready: Qwen" in platform.run_all(lesson)
    assert not any(line.startswith("torch") for line in platform.packages())
