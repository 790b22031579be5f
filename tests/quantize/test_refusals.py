"""What is refused before any slow work, and what is never overwritten."""

import json
import random

import pytest

import aidemo.quantize
from aidemo.compare import compare
from aidemo.quantize import quantize
from aidemo.quantize.packed import GROUP_SIZES, plan_packing
from aidemo.quantize.source import read_source
from aidemo.quantize.to_gguf import gguf_type
from tests.quantize.tiny import edit_json


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("Q9_0", {}, "not a GGUF type.*Q4_K_M"),
        ("gtpq", {}, "gptq, awq or rtn"),
        ("iq2_xs", {}, "importance matrix"),
        ("Q8_0", {"bits": 4}, "fixes its own bits"),
        ("rtn", {"calibration_tokens": 512}, "no calibration"),
        ("awq", {"bits": 3}, "can be 4, not 3"),
        ("gptq", {"bits": 0}, "not 0"),
        ("gptq", {"group_size": 128}, r"576.*These do: 64, 32, 16"),
        ("gptq", {"calibration_tokens": 0}, "at least 256"),
        ("gptq", {"calibration": "absent.txt"}, "no text file"),
    ],
)
def test_bad_options_name_the_fix(small_folder, tmp_path, to, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        quantize(small_folder, to, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_types_may_be_spelled_loosely():
    assert [gguf_type(name) for name in ("q4_k_m", "Q4_K", "q4-k-s", "fp16")] == [
        *("Q4_K_M", "Q4_K_M", "Q4_K_S", "F16")
    ]


def test_the_default_group_is_the_largest_that_divides_every_width():
    generator = random.Random(0)
    for _ in range(200):
        hidden, inner, head = (16 * generator.randint(1, 300) for _ in range(3))
        config = {"hidden_size": hidden, "intermediate_size": inner}
        plan = plan_packing(config | {"head_dim": head, "num_attention_heads": 3}, "gptq")
        remainders = {size: hidden % size + inner % size + 3 * head % size for size in GROUP_SIZES}
        assert remainders[plan.group_size] == 0
        assert remainders.get(2 * plan.group_size, 1) != 0
    with pytest.raises(ValueError, match="These do: none"):
        plan_packing({"hidden_size": 100}, "gptq")


def test_a_gguf_is_not_a_source(small_gguf, tmp_path):
    with pytest.raises(ValueError, match="already quantized"):
        quantize(small_gguf, "Q4_0", tmp_path / "out.gguf")


@pytest.mark.parametrize("to", ["Q8_0", "awq"])
def test_a_quantized_folder_is_not_a_source(editable, tmp_path, to):
    edit_json(editable / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ValueError, match="already quantized"):
        quantize(editable, to, tmp_path / "out")


def test_missing_weights_are_not_replaced_by_random_ones(editable):
    edit_json(editable / "config.json", num_hidden_layers=31)
    with pytest.raises(ValueError, match="31"):
        read_source(editable)


def test_an_adapter_must_be_merged_first(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/b"}))
    with pytest.raises(ValueError, match="merge_and_unload"):
        read_source(tmp_path)


@pytest.mark.parametrize("content", ['{"model_type": "lla', "[]", None])
def test_a_damaged_config_is_named(editable, content):
    (editable / "config.json").unlink()
    if content:
        (editable / "config.json").write_text(content)
    with pytest.raises(ValueError, match="config.json"):
        read_source(editable)


def test_nothing_is_overwritten_unasked(small_folder, tmp_path):
    (tmp_path / "old.gguf").write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        quantize(small_folder, "Q8_0", tmp_path / "old.gguf")
    assert (tmp_path / "old.gguf").read_text() == "mine"


@pytest.mark.parametrize("to", ["Q8_0", "rtn"])
def test_overwrite_never_replaces_what_is_not_an_earlier_output(editable, tmp_path, to):
    for out in (editable, editable / "config.json", tmp_path):
        with pytest.raises(FileExistsError, match="is not a"):
            quantize(editable, to, out, overwrite=True)


def test_a_file_that_appears_during_the_work_is_kept(small_folder, tmp_path, monkeypatch):
    out = tmp_path / "out.gguf"

    def make_while_the_user_saves(folder, unfinished, *_, **__):
        unfinished.write_text("ours")
        out.write_text("theirs")

    monkeypatch.setattr(aidemo.quantize, "make_gguf", make_while_the_user_saves)
    with pytest.raises(FileExistsError):
        quantize(small_folder, "Q8_0", out)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["theirs"]


def test_a_merged_folder_without_a_tokenizer(editable, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        (editable / name).unlink()
    for attempt in (
        lambda: quantize(editable, "Q8_0", tmp_path / "out"),
        lambda: compare(editable),
    ):
        with pytest.raises(ValueError, match="(?s)no vocabulary.*aidemo repair"):
            attempt()
