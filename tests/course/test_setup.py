import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

import aidemo
from aidemo.course import setup as module
from aidemo.machine import facts
from aidemo.machine.engine import EngineState
from aidemo.machine.facts import describe
from aidemo.machine.install.plan import cpu_recipe
from tests.conftest import SMALL
from tests.hub.loopback import running_hub
from tests.machine.samples import machine, real_wheel
from tools import bundle, lessons
from tools.setup_cell import BOOTSTRAP

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"
QWEN, SMALL_QWEN = "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"
GGUF = {"m-q8_0.gguf": b"GGUF", "m-q4_k_m.gguf": b"GGUF"}
ORIGINAL = {"config.json": b"{}", "model.safetensors": b"weights"}
GPU = machine("colab-t4", engine=EngineState("0.3.38", gpus=("Tesla T4",)))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It has every preset's models, until a test takes one away."""
    with running_hub(monkeypatch, tmp_path) as hub:
        hub.repos = dict.fromkeys((SMOL, SMALL, GRANITE, QWEN, SMALL_QWEN), ORIGINAL)
        hub.repos |= {f"{name}-GGUF": GGUF for name in (SMOL, QWEN, SMALL_QWEN)}
        yield hub


@pytest.fixture
def installed(monkeypatch, hub):
    """A ready CPU machine. Gives the names of the packages that setup() wants."""
    for name in ("AIDEMO_PRESET", "AIDEMO_BUILD"):
        monkeypatch.setenv(name, "")
    names = []
    monkeypatch.setattr(
        module, "describe", lambda: machine("linux-cpu", engine=EngineState("0.3.38"))
    )
    monkeypatch.setattr(module.packages, "versions", dict)
    monkeypatch.setattr(
        module.packages, "install", lambda wanted, _: names.extend(w.name for w in wanted)
    )
    return names


