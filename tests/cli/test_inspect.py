import json

from typer.testing import CliRunner

from aidemo.cli import app
from tests.files.tiny import write_gguf


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_text_and_json(small_gguf):
    text = inspect(small_gguf).stdout
    for expected in ("llama.block_count", "[49,152 items]", "<|im_start|>", "8.50", "8192 tokens"):
        assert expected in text
    report = json.loads(inspect(small_gguf, "--json", "--n-ctx", 1024).stdout)
    assert report["memory"]["kv_cache"] == 1024 * 30 * 2 * 3 * 64 * 2
    assert report["types"][0]["type"] == "Q8_0"


def test_a_files_text_cannot_steer_the_terminal(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf", "\x1b]0;title\x07[bold]")
    text = inspect(path).stdout
    assert "[bold]" in text and "\x1b" not in text and "\x07" not in text


def test_a_transformers_folder_gets_the_way_to_convert(small_folder):
    assert f"{small_folder}:Q8_0" in str(inspect(small_folder).exception)
