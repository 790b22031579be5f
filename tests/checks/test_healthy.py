"""A doctor that cries wolf is useless: sound models, in every layout that we can make."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from aidemo.checks import check_files
from aidemo.checks.code import transformers_lacks
from aidemo.checks.gguf_header import header_facts
from aidemo.checks.template import MARKER, ChatFacts, check_template
from aidemo.files.gguf import read_header
from aidemo.hub.llama_source import llama_source
from tests.checks.models import LLAMA_3, alarms, edit, only, read, shard


def test_the_real_model_without_torch(small_folder, small_gguf):
    script = (
        "import sys; from aidemo.doctor import diagnose\n"
        "assert not any(diagnose(path).findings for path in sys.argv[1:])\n"
        "assert not {'torch', 'transformers', 'llama_cpp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, small_folder, small_gguf], check=True)


def test_the_names_that_transformers_knows_can_still_be_read_from_its_files():
    known = ["llama", "gemma3_text", "LlamaTokenizer", "Qwen2TokenizerFast"]
    assert not any(map(transformers_lacks, known)) and transformers_lacks("llama_99")


def test_shards_and_a_template_file(folder):
    shard(folder)
    template = read(folder / "tokenizer_config.json")["chat_template"]
    (folder / "chat_template.jinja").write_text(template)
    edit(folder / "tokenizer_config.json", chat_template=...)
    assert check_files(folder) == []


def test_named_templates(folder):
    template = read(folder / "tokenizer_config.json")["chat_template"]
    named = [{"name": "rag", "template": LLAMA_3}, {"name": "default", "template": template}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    assert check_files(folder) == []


def test_base_model(folder):
    edit(folder / "tokenizer_config.json", chat_template=..., eos_token="<|endoftext|>")
    edit(folder / "generation_config.json", eos_token_id=0)
    assert [finding.severity for finding in check_files(folder)] == ["info"]


def test_files_that_no_loader_reads(folder):
    (folder / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "._config.json").write_bytes(b"\0\5\26\7")
    (folder / "predictions.json").write_text('{"a": 1}\n{"a": 2}\n')
    (folder / "train.py").write_text("print 'not ours to judge'")
    assert alarms(folder) == []


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 49152, "intermediate_size": 32, "eos_token_id": 2, "pad_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 4}
ARCHITECTURES = [
    ("AutoModelForCausalLM", "llama", GROUPED),
    ("AutoModelForCausalLM", "qwen3", GROUPED),
    ("AutoModelForCausalLM", "gemma2", GROUPED),
    ("AutoModelForCausalLM", "mixtral", GROUPED),
    ("AutoModelForCausalLM", "phi3", TEXT),
    ("AutoModelForCausalLM", "gpt2", TEXT),
    ("AutoModelForSequenceClassification", "llama", GROUPED),
    ("AutoModel", "qwen2", GROUPED),
    ("AutoModelForMaskedLM", "bert", TEXT),
    ("AutoModel", "vit", SIZES | {"intermediate_size": 32}),
]


@pytest.mark.parametrize("auto, model_type, sizes", ARCHITECTURES, ids=lambda v: f"{v!s:.20}")
def test_what_transformers_saves(folder, auto, model_type, sizes):
    import transformers

    (folder / "model.safetensors").unlink()
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    getattr(transformers, auto).from_config(config).save_pretrained(folder, max_shard_size="1MB")
    if model_type == "vit":
        edit(folder / "preprocessor_config.json", do_resize=True)
    assert alarms(folder) == []


def test_no_real_template_is_called_broken():
    """Their vocabularies are not at hand, so each marker is taken for a stop token."""
    files = sorted((llama_source() / "models" / "templates").glob("*.jinja"))
    assert len(files) > 30
    for file in files:
        template = file.read_text(encoding="utf-8")
        facts = ChatFacts(
            *(file.stem, template, file.name, "<s>", "</s>"),
            stops={"</s>", *MARKER.findall(template)},
            stops_file="generation_config.json",
            control=dict.fromkeys(["</s>", *MARKER.findall(template)], 1),
            vocabulary=None,
            fix="",
        )
        assert [f for f in check_template(facts) if f.severity != "info"] == []


@pytest.mark.parametrize(
    "vocabulary, own, foreign",
    [
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.1-8B-Instruct"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct", "google-gemma-2-2b-it"),
        ("gemma-4", "google-gemma-4-31B-it", "microsoft-Phi-3.5-mini-instruct"),
        ("qwen35", "Qwen3.5-4B", "google-gemma-2-2b-it"),
        ("phi-3", "microsoft-Phi-3.5-mini-instruct", "Qwen-Qwen3-0.6B"),
    ],
)
def test_real_templates_with_real_vocabularies(vocabulary, own, foreign):
    models = llama_source() / "models"
    header = read_header(models / f"ggml-vocab-{vocabulary}.gguf")
    for name, expected in ((own, []), (foreign, ["error"])):
        template = (models / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
        header.metadata["tokenizer.chat_template"] = template
        assert [finding.severity for finding in check_template(header_facts(header))] == expected


def write_gguf(path, layers=2, tokens=("<s>", "<stop>"), eos=1, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(layers)
    writer.add_token_list(tokens)
    writer.add_token_types([3] * len(tokens))
    writer.add_eos_token_id(eos)
    writer.add_chat_template("{% for m in messages %}{{ m.content }}<stop>{% endfor %}")
    for name in ("token_embd", "blk.0.ffn_up", "blk.1.ffn_up"):
        writer.add_tensor(f"{name}.weight", np.zeros((2, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_gguf_shards(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    assert check_files(third) == check_files(tmp_path) == []
    second.unlink()
    assert only(third).file == only(tmp_path).file == second.name
    assert "renamed" in only(first.rename(tmp_path / "whole.gguf")).message


@pytest.mark.parametrize(
    "change, words",
    [({"layers": 3}, "3 layers"), ({"tokens": ["a", "b", "c"]}, "3 tokens"), ({"eos": 0}, "stop")],
)
def test_gguf_that_disagrees_with_itself(tmp_path, change, words):
    assert words in only(write_gguf(tmp_path / "m-chat.gguf", **change)).message
