"""`--run` on really broken copies of a real model.

Most tests call the probe in this process, because each child spends seconds importing torch.
"""

import shutil

import pytest

import aidemo
from aidemo.doctor import diagnose, observe, repair, verdict
from aidemo.doctor.against_base import chat_facts
from aidemo.doctor.verdict import Observed, judge
from aidemo.files.gguf import read_header
from tests.checks.models import copy, edit

# As written for transformers 4: a buffer that __init__ computes, and that is not saved.
OLD_CODE = """
import torch
from transformers import LlamaForCausalLM

class OldForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_buffer("gain", torch.ones(config.hidden_size), persistent=False)
        self.model.norm.register_forward_hook(lambda module, _, output: output * module.gain)
"""


@pytest.fixture
def short_replies(monkeypatch):
    monkeypatch.setattr(observe, "REPLY_TOKENS", 8)


def run(path, **options):
    *_, seen = observe.observe(path, **options)
    return seen, list(judge(seen, path, chat_facts(path)))


def change_weights(folder, change):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def test_healthy_folder(small_folder):
    seen, findings = run(small_folder)
    assert findings == [] and seen.answered and 2 < seen.perplexity < 50


def test_healthy_gguf_in_a_child(small_gguf):
    report = diagnose(small_gguf, run=True)
    assert report.findings == [] and "Paris" in str(report)


@pytest.mark.slow
def test_overflow_names_the_layer_and_the_cure(folder):
    def unbalance(tensors):  # the same function, with larger numbers on the way
        tensors["model.layers.11.mlp.up_proj.weight"] *= 256
        tensors["model.layers.11.mlp.down_proj.weight"] /= 256

    change_weights(folder, unbalance)
    edit(folder / "config.json", torch_dtype="float16")
    (finding,) = diagnose(folder, run=True).findings
    assert "model.layers.11.mlp" in finding.message and "float32 cures it" in finding.message


@pytest.mark.slow
def test_nan_in_the_weights(folder):
    change_weights(folder, lambda t: t["model.layers.3.mlp.up_proj.weight"][0].fill_(float("nan")))
    seen, (finding,) = run(folder)
    assert seen.first_bad_layer == "model.layers.3.mlp.up_proj"
    assert "not finite: model.layers.3.mlp.up_proj.weight" in finding.message


def test_nan_in_a_gguf(small_gguf, tmp_path):
    path = shutil.copyfile(small_gguf, tmp_path / "m.gguf")
    tensor = next(t for t in read_header(path).tensors if t.name == "blk.29.ffn_down.weight")
    with path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(b"\xff\x7f")  # the first block's scale
    _, (finding,) = run(path)
    assert "NaN" in finding.message and "not finite: blk.29.ffn_down.weight." in finding.message


def test_nan_in_a_weight_that_the_text_does_not_reach(folder, short_replies):
    def spoil_one_token(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.embed_tokens.weight"][49151] = float("nan")

    change_weights(folder, spoil_one_token)
    edit(folder / "config.json", tie_word_embeddings=False)
    seen, (finding,) = run(folder)
    assert seen.finite and finding.severity == "error" and "embed_tokens" in finding.message


@pytest.mark.slow
def test_weights_left_at_random(folder, short_replies):
    edit(folder / "config.json", tie_word_embeddings=False)
    _, (missing, nonsense) = run(folder)
    assert "lm_head.weight" in missing.message and "Perplexity" in nonsense.message


def test_repository_code_runs_only_on_request(folder, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (folder / "modeling_old.py").write_text(OLD_CODE)
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_old.OldForCausalLM"})
    assert "--trust-remote-code" in diagnose(folder, run=True).findings[-1].fix
    seen, findings = run(folder, trust=True)
    assert seen.unset_buffers == ["model.norm.gain"] and "never filled" in findings[0].message


def test_turn_that_does_not_stop(folder, short_replies):
    edit(folder / "generation_config.json", eos_token_id=0)
    _, (finding,) = run(folder)
    assert "ended its turn with <|im_end|> and ran on" in finding.message


def test_tokenizer_class_that_loses_text(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    seen = next(seen for seen in observe.observe(folder) if seen.round_trips)
    assert "The tokenizer turns 'The quick brown" in next(judge(seen, folder, None)).message


@pytest.mark.slow
def test_a_crash_is_a_finding(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "m.py").write_text("import os\nos._exit(70)")
    edit(folder / "config.json", auto_map={"AutoConfig": "m.os"})
    report = diagnose(folder, run=True, trust_remote_code=True)
    assert not report.ok and "failed while loading. The process died" in str(report)


def test_load_warns_of_a_fault_that_raises_nothing(folder, capsys):
    edit(folder / "config.json", tie_word_embeddings=False)
    aidemo.load(folder)
    assert "the weights have no lm_head" in "".join(capsys.readouterr())


def test_other_architectures_are_not_run(folder):
    edit(folder / "config.json", architectures=["LlamaModel"])
    assert [f.severity for f in diagnose(folder, run=True).findings] == ["info"]


@pytest.mark.parametrize(
    "seen, severity, words",
    [
        (Observed(finite=False, cures={"float32": False, "the CPU": True}), "error", "CPU cures"),
        (Observed(finite=False, cures={"float32": False}), "error", "no better with float32"),
        (Observed(perplexity=400), "warning", "Unsure"),
        (Observed(perplexity=4000, reply="Paris.", ended=True), "info", "answers well"),
        (Observed(perplexity=9, reply="What is it? " * 9), "error", "repeats itself"),
        (Observed(perplexity=9, reply="Let me tell you a story"), "warning", "did not end"),
        (Observed(perplexity=9, prompt="<think>\n", reply="Hm"), "info", "still thinking"),
    ],
)
def test_verdicts_that_need_a_gpu_or_another_model(small_folder, seen, severity, words):
    (finding,) = judge(seen, small_folder, chat_facts(small_folder))
    assert finding.severity == severity and words in finding.message


def test_a_fine_tune_that_never_writes_its_end_token(folder):
    edit(folder / "generation_config.json", eos_token_id=0)
    (finding,) = judge(Observed(perplexity=9, reply="Paris. And"), folder, chat_facts(folder))
    assert finding.severity == "warning" and "never wrote <|im_end|>" in finding.message


def test_against_the_base(small_folder):
    base = Observed(perplexity=10)
    assert not list(verdict.against_base(Observed(perplexity=15), base, small_folder))
    assert list(verdict.against_base(Observed(perplexity=40), base, small_folder))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_really_quantized_model(method, small_folder, tmp_path):
    """It is healthy; without its quantization_config it is not; the shapes bring that back."""
    from aidemo.course.made import made_model

    made = made_model(aidemo.setup(preset="smol"), method)
    assert diagnose(made, base=small_folder).findings == []
    folder = copy(made, tmp_path / "undeclared")
    edit(folder / "config.json", quantization_config=...)
    (folder / "quantize_config.json").unlink(missing_ok=True)
    assert f"packed as {method}" in diagnose(folder).findings[0].message
    assert repair(folder, small_folder, tmp_path / "out").findings == []
    (seen, findings), (original, _) = run(tmp_path / "out"), run(made)
    assert findings == [] and seen.perplexity == pytest.approx(original.perplexity, rel=0.02)
