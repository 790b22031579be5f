"""GGUF from llama.cpp's real converter and quantizer."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import llama_cpp
import numpy as np
import pytest

from aidemo.files.gguf import read_header
from aidemo.quantize import quantize, to_gguf
from aidemo.quantize.summary import describe
from tests.quantize.tiny import edit_json, random_gguf


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return random_gguf(tmp_path_factory.mktemp("wide") / "wide.gguf", 256)


def test_the_command_makes_a_file_that_plain_llama_opens(one_layer, tmp_path):
    out = tmp_path / "my {model}.gguf"
    out.write_text("an earlier output")
    arguments = ["quantize", one_layer, "--to", "q4_k_m", "--out", out.name, "--overwrite"]
    command = [sys.executable, "-m", "aidemo", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert "of the weights are Q4_K" in result.stdout and "rows of 576" in result.stdout
    assert len(result.stdout + result.stderr) < 1000
    assert list(tmp_path.iterdir()) == [out]
    llm = llama_cpp.Llama(str(out), n_ctx=64, verbose=False)
    assert llm.metadata["general.name"] == one_layer.name
    assert llm.create_completion("Hello", max_tokens=2)["usage"]["prompt_tokens"] == 1


def test_every_type_is_either_made_or_really_needs_an_importance_matrix(wide, tmp_path):
    prefix = "LLAMA_FTYPE_MOSTLY_"
    known = {name.removeprefix(prefix) for name in dir(llama_cpp) if name.startswith(prefix)}
    for quant in sorted(known - set(to_gguf.FLOAT_TYPES)):
        out = tmp_path / f"{quant}.gguf"
        if quant not in to_gguf.TYPES:
            with pytest.raises(RuntimeError):
                to_gguf._quantize(str(wide), str(out), quant)
            continue
        to_gguf._quantize(str(wide), str(out), quant)
        assert read_header(out).metadata["general.file_type"] == getattr(llama_cpp, prefix + quant)
        model = llama_cpp.llama_model_load_from_file(
            bytes(out), llama_cpp.llama_model_default_params()
        )
        assert model, quant
        llama_cpp.llama_model_free(model)


def test_the_report_warns_only_when_the_name_misleads(wide, tmp_path):
    reports = []
    for source in (wide, random_gguf(tmp_path / "narrow.gguf", 96)):
        to_gguf._quantize(str(source), str(tmp_path / "out.gguf"), "Q4_K_M")
        reports.append(describe(tmp_path / "out.gguf", "Q4_K_M"))
    assert (reports[0].types[0].type, reports[0].note) == ("Q4_K", "")
    assert reports[1].note.startswith("Only 0% of the weights are Q4_K")
    assert reports[1].bits_per_weight > reports[0].bits_per_weight > 4.5


@pytest.mark.slow
def test_an_interrupted_conversion_leaves_nothing(one_layer, tmp_path, monkeypatch):
    @contextmanager
    def ctrl_c_while_writing(_):
        def show(_):
            if any(path.is_file() for path in tmp_path.rglob("*")):
                raise KeyboardInterrupt

        yield show

    monkeypatch.setattr(to_gguf, "progress_bar", ctrl_c_while_writing)
    with pytest.raises(KeyboardInterrupt):
        quantize(one_layer, "Q8_0", tmp_path / "out.gguf")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_an_unknown_architecture_is_a_clear_error(editable, tmp_path):
    edit_json(editable / "config.json", architectures=["NovelForCausalLM"])
    with pytest.raises(RuntimeError, match="NovelForCausalLM is not supported"):
        quantize(editable, "F16", tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [editable]


@pytest.mark.slow
@pytest.mark.parametrize("trusted", [False, True])
def test_repository_code_runs_only_when_asked(small_folder, tmp_path, monkeypatch, trusted):
    """For GLM-4, the converter loads the tokenizer with trust_remote_code=True."""
    from safetensors.numpy import save_file

    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = tmp_path / "glm", tmp_path / "the code ran"
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(small_folder / name, folder / name)
    config = {"architectures": ["Glm4ForCausalLM"], "model_type": "glm4", "vocab_size": 49152}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    tensors = {"model.layers.0.input_layernorm.weight": np.ones(32, "float32")}
    save_file(tensors, folder / "model.safetensors")
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Own: ...\n")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    # The stand-in lacks GLM's special tokens, so the converter stops soon after the tokenizer.
    with pytest.raises(RuntimeError):
        to_gguf.make_gguf(folder, tmp_path / "out.gguf", "F16", trust_remote_code=trusted)
    assert marker.exists() == trusted
