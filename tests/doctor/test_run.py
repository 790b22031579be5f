"""`--run` on really broken copies of a real model.

Most tests call the probe in this process, because each child spends seconds importing torch.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import aidemo
from aidemo.doctor import diagnose, repair, trial_run
from aidemo.doctor.trial_run import TrialRun
from aidemo.files.gguf import read_header
from tests.checks.models import copy, cut, edit
from tests.checks.test_healthy import write_gguf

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
    monkeypatch.setattr(trial_run, "REPLY_TOKENS", 8)


def run(path, trust=False):
    trial = TrialRun(path, None, trust)
    list(trial.stages())
    return trial, trial.findings


def script(monkeypatch, scores, reply="Paris.", ended=True, safer=()):
    """A model with these perplexities, one for each load, and this reply."""
    patient = SimpleNamespace(
        **dict.fromkeys(["missing_weights", "unset_buffers", "special_tokens"], {}),
        setting="scripted",
        safer=list(safer),
        encode=lambda text, first=True: text,
        decode=lambda ids: ids if isinstance(ids, str) else reply,
        bad_weights=list,
        first_bad_layer=lambda ids: "",
        generate=lambda prompt, bos, most: [0] * (1 if ended else most),
    )
    remaining = iter(scores)
    monkeypatch.setattr(TrialRun, "load", lambda *_, **__: patient)
    monkeypatch.setattr(trial_run, "score", lambda _: next(remaining))
    monkeypatch.setattr(trial_run, "run_step", lambda step, _, file: step(file))


def change_weights(folder, change):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def test_healthy_folder(small_folder):
    seen, findings = run(small_folder)
    assert findings == [] and 2 < seen.perplexity < 50
    assert "Paris" in seen.notes[1] and seen.notes[1].endswith("and stopped.")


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
    _, (finding,) = run(folder)
    assert "produce them is model.layers.3.mlp.up_proj." in finding.message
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
    assert seen.perplexity and finding.severity == "error" and "embed_tokens" in finding.message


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
    _, findings = run(folder, trust=True)
    assert "never filled: model.norm.gain." in findings[0].message


def test_turn_that_does_not_stop(folder, short_replies):
    edit(folder / "generation_config.json", eos_token_id=0)
    _, (finding,) = run(folder)
    assert "ended its turn with <|im_end|> and ran on" in finding.message


def test_tokenizer_class_that_loses_text(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    trial = TrialRun(folder, None, False)
    next(stage for stage in trial.stages() if stage.startswith("scoring"))
    assert "The tokenizer turns 'The quick brown" in trial.findings[0].message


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
    "model, severity, words",
    [
        ({"scores": [None, None, 9], "safer": ["float32", "the CPU"]}, "error", "CPU cures"),
        ({"scores": [None, None], "safer": ["float32"]}, "error", "no better with float32"),
        ({"scores": [400], "reply": "Hm"}, "warning", "Unsure"),
        ({"scores": [4000]}, "info", "answers well"),
        ({"scores": [9], "reply": "What is it? " * 9, "ended": False}, "error", "repeats itself"),
        ({"scores": [9], "reply": "Once upon a time", "ended": False}, "warning", "did not end"),
        ({"scores": [9], "reply": "<think>Hm", "ended": False}, "info", "still thinking"),
    ],
)
def test_verdicts_that_need_a_gpu_or_another_model(folder, monkeypatch, model, severity, words):
    script(monkeypatch, **model)
    report = diagnose(folder, run=True)
    assert [finding.severity for finding in report.findings] == [severity] and words in str(report)


def test_a_retry_that_fails_leaves_the_finding(folder, monkeypatch):
    script(monkeypatch, [None], safer=["float32"])
    nonsense, retry = diagnose(folder, run=True).findings
    assert "NaN" in nonsense.message and retry.severity == "info" and "float32" in retry.message


def test_a_fine_tune_that_never_writes_its_end_token(folder, monkeypatch):
    edit(folder / "generation_config.json", eos_token_id=0)
    script(monkeypatch, [9], "Paris. And", ended=False)
    _, (finding,) = run(folder)
    assert finding.severity == "warning" and "never wrote <|im_end|>" in finding.message


@pytest.mark.parametrize("perplexity, warnings", [(15, 0), (40, 1)])
def test_against_the_base(folder, small_folder, monkeypatch, perplexity, warnings):
    script(monkeypatch, [perplexity, 10])
    report = diagnose(folder, run=True, base=small_folder)
    assert len(report.findings) == warnings and "The base: Perplexity 10.0" in str(report)


def test_a_hub_folder_is_called_by_its_name(folder, monkeypatch, capsys):
    snapshots = folder.with_name("models--owner--tuned-chat") / "snapshots"
    snapshots.mkdir(parents=True)
    folder = folder.rename(snapshots / "0123abcd")
    script(monkeypatch, [400], reply="Hm")
    assert diagnose(folder, run=True).findings[0].file == "tuned-chat"
    assert "Running tuned-chat" in capsys.readouterr().err
    (folder / "config.json").unlink()
    assert diagnose(folder).findings[0].fix.endswith("--out tuned-chat-repaired")


@pytest.mark.parametrize("size", [500, 2_000_000])
@pytest.mark.parametrize("name", ["m.gguf", "model.safetensors"])
def test_a_damaged_file_is_one_error_and_is_not_run(folder, small_gguf, name, size):
    (folder / "m.gguf").symlink_to(small_gguf)
    cut(folder / name, size)
    damage, skipped = diagnose(folder / name, run=True).findings
    assert damage.file == name and skipped.severity == "info" and "Not run" in skipped.message


def test_a_load_that_fails_for_a_known_fault_is_no_second_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fault, failure = diagnose(write_gguf(Path("m.gguf"), layers=3), run=True).findings
    assert "3 layers" in fault.message and failure.severity == "info"
    assert "failed while loading" in failure.message and str(tmp_path) not in failure.message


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