@pytest.mark.usefixtures("small_folder")
def test_on_a_ready_machine_it_prints_one_line_and_runs_no_pip(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("AIDEMO_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lesson = aidemo.setup("notebook", "quantize", role="source", preset="smol")
    [line] = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Ready: {SMALL}, llama-cpp-python")
    assert list(tmp_path.iterdir()) == [lesson.folder]


def test_auto_follows_the_engine_and_the_language_unless_settled(installed, monkeypatch):
    assert aidemo.setup().preset == "smol"
    assert aidemo.setup(lang="zh").chat_model == f"{SMALL_QWEN}-GGUF:Q8_0"
    monkeypatch.setattr(module, "describe", lambda: GPU)
    assert aidemo.setup(role="source").awq_model == f"{QWEN}-AWQ"
    assert aidemo.setup(role="patient").source_model == SMALL
    monkeypatch.setenv("AIDEMO_PRESET", "mistral")
    assert aidemo.setup().preset == "mistral"
    assert aidemo.setup(preset=" Smol").preset == "smol"


def test_a_chat_needs_pytorch_only_where_no_ready_gguf_can_be_had(installed, hub, capsys):
    assert aidemo.setup("notebook", role="chat").chat_model == f"{SMOL}-GGUF:Q8_0"
    assert "torch" not in installed and not hub.downloads
    hub.gated[f"{SMOL}-GGUF"] = "a token"  # it lists its files, and will not send them
    assert aidemo.setup("notebook", role="chat").chat_model == f"{SMOL}:Q8_0"
    assert "torch" in installed
    assert f"Ready: {SMOL}:Q8_0" in capsys.readouterr().out.partition("cannot be had")[2]


def test_only_auto_goes_on_to_another_model(installed, hub, monkeypatch):
    monkeypatch.setattr(module, "describe", lambda: GPU)
    hub.repos = {GRANITE: ORIGINAL}
    lesson = aidemo.setup(role="source", lang="zh")
    assert (lesson.preset, lesson.source_model, lesson.gptq_model) == ("chinese", GRANITE, None)
    for named in ({"preset": "qwen"}, {"model": f"{QWEN}-GGUF:Q8_0"}):
        with pytest.raises(FileNotFoundError, match=QWEN):
            aidemo.setup(role="chat", lang="zh", **named)


def test_without_a_network_a_downloaded_model_is_used(installed, hub, monkeypatch):
    aidemo.fetch(f"{SMOL}-GGUF:Q8_0")
    monkeypatch.setattr(module, "describe", lambda: GPU)
    hub.shutdown()
    hub.server_close()
    assert aidemo.setup(role="chat").chat_model == f"{SMOL}-GGUF:Q8_0"
    with pytest.raises(ConnectionError, match=QWEN):
        aidemo.setup(role="source")
    aidemo.setup("notebook")  # only installing needs no hub


def test_model_and_language(installed):
    lesson = aidemo.setup(preset="qwen", model="me/tuned:Q4_K_M", lang="zh-CN")
    assert (lesson.chat_model, lesson.source_model) == ("me/tuned:Q4_K_M", "me/tuned")
    assert lesson.gptq_model is None
    assert aidemo.setup(model=r"C:\models\tuned").source_model == r"C:\models\tuned"
    english = aidemo.setup().prompts
    assert english.keys() == lesson.prompts.keys() and english != lesson.prompts


def test_only_what_the_lesson_needs_is_installed(installed):
    aidemo.setup("notebook", hub="modelscope")
    assert {"matplotlib", "modelscope", "rich"} <= set(installed) and "torch" not in installed
    assert os.environ["AIDEMO_HUB"] == "modelscope"


@pytest.mark.parametrize(
    "call",
    [
        lambda: aidemo.setup("notebok"),
        lambda: aidemo.setup(preset="llama"),
        lambda: aidemo.setup(lang="fr"),
        lambda: aidemo.setup(role="hero"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_install(installed, call):
    with pytest.raises(ValueError, match="notebook|smol|zh|chat"):
        call()
    assert not installed


def test_setup_starts_no_cuda_compile(installed, monkeypatch, capsys):
    plans = []
    monkeypatch.setattr(module, "describe", lambda: machine("autodl-4090"))
    monkeypatch.setattr(module, "carry_out", plans.append)
    monkeypatch.setattr(module, "probe", lambda: EngineState("0.3.38"))
    assert aidemo.setup().preset == "smol"
    assert "cu124" in str(plans[0]) and "GGML_CUDA" not in str(plans[0])
    assert "The GPU is not in use" in capsys.readouterr().out


def test_setup_needs_only_the_standard_library():
    command = [sys.executable, "-S", "-c", "import aidemo; aidemo.setup"]
    subprocess.run(command, cwd=lessons.ROOT, check=True)


def source_chosen(folder, monkeypatch, source=""):
    """What the set-up cell hands to pip when it runs in this folder and aidemo is missing."""
    commands = []
    folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    monkeypatch.setattr("site.main", lambda: None)
    monkeypatch.setattr("tempfile.mkdtemp", lambda: str(folder))
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    exec(BOOTSTRAP.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
    assert "--no-deps" in commands[0]
    return commands[0][-1]


@pytest.mark.parametrize("edition", ["notebooks", "notebooks/zh"])
def test_the_cell_finds_the_checkout(monkeypatch, edition):
    assert os.path.samefile(source_chosen(lessons.ROOT / edition, monkeypatch), lessons.ROOT)


@pytest.mark.parametrize("upload", ["aidemo-course.zip", "aidemo-course (1).zip"])
def test_the_cell_finds_an_upload_or_says_what_to_do(monkeypatch, tmp_path, upload):
    folder, wheel = tmp_path / "a/b/c", "aidemo-0.1.0-py3-none-any.whl"
    with pytest.raises(FileNotFoundError, match="Upload aidemo-course.zip"):
        source_chosen(folder, monkeypatch)
    url = "git+https://example.invalid/course.git"
    assert source_chosen(folder, monkeypatch, url) == url
    with zipfile.ZipFile(folder / upload, "w") as archive:
        archive.writestr(wheel, "")
    assert source_chosen(folder, monkeypatch, url) == str(folder / wheel)
    assert source_chosen(folder / "notebooks/zh", monkeypatch) == f"../../{wheel}"


@pytest.mark.slow
def test_the_bundle_in_an_empty_environment(tmp_path, small_gguf):
    upload, shared, recipe = tmp_path / "a/b/content", tmp_path / "drive", cpu_recipe(describe())
    bundle.bundle(upload / "aidemo-course.zip")
    facts.keep_wheel(real_wheel(shared / recipe.key).parent, recipe)
    venv.create(tmp_path / "env", with_pip=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"AIDEMO_HOME": str(tmp_path / "home"), "AIDEMO_WHEELS": str(shared)}
    env |= {"AIDEMO_BUILD": "1", "CUDA_VISIBLE_DEVICES": "", "PIP_NO_COMPILE": "0"}
    cell = f"""{BOOTSTRAP}
lesson = aidemo.setup(lang="zh")
assert aidemo.__file__.startswith(sys.prefix) and lesson.prompts
assert not any(metadata.distributions(name="torch"))
chat = aidemo.ChatSession(aidemo.load({str(small_gguf)!r}, n_ctx=256))
chat.ask("What is the capital of France?", temperature=0, max_tokens=16)
"""

    def run_cell():
        command = [tmp_path / "env/bin/python", "-c", cell]
        return subprocess.check_output(command, cwd=upload, env=env, text=True)

    first = run_cell()
    assert "Verified" in first and "Paris" in first and "Compiling" not in first
    shutil.rmtree(shared)
    assert run_cell().startswith("Ready")
