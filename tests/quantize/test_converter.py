"""Our changes to llama.cpp's converter, and what happens when a library changes under them."""

import io
import json
import resource
from contextlib import closing

import llama_cpp
import pytest

import aidemo
from aidemo.files.atomic import building
from aidemo.files.corpus import evaluation_text
from aidemo.quantize import to_gguf
from aidemo.runtime.child import run_step
from tests.conftest import SMALL
from tests.quantize.tiny import random_gguf

TEXT = "今天天气很好，我想在家里看猫。I want an apple, 1314 apples."


def convert_fine_tune(tokenizer, folder):
    """Give a tokenizer new tokens and a tiny model, and return the GGUF's tokens for TEXT."""
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer.add_tokens(["天气", "我想", "猫", "apple", "1314"])
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    path = to_gguf.make_gguf(folder, folder / "out.gguf", "F16")
    with closing(llama_cpp.Llama(str(path), vocab_only=True, verbose=False)) as llm:
        return llm.tokenize(TEXT.encode(), add_bos=False)


@pytest.mark.slow
@pytest.mark.parametrize("base", [SMALL, "ibm-granite/granite-4.0-350m"])
def test_added_tokens_convert_and_tokenize_like_their_source(base, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(aidemo.fetch(base))
    ids = convert_fine_tune(tokenizer, tmp_path)
    assert ids == tokenizer.encode(TEXT) and tokenizer.convert_tokens_to_ids("我想") in ids


@pytest.mark.slow
def test_added_tokens_beside_a_sentencepiece_model_are_not_lost(tmp_path):
    import sentencepiece
    from transformers import AutoTokenizer

    model = io.BytesIO()
    options = {"vocab_size": 2000, "model_type": "bpe", "byte_fallback": True, "num_threads": 1}
    lines = iter(evaluation_text().splitlines())
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer"})
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = convert_fine_tune(tokenizer, tmp_path)
    assert set(tokenizer.convert_tokens_to_ids(["天气", "我想", "猫"])) <= set(ids)


@pytest.fixture
def modules(monkeypatch):
    """transformers' loader of repository code. What a test does to it is undone."""
    from transformers import AutoTokenizer
    from transformers import dynamic_module_utils as modules

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", vars(AutoTokenizer)["from_pretrained"])
    monkeypatch.setattr(modules, "get_cached_module_file", modules.get_cached_module_file)
    return modules


def test_repository_code_is_forbidden_on_the_route_that_transformers_takes(modules, tmp_path):
    (tmp_path / "own.py").write_text("class Own: ...")
    to_gguf._forbid_repository_code()
    with pytest.raises(PermissionError, match="trust_remote_code=True"):
        modules.get_class_from_dynamic_module("own.Own", tmp_path)


def test_a_patch_whose_target_is_gone_fails_loudly(modules):
    del modules.get_cached_module_file
    with pytest.raises(ImportError, match="get_cached_module_file, which this version no longer"):
        to_gguf._forbid_repository_code()


def test_a_disk_without_room_is_named(tmp_path):
    """A limit on a file's size stands in for a full disk: llama.cpp's writes fail alike."""
    source = random_gguf(tmp_path / "source.gguf", 256)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="no room to make out.gguf"):
        try:
            with building(tmp_path / "out.gguf") as out:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
                run_step(to_gguf._quantize, lambda done: None, source=source, out=out, quant="Q8_0")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [source]
