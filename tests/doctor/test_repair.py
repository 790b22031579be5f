"""A repair keeps the weights and every change made on purpose, and takes the rest from the base."""

import pytest
from tokenizers import Tokenizer

from aidemo.doctor import diagnose, repair
from tests.checks.models import (
    LLAMA_3,
    add_token,
    copy,
    cut,
    edit,
    layout,
    pack,
    read,
    shard,
    write_weights,
)

OWN_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}!<|im_end|>{% endfor %}"


@pytest.fixture
def folder(small_folder, tmp_path):
    """A narrow stand-in for the real weights, which a repair would copy each time."""
    folder = copy(small_folder, tmp_path / "tuned")
    tensors = {n: t for n, t in layout(folder).items() if "layers" not in n or "layers.0." in n}
    narrow = {576: 192, 192: 64, 1536: 64}
    tensors = {n: (t, [narrow.get(size, size) for size in s]) for n, (t, s) in tensors.items()}
    write_weights(folder / "model.safetensors", tensors)
    sizes = {"hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 1}
    edit(folder / "config.json", **sizes, num_attention_heads=3, num_key_value_heads=1)
    return folder


@pytest.fixture
def base(folder):
    base = copy(folder, folder.with_name("base"))
    write_weights(base / "model.safetensors", layout(folder))
    return base


def stamps(folder):
    return {
        file.name: (file.lstat().st_mtime_ns, file.lstat().st_size) for file in folder.iterdir()
    }


def mended(folder, base):
    before, out = stamps(folder), folder.with_name("out")
    report = repair(folder, base, out)
    assert [finding for finding in report.findings if finding.severity != "info"] == []
    assert stamps(folder) == before
    assert all(file.name in "".join(report.notes) for file in out.iterdir())
    return out


def only_weights(folder):
    for file in folder.iterdir():
        if file.suffix != ".safetensors":
            file.unlink()


def swap_two_tokens(folder):
    model = read(folder / "tokenizer.json")["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    edit(folder / "tokenizer.json", model=model)


FAULTS = {
    "only weights": only_weights,
    "cut tokenizer": lambda f: cut(f / "tokenizer.json", 900_000),
    "foreign tokenizer": swap_two_tokens,
    "cut config": lambda f: cut(f / "config.json", 100),
    "foreign config": lambda f: edit(f / "config.json", hidden_size=960),
    "stale auto_map": lambda f: edit(f / "config.json", auto_map={"AutoModel": "old.Model"}),
    "unknown class": lambda f: edit(f / "tokenizer_config.json", tokenizer_class="OldTokenizer"),
    "no template": lambda f: edit(f / "tokenizer_config.json", chat_template=...),
    "foreign template": lambda f: (f / "chat_template.jinja").write_text(LLAMA_3),
    "no stop": lambda f: edit(f / "generation_config.json", eos_token_id=0),
    "not packed": lambda f: edit(f / "config.json", quantization_config={"quant_method": "awq"}),
    "odd name": lambda f: (f / "model.safetensors").rename(f / "final.safetensors"),
    "cut index": lambda f: (shard(f), cut(f / "model.safetensors.index.json", 50)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_and_mended(folder, base, fault):
    FAULTS[fault](folder)
    found = [f for f in diagnose(folder, base=base).findings if f.severity != "info"]
    assert any(f"--base {base}" in finding.fix or "index" in finding.file for finding in found)
    mended(folder, base)


@pytest.mark.parametrize("damage", [None, 900_000])
def test_keeps_what_was_changed_on_purpose(folder, base, damage):
    add_token(folder, "<tool>")
    (folder / "chat_template.jinja").write_text(OWN_TEMPLATE)
    edit(folder / "config.json", max_position_embeddings=32768)
    edit(folder / "generation_config.json", temperature=0.3)
    (folder / "optimizer.pt").write_text("large")
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-7, 2)
        file.write(b"trained")
    if damage:
        cut(folder / "tokenizer.json", damage)
    out = mended(folder, base)
    assert (out / "model.safetensors").read_bytes().endswith(b"trained")
    assert Tokenizer.from_file(str(out / "tokenizer.json")).encode("<tool>").ids == [49152]
    assert (out / "chat_template.jinja").read_text() == OWN_TEMPLATE
    config = read(out / "config.json")
    assert (config["vocab_size"], config["max_position_embeddings"]) == (49153, 32768)
    assert read(out / "generation_config.json")["temperature"] == 0.3
    assert not (out / "optimizer.pt").exists()


def test_keeps_edits_saved_with_a_byte_order_mark(folder, base):
    edit(config := folder / "config.json", max_position_embeddings=99)
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert read(mended(folder, base) / "config.json")["max_position_embeddings"] == 99


@pytest.mark.parametrize("source", ["config.json", "quantize_config.json", "shapes"])
def test_quantization_is_kept_or_recovered(folder, base, source):
    pack(folder, "gptq", group_size=32)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    if source == "config.json":
        edit(folder / source, quantization_config=(settings := settings | {"sym": False}))
    elif source == "quantize_config.json":
        edit(folder / source, **(settings := settings | {"sym": False}))
    (folder / "tokenizer.json").unlink()
    result = read(mended(folder, base) / "config.json")["quantization_config"]
    assert settings.items() <= result.items()


def test_code_comes_from_the_base(folder, base):
    for where, module, name in ((folder, "old", "Gone"), (base, "new", "Model")):
        (where / f"{module}.py").write_text("class Model: ...")
        edit(where / "config.json", auto_map={"AutoModel": f"{module}.{name}"})
    out = mended(folder, base)
    assert read(out / "config.json")["auto_map"] == {"AutoModel": "new.Model"}


def test_refusals_write_nothing(folder, base, small_folder, small_gguf):
    out = folder.with_name("out")
    with pytest.raises(ValueError, match=r"shapes disagree.*\[49152, 192\]"):
        repair(folder, small_folder, out)
    with pytest.raises(ValueError, match="GGUF"):
        repair(small_gguf, base, out)
    with pytest.raises(FileExistsError):
        repair(folder, base, base)
    with pytest.raises(ValueError, match="inside"):
        repair(folder, base, folder / "out")
    cut(folder / "model.safetensors", 5000)
    with pytest.raises(ValueError, match="cannot replace damaged weights"):
        repair(folder, base, out)
    with pytest.raises(ValueError, match="base is itself faulty"):
        repair(base, folder, out)
    assert sorted(path.name for path in folder.parent.iterdir()) == ["base", "tuned"]


def test_base_shows_a_setting_that_no_shape_does(folder, base):
    edit(folder / "config.json", rope_theta=..., rope_parameters={"rope_theta": 100000})
    assert diagnose(folder, base=base).findings == []
    edit(folder / "config.json", rope_parameters={"rope_theta": 10000})
    assert diagnose(folder).findings == []
    assert "rope_theta is 10000" in diagnose(folder, base=base).findings[0].message
