"""What a shell or a locale does to any command: `--option=~/x` stays unexpanded, pipes differ."""

import os
import subprocess
import sys

import gguf
import pytest
from typer.testing import CliRunner

import aidemo
from aidemo.checks import check_files
from aidemo.cli import app
from aidemo.doctor import diagnose
from aidemo.files.gguf import read_header, read_model, shards
from aidemo.quantize.summary import describe
from tests.files.tiny import write_gguf


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return write_gguf(tmp_path / "m.gguf")[0]


def test_every_function_expands_a_path(tiny):
    name = "~/m.gguf"
    assert aidemo.fetch(name) == read_model(name).path == read_header(name).path == tiny
    assert shards(name) == [tiny] and describe(name, "F32").path == tiny
    assert check_files(name) == diagnose(name, base=name).findings == []


def test_an_adapters_path_is_expanded(tiny):
    writer = gguf.GGUFWriter(tiny.with_name("lora.gguf"), "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert aidemo.load(tiny, lora_path="~/lora.gguf").lora_path == str(tiny.with_name("lora.gguf"))


@pytest.mark.parametrize(
    "command",
    [
        "compare a b --plot=~/mine.png",
        "quantize a --to=Q8_0 --out=~/m.gguf",
        "repair a --base=b --out=~/mine.png",
    ],
)
def test_no_command_replaces_a_file_unasked(tiny, command):
    tiny.with_name("mine.png").write_text("mine")
    assert isinstance(CliRunner().invoke(app, command.split()).exception, FileExistsError)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_pipe_gets_utf8_in_any_locale(tiny, encoding):
    def run(*arguments):
        command = [sys.executable, "-m", "aidemo", *arguments]
        env = os.environ | {"PYTHONIOENCODING": encoding}
        return subprocess.run(command, env=env, capture_output=True, encoding="utf-8")

    path = tiny.rename(tiny.with_name("模型.gguf"))
    assert "模型.gguf" in run("inspect", path).stdout
    assert "模型.gguf" in run("doctor", path).stdout
    assert "没有.gguf" in run("inspect", "没有.gguf").stderr
