"""The numbers against independent ones: another engine, and llama.cpp's own tool."""

import re
import shutil
import subprocess

import pytest

import aidemo
from aidemo.compare import compare, tokenize
from aidemo.files.corpus import evaluation_text
from aidemo.machine.platforms import DATA
from aidemo.quantize.to_gguf import make_gguf
from tests.conftest import SMALL

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def f16():
    return aidemo.fetch(f"{SMALL}:F16")


def test_f16_gguf_and_transformers_agree_within_one_percent(small_folder, f16):
    assert tokenize(small_folder, evaluation_text()) == tokenize(f16, evaluation_text())
    original, gguf = compare(small_folder, f16, window=256, max_tokens=1024, repeats=0).models
    assert original.engine.startswith("transformers")
    assert gguf.perplexity == pytest.approx(original.perplexity, rel=0.01)
    assert gguf.kl < 0.005


def test_a_model_with_padding_rows_can_be_compared_with_one_without(small_folder, tmp_path):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

    set_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49_152 + 128, num_hidden_layers=1, **shape))
    for name, rows in (("padded", 49_152 + 128), ("plain", 49_152)):
        model.resize_token_embeddings(rows)
        model.save_pretrained(tmp_path / name)
        AutoTokenizer.from_pretrained(small_folder).save_pretrained(tmp_path / name)
    padded = make_gguf(tmp_path / "padded", tmp_path / "padded.gguf", "F32")
    _, plain = compare(padded, tmp_path / "plain", window=32, max_tokens=64, repeats=2).models
    assert plain.kl < 1e-6
    assert plain.decode_tokens_per_s > 0


@pytest.mark.skipif(
    not shutil.which("llama-perplexity"),
    reason="llama-perplexity is not on PATH; conda-forge's llama.cpp package has it",
)
def test_gguf_scores_agree_with_llama_perplexity(f16, coarse_gguf, tmp_path):
    def llama_perplexity(model, *options):
        shared = ["-c", "256", "-b", "256", "--chunks", "3", "-t", "1", "--no-escape"]
        files = ["-f", DATA / "evaluation.txt", "--kl-divergence-base", tmp_path / "logits"]
        command = ["llama-perplexity", "-m", model, *shared, *files, *options]
        done = subprocess.run(command, capture_output=True, check=True, errors="replace")
        return done.stdout + done.stderr

    def figure(log, label):
        """A value and its standard error."""
        return tuple(map(float, re.search(rf"{label}\s+([\d.]+) \S+ +([\d.]+)", log).groups()))

    first, second = llama_perplexity(f16), llama_perplexity(coarse_gguf, "--kl-divergence")
    reference, coarse = compare(f16, coarse_gguf, window=256, max_tokens=768, repeats=0).models
    theirs = figure(first, "Final estimate: PPL =")[0]
    assert reference.perplexity == pytest.approx(theirs, rel=0.003)
    # Quantized kernels round their inputs, and two builds of llama.cpp do not round alike.
    assert coarse.perplexity == pytest.approx(figure(second, r"Mean PPL\(Q\) +:")[0], rel=0.02)
    assert coarse.kl == pytest.approx(figure(second, "Mean +KLD:")[0], rel=0.05)
    assert 100 * coarse.top1 == pytest.approx(figure(second, "Same top p:")[0], abs=3)
