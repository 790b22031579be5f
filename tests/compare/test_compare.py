"""The command and the function, on real GGUF files."""

import json
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import aidemo
from aidemo.compare import Comparison, Difference, Result, compare
from aidemo.compare.comparison import short_labels
from aidemo.files.corpus import evaluation_text
from aidemo.files.gguf import read_header
from aidemo.quantize.summary import describe

SHORT = {"window": 32, "max_tokens": 64, "repeats": 0}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("compare")


@pytest.fixture(scope="module")
def comparison(small_gguf, coarse_gguf, workspace):
    """One run of the command, in which it and its child processes cannot import torch."""
    for module in ("torch", "transformers"):
        (workspace / f"{module}.py").write_text("raise ImportError('not installed')")
    options = ["--window=32", "--max-tokens=64", "--repeats=2", "--plot=plot.png", "--json"]
    (workspace / "plot.png").write_text("an earlier plot")
    options.append("--overwrite")
    (abandoned := workspace / "home" / ".comparing-killed").mkdir(parents=True)
    (abandoned / "logits").touch()
    os.utime(abandoned, (0, 0))
    imports = os.pathsep.join([str(workspace), str(Path(aidemo.__file__).parents[1])])
    done = subprocess.run(
        [sys.executable, "-m", "aidemo", "compare", small_gguf, coarse_gguf, small_gguf, *options],
        cwd=workspace,
        env=os.environ | {"PYTHONPATH": imports, "AIDEMO_HOME": "home"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    data = json.loads(done.stdout)
    data["differences"] = [Difference(**each) for each in data["differences"]]
    return Comparison(**data | {"models": [Result(**model) for model in data["models"]]})


def test_models_keep_their_order_and_sizes(comparison, small_gguf, coarse_gguf):
    reference, coarse, _ = comparison.models
    assert (reference.name, coarse.name) == (str(small_gguf), str(coarse_gguf))
    assert coarse.bytes == coarse_gguf.stat().st_size
    assert 4.5 < coarse.bits_per_weight < 8.5 < reference.bits_per_weight < 8.7
    assert coarse.bits_per_weight == describe(coarse_gguf, "Q4_0").bits_per_weight
    assert (comparison.windows, comparison.scored_tokens) == (2, 30)


def test_a_model_against_itself_is_exactly_zero_and_a_coarser_one_is_not(comparison):
    reference, coarse, same = comparison.models
    assert (same.kl, same.kl_se, same.top1, same.perplexity) == (0, 0, 1, reference.perplexity)
    assert coarse.kl > coarse.kl_se > 0.001


def test_differences_between_any_two_models(comparison):
    reference, coarse, same = comparison.models
    step = comparison.difference(coarse.label, same.label)
    assert (step.kl, step.kl_se) == pytest.approx((coarse.kl, coarse.kl_se))
    assert step.perplexity == pytest.approx(coarse.perplexity - same.perplexity)
    assert comparison.difference(same.label, coarse.label).kl == -step.kl
    assert comparison.difference(same.label, reference.label).perplexity_se == 0
    assert "coarse.gguf - " in str(comparison) and "too small under 4 windows" in str(comparison)
    with pytest.raises(ValueError, match="two of these labels"):
        comparison.difference("coarse", "fine")


def test_perplexity_matches_the_librarys_own_logits(comparison, small_gguf):
    llm = aidemo.load(small_gguf, n_ctx=256, logits_all=True)
    surprises = []
    for ids in np.reshape(llm.tokenize(evaluation_text().encode())[:64], (2, 32)):
        llm.reset()
        llm.eval(ids.tolist())
        surprises += list(-llm.logits_to_logprobs(llm.scores[16:31])[range(15), ids[17:]])
    assert comparison.models[0].perplexity == pytest.approx(np.exp(np.mean(surprises)), rel=0.02)


def test_every_speed_has_a_spread_an_engine_and_a_device(comparison):
    for model in comparison.models:
        assert min(model.prefill_tokens_per_s, model.decode_tokens_per_s, model.load_s) > 0
        assert min(model.prefill_sd, model.decode_sd) > 0
        assert f"{model.engine} on {model.device}" in str(comparison)


def test_the_plot_is_written_and_no_scratch_is_left(comparison, workspace):
    assert (workspace / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert not list((workspace / "home").glob(".comparing-*"))


def test_rounds_give_the_same_scores(comparison, small_gguf, coarse_gguf, monkeypatch, capsys):
    monkeypatch.setattr("aidemo.compare.MAX_SCRATCH_BYTES", 1)
    ballast = np.ones(2**30, dtype=np.uint8)
    result = compare(small_gguf, coarse_gguf, **SHORT)
    assert "round 2 of 2" in capsys.readouterr().err
    assert result.models[1].kl == pytest.approx(comparison.models[1].kl, rel=1e-6)
    assert "Decode" not in str(result)
    if sys.platform == "linux":
        peak = result.models[0].peak_memory_bytes
        assert result.models[0].bytes < peak < ballast.nbytes, "the caller's memory must not count"


def test_names_stay_text_in_tables_and_plots(comparison, tmp_path):
    (label,) = short_labels(["[red]$\\x$\x1b[2J.gguf"])
    odd = replace(comparison, models=[replace(comparison.models[0], label=label)])
    assert "[red]$\\x$" in str(odd)
    assert "\x1b" not in str(odd)
    odd.plot().savefig(tmp_path / "odd.png")


def test_columns_line_up_beside_chinese_labels(comparison):
    models = [replace(comparison.models[0], label="原来的模型")]
    table = str(replace(comparison, models=models)).splitlines()[:3]
    assert [len(line) for line in table] == [len(table[0]), len(table[0]), len(table[0]) - 5]


def test_labels_tell_models_apart():
    assert short_labels(["a/m.gguf", "b/m.gguf", "o/r:Q4_0"]) == ["a/m.gguf", "b/m.gguf", "r:Q4_0"]


def patched_copy(source, folder, offset, data):
    with open(copy := shutil.copyfile(source, folder / "patched.gguf"), "r+b") as file:
        file.seek(offset)
        file.write(data)
    return copy


def test_a_vocabulary_that_differs_in_one_token_is_an_error(small_gguf, tmp_path):
    with small_gguf.open("rb") as file:
        offset = file.read(2**20).index(b"<jupyter_start>")
    other = patched_copy(small_gguf, tmp_path, offset, b"<jupiter_start>")
    with pytest.raises(ValueError, match="different vocabulary.*<jupiter_start>"):
        compare(small_gguf, other)


def test_nan_logits_are_an_error_that_names_the_model(small_gguf, tmp_path):
    norm = next(t for t in read_header(small_gguf).tensors if t.name == "output_norm.weight")
    broken = patched_copy(small_gguf, tmp_path, norm.offset, struct.pack("<f", np.nan) * 576)
    with pytest.raises(RuntimeError, match="patched.gguf could not be measured.*not finite"):
        compare(broken, small_gguf, **SHORT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 8}, "window must be"),
        ({"window": 10**9}, "window must be"),
        ({"max_tokens": -1}, "at least one window"),
        ({"repeats": 1}, "2 or more repeats"),
        ({"labels": ["one"]}, "Give 2 labels"),
    ],
)
def test_bad_options_are_refused_before_any_model_is_fetched(options, message):
    with pytest.raises(ValueError, match=message):
        compare("missing.gguf", "missing.gguf", **options)


def test_a_short_text_is_refused(small_gguf, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(ValueError, match="3 tokens of text, and one window takes 512"):
        compare(small_gguf, text=tmp_path / "short.txt")
