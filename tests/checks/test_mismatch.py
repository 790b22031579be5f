"""Files that are each sound, but incomplete as a set or at odds with each other."""

import pytest

from aidemo.checks import check_files, weights
from aidemo.machine.extras import installed_version
from tests.checks.models import (
    LLAMA_3,
    add_token,
    alarms,
    edit,
    layout,
    only,
    pack,
    read,
    write_weights,
)

CODE = "open(__file__ + '.ran', 'w')\nclass TunedForCausalLM: ...\n"
EACH = "{%% for m in messages %%}%s<|im_end|>{%% endfor %%}"


def test_only_the_model_was_saved(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        (folder / name).unlink()
    assert "no vocabulary" in only(folder).message


def test_missing_merges(folder):
    (folder / "tokenizer.json").unlink()
    assert alarms(folder) == []
    (folder / "merges.txt").unlink()
    assert only(folder).file == "merges.txt"


def test_unknown_tokenizer_class(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="Ernie4_5_Tokenizer")
    assert "Ernie4_5_Tokenizer does not exist" in only(folder, "warning").message
    (folder / "tokenizer.json").unlink()
    only(folder, "error")


def test_missing_processor(folder):
    edit(folder / "config.json", vision_config={"hidden_size": 8})
    assert only(folder).file == "preprocessor_config.json"


def test_missing_or_unknown_config(folder):
    edit(folder / "config.json", model_type="llama_99")
    assert "llama_99" in only(folder).message
    (folder / "config.json").unlink()
    assert only(folder).file == "config.json"


def test_adapter_names_its_base(folder):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    edit(folder / "adapter_config.json", base_model_name_or_path="owner/base")
    assert "owner/base" in only(folder).message


def test_training_folder_points_to_its_checkpoint(folder):
    assert only(folder.parent).fix == f"aidemo doctor {folder}"


@pytest.mark.parametrize(
    "reference, source, file, words",
    [
        ("modeling_old.TunedForCausalLM", CODE, "modeling_old.py", "renamed to modeling_new.py"),
        ("modeling_new.TunedModelLM", CODE, "config.json", "renamed to TunedForCausalLM"),
        ("modeling_new.TunedForCausalLM", CODE + "from .rope import x", "rope.py", "An import"),
        (
            "modeling_new.TunedForCausalLM",
            CODE + "def forward(",
            "modeling_new.py",
            "cannot be read",
        ),
    ],
    ids=["file", "class", "import", "cut"],
)
def test_repository_code_is_parsed_and_not_run(folder, reference, source, file, words):
    (folder / "modeling_new.py").write_text(source)
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": reference})
    finding = only(folder)
    assert finding.file == file and words in finding.message
    assert not list(folder.glob("*.ran"))


def test_code_for_another_major_version(folder):
    (folder / "m.py").write_text(CODE + "self.register_buffer('b', b, persistent=False)")
    edit(folder / "config.json", auto_map={"AutoModel": "m.TunedForCausalLM"}, model_type="tuned")
    message = only(folder, "warning").message
    assert "4.42.3" in message and "uninitialised: m.py" in message and "Unsure" in message
    edit(folder / "config.json", transformers_version=installed_version("transformers"))
    assert alarms(folder) == []


@pytest.mark.parametrize(
    "change, words",
    [
        ({"vocab_size": 32000}, "32,000"),
        ({"num_hidden_layers": 32}, "random"),
        ({"num_hidden_layers": 24}, "ignored"),
        ({"intermediate_size": 2560}, "gate_proj is [1536, 576]"),
        ({"num_key_value_heads": 9}, "k_proj"),
        ({"tie_word_embeddings": False}, "lm_head"),
        ({"quantization_config": {"quant_method": "gptq"}}, "no weight is packed"),
    ],
)
def test_config_against_weights(folder, change, words):
    edit(folder / "config.json", **change)
    assert words in only(folder).message


def test_weights_that_would_be_random(folder):
    tensors = layout(folder)
    write_weights(folder / "model.safetensors", {f"_orig_mod.{n}": t for n, t in tensors.items()})
    assert "torch.compile" in only(folder).message
    del tensors["model.layers.7.mlp.up_proj.weight"]
    write_weights(folder / "model.safetensors", tensors)
    assert "layers.7.mlp.up_proj" in only(folder).message


def test_tied_weights_saved_under_the_heads_name(folder):
    tensors = layout(folder)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    write_weights(folder / "model.safetensors", tensors)
    assert alarms(folder) == []
    edit(folder / "config.json", vocab_size=32000)
    assert "lm_head is [49152, 576]" in only(folder).message


def test_token_added_without_a_row(folder):
    add_token(folder, "<tool>", resize=False)
    assert "<tool>" in only(folder).message


@pytest.mark.parametrize("size, severity", [(50257, "error"), (32000, "warning")])
def test_tokenizer_of_another_size(folder, size, severity):
    edit(folder / "tokenizer.json", model={"vocab": {f"t{n}": n for n in range(size)}})
    assert f"{size:,} tokens" in only(folder, severity).message


@pytest.mark.parametrize("method, bits", [("gptq", 4), ("gptq", 3), ("gptq", 8), ("awq", 4)])
def test_packed_weights_must_be_declared_rightly(folder, method, bits):
    pack(folder, method, bits, group_size=32)
    finding = only(folder)
    assert f"packed as {method}" in finding.message and "vLLM" in finding.message
    assert f'"bits": {bits}, "group_size": 32' in finding.fix
    right = {"quant_method": method, "bits": bits, "group_size": 32}
    other = "awq" if method == "gptq" else "gptq"
    for key, value in {"bits": 2, "group_size": 128, "quant_method": other}.items():
        edit(folder / "config.json", quantization_config=right | {key: value})
        assert f"{key} is {value}" in only(folder).message
    edit(folder / "config.json", quantization_config=right)
    assert alarms(folder) == []


@pytest.mark.parametrize("ending, runtime", [("q_weight", "ExLlamaV2"), ("biases", "MLX")])
def test_says_which_runtime_reads_it(folder, ending, runtime):
    extra = {f"model.layers.0.mlp.up_proj.{ending}": ("I32", (4, 4))}
    write_weights(folder / "model.safetensors", layout(folder) | extra)
    assert runtime in only(folder).message


def test_says_which_package_is_missing(folder, monkeypatch):
    monkeypatch.setattr(weights, "find_spec", lambda name: name == "transformers")
    edit(folder / "config.json", quantization_config={"quant_method": "compressed-tensors"})
    assert only(folder, "warning").fix == "pip install compressed_tensors"


@pytest.mark.parametrize(
    "template, severity, words",
    [
        (..., "error", "no chat template"),
        (LLAMA_3, "error", "<|eot_id|>"),
        ("{% for m in messages %}{{ m.content", "error", "broken"),
        ("{{ ''.__class__.__mro__ }}", "error", "broken"),
        (
            "{% for m in messages %}[INST]{{ m.content + eos_token }}{% endfor %}",
            "warning",
            "<|im_start|>",
        ),
        ("{{ messages[-1].content }}<|im_end|>", "error", "the assistant and the user wrote"),
        (EACH % "{{ m.text }}", "error", "leaves out text"),
        (EACH % "{% for p in m.content %}{{ p.text }}{% endfor %}", "warning", "lists of parts"),
        (EACH % "{{ m.content if m.role != 'system' }}", "warning", "drops a system prompt"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "error",
            "broken",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "error", "broken"),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_template(folder, template, severity, words):
    edit(folder / "tokenizer_config.json", chat_template=template)
    assert words in only(folder, severity).message


def test_template_file_wins_over_the_config(folder):
    (folder / "chat_template.jinja").write_text(LLAMA_3)
    assert only(folder).file == "chat_template.jinja"


def test_end_of_turn_must_stop(folder):
    edit(folder / "generation_config.json", eos_token_id=0)
    finding = only(folder)
    assert finding.file == "generation_config.json" and "<|im_end|> (id 2)" in finding.message
    # When the tokenizer agrees, it could be a base model that carries a template.
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert "Unsure" in only(folder, "warning").message
    edit(folder / "generation_config.json", eos_token_id=[0, 2])
    assert check_files(folder) == []
    assert read(folder / "config.json")["eos_token_id"] == 2  # which did not save it above


@pytest.mark.parametrize(
    "name, severity", [("Qwen2.5-0.5B", "info"), ("Qwen2.5-0.5B-sft", "warning")]
)
def test_only_qwens_own_base_models_may_run_on(folder, name, severity):
    edit(folder / "config.json", model_type="qwen2")
    edit(folder / "generation_config.json", eos_token_id=0)
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert [f.severity for f in check_files(folder.rename(folder.with_name(name)))] == [severity]
