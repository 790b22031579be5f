"""Files that are cut, empty, or something other than their name says."""

import random
import zipfile

import pytest

from aidemo.checks import check_files
from aidemo.files import damage
from tests.checks.models import alarms, cut, edit, only, read, shard

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n"
PAGE = b"\n<!DOCTYPE html>\n<html><title>Sign in</title></html>"
IMPOSTORS = [(b"", "empty"), (POINTER, "Git LFS"), (PAGE, "web page"), (bytes(600), "zeros")]


@pytest.mark.parametrize("content, cause", IMPOSTORS, ids=[cause for _, cause in IMPOSTORS])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json", "m.gguf"])
def test_what_a_download_leaves_instead(folder, name, content, cause):
    (folder / name).unlink(missing_ok=True)
    (folder / name).write_bytes(content)
    finding = only(folder / name)
    assert finding.file == name and cause in finding.message


def test_json_cut_anywhere_is_called_cut():
    data = '{"a": [true, false, null, -1.5e-05, "天气\\u00e9\\"}"], "b": {"c": []}}'.encode()
    for size in range(1, len(data)):
        with pytest.raises(damage.DamagedError, match="cut short"):
            damage.parse_json(data[:size])


def test_cut_tokenizer_gives_the_line(folder):
    cut(folder / "tokenizer.json", 1_000_000)
    lines = (folder / "tokenizer.json").read_bytes().count(b"\n") + 1
    assert f"line {lines:,}" in only(folder).message


@pytest.mark.parametrize(
    "content, cause",
    [
        (b'{"model_type": "llama",}', "not valid JSON at line 1"),
        (b"[1, 2]", "not what config.json should hold"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"name": "天气很好"}'.encode("gbk"), "not UTF-8"),
    ],
    ids=range(4),
)
def test_bad_json(folder, content, cause):
    (folder / "config.json").write_bytes(content)
    assert cause in only(folder).message


@pytest.mark.parametrize("value", ["2", 2.0])
def test_number_of_the_wrong_type(folder, value):
    edit(folder / "generation_config.json", eos_token_id=value)
    assert f"eos_token_id is {value!r}" in only(folder).message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark(folder, encoding):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding=encoding)
    assert "byte order mark" in only(folder).message


def test_server_error_saved_as_tokenizer(folder):
    (folder / "tokenizer.json").write_text('{"error": "Invalid credentials"}')
    assert "Invalid credentials" in only(folder).message


@pytest.mark.parametrize("size", [3, 8, 500, 2_000_000])
def test_cut_weights(folder, small_gguf, size):
    (folder / "m.gguf").symlink_to(small_gguf)
    for name in ("model.safetensors", "m.gguf"):
        cut(folder / name, size)
        assert only(folder / name).file == name
    assert "cut short" in only(folder).message


def test_cut_pickle(folder):
    (folder / "model.safetensors").unlink()
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", "x" * 1000)
    assert alarms(folder) == []
    cut(folder / "pytorch_model.bin", 500)
    assert "cut short" in only(folder).message


def test_link_to_nothing(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(folder / "gone")
    assert "link to nothing" in only(folder).message


@pytest.mark.parametrize("with_index", [True, False])
def test_missing_shard_is_named(folder, with_index):
    shard(folder)
    (folder / "model-00002-of-00003.safetensors").unlink()
    if not with_index:
        (folder / "model.safetensors.index.json").unlink()
    assert only(folder).file == "model-00002-of-00003.safetensors"


def test_shards_without_their_index(folder):
    shard(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert only(folder).file == "model.safetensors.index.json"


def test_index_cannot_point_outside(folder, small_folder):
    (folder / "model.safetensors").unlink()
    outside = str(small_folder / "model.safetensors")
    edit(folder / "model.safetensors.index.json", weight_map={"w": outside})
    assert "missing" in only(folder).message


def test_oversized_json_is_not_read(folder):
    with (folder / "tokenizer.json").open("ab") as file:
        file.truncate(10**10)
    assert "no more than" in only(folder).message


def test_no_value_in_a_config_crashes_the_checks(folder):
    """Each round puts values of the wrong type under a third of all keys."""
    edit(folder / "tokenizer.json", model={"vocab": {"a": 3}})
    (folder / "vocab.json").unlink()
    names = ("config.json", "tokenizer_config.json", "generation_config.json", "tokenizer.json")
    rare = dict.fromkeys(["auto_map", "quantization_config", "text_config", "head_dim"])
    originals = {name: rare | read(folder / name) for name in names}
    odd = [None, -1, 10**30, 1.5, "", "x", [], [[]], [None, {}], {}, {"a": []}, True]
    odd += [{"quant_method": []}, {"vocab": [[]]}, {"1": 2}]
    rng = random.Random(0)
    for _ in range(80):
        for name, content in originals.items():
            changed = {k: rng.choice(odd) if rng.random() < 0.3 else v for k, v in content.items()}
            edit(folder / name, **changed)
        assert all(str(finding) for finding in check_files(folder))
