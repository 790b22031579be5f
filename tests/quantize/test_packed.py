"""GPTQ, AWQ and rounding through the real gptqmodel."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import aidemo
from aidemo.compare import compare
from aidemo.course import made
from aidemo.quantize import quantize
from aidemo.quantize.packed import WINDOW, Packing, pack, spread_windows
from aidemo.runtime.patches import best_clip, quiet_gptqmodel, wrap
from tests.quantize.tiny import edit_json, first_layer

WITHOUT_AIDEMO = """
import sys
sys.modules["aidemo"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = "The capital of France is Paris, and the capital of Italy is Rome."
    ids = tokenizer(text, return_tensors="pt").input_ids
    with torch.no_grad():
        print("\\nLOSS", float(model(ids, labels=ids).loss))
"""


@pytest.fixture(scope="module")
def lesson():
    return aidemo.setup(preset="smol")


def test_our_clipping_search_chooses_what_the_librarys_does():
    import torch

    with quiet_gptqmodel():
        from gptqmodel import AWQConfig
        from gptqmodel.looper.awq_processor import AWQProcessor

    awq = AWQProcessor.__new__(AWQProcessor)
    awq.qcfg = AWQConfig(group_size=32, sym=False, offload_to_disk=False)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 96, generator=generator)
    inputs = torch.randn(2, 100, 96, generator=generator) * torch.rand(96, generator=generator)
    theirs = awq._compute_best_clip(weight, inputs)
    assert (theirs[..., 0] < weight.reshape(64, 3, 32).abs().amax(-1)).any()
    assert torch.isclose(best_clip(awq, weight, inputs), theirs).float().mean() > 0.98


def test_a_patch_whose_target_is_gone_fails():
    with pytest.raises(ImportError, match="SimpleNamespace.renamed, which this version no longer"):
        wrap(SimpleNamespace, "renamed", None)


@pytest.mark.parametrize(("method", "form"), [("gptq", "gptq"), ("awq", "gemm")])
def test_on_a_gpu_no_kernel_is_compiled_unless_asked(method, form, monkeypatch):
    """gptqmodel's own choice, with every kernel told that it suits the GPU."""

    def chosen():
        with quiet_gptqmodel():
            from gptqmodel.models._const import DEVICE
            from gptqmodel.utils import importer

            monkeypatch.setattr(importer, "validate_quant_linear", lambda *_, **__: (True, None))
            settings = {"format": form, "quant_method": method, "device": DEVICE.CUDA}
            return importer.select_quant_linear(4, 128, False, True, **settings).__name__

    assert chosen() == {"gptq": "TritonV2Linear", "awq": "AwqTorchLinear"}[method]
    monkeypatch.setenv("AIDEMO_KERNELS", "compiled")
    assert re.search("Marlin|Machete|Swordfish", chosen())


@pytest.mark.slow
def test_granite_without_mamba_layers(tmp_path):
    source = first_layer(aidemo.fetch("ibm-granite/granite-4.0-350m"), tmp_path / "granite")
    edit_json(source / "config.json", layer_types=["attention"])
    out = quantize(source, "gptq", tmp_path / "out", calibration_tokens=256).path
    assert compare(source, out, window=64, max_tokens=64, repeats=0).models[1].kl < 1
    edit_json(source / "config.json", layer_types=["mamba"])
    with pytest.raises(RuntimeError, match="Mamba layers. Make a GGUF"):
        quantize(source, "rtn", tmp_path / "other")


def test_calibration_windows_come_from_the_whole_text():
    ids = list(range(40 * WINDOW + 7))
    assert [window[0] // WINDOW for window in spread_windows(ids, 4 * WINDOW)] == [0, 10, 20, 30]
    assert sum(spread_windows(ids, 10**9), []) == ids[:-7]
    with pytest.raises(ValueError, match="has 10 tokens"):
        spread_windows(ids[:10], 2048)


def test_a_cached_model_is_reused_until_its_source_changes(lesson, editable, tmp_path, monkeypatch):
    monkeypatch.setenv("AIDEMO_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(made, "quantize", lambda source, method, out: out.mkdir())
    lesson = replace(lesson, source_model=str(editable))
    first = made.made_model(lesson, "gptq")
    assert made.made_model(lesson, "gptq") == first != made.made_model(lesson, "awq")
    edit_json(editable / "config.json", rope_theta=1)
    assert made.made_model(lesson, "gptq") != first


def test_a_presets_published_checkpoint_is_used(tmp_path):
    lesson = SimpleNamespace(source_model="unused", gptq_model=None, awq_model=str(tmp_path))
    assert made.made_model(lesson, "awq") == tmp_path


@pytest.mark.slow
def test_bits_group_size_and_calibration_text_can_be_chosen(one_layer, tmp_path, capfd):
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    text = tmp_path / "我的 text.txt"
    text.write_text("".join(f"Line {n}: 你好。\r\n" for n in range(60)), encoding="utf-8-sig")
    report = quantize(one_layer, "GPTQ", tmp_path / "out", bits=8, group_size=32, calibration=text)
    assert len("".join(capfd.readouterr())) < 200
    assert {path.name for path in tmp_path.iterdir()} == {text.name, "out"}
    row = next(row for row in report.types if row.type == "INT8")
    assert row.tensors == 7 and 8.75 <= row.bits_per_weight < 8.85
    settings = [(f / "generation_config.json").read_text() for f in (one_layer, report.path)]
    assert json.loads(settings[0]) == json.loads(settings[1])

    with quiet_gptqmodel():
        model = AutoModelForCausalLM.from_pretrained(report.path, device_map="cpu")
    original = load_file(one_layer / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    with torch.compiler.set_stance("force_eager"):
        restored = model.model.layers[0].mlp.up_proj.dequantize_weight().T
    assert (restored.float() - original).norm() / original.float().norm() < 0.03


@pytest.mark.slow
def test_awq_on_a_cpu_without_bfloat16(one_layer, tmp_path, monkeypatch):
    from aidemo.quantize.summary import describe

    with quiet_gptqmodel():
        from gptqmodel.looper.awq_processor import AWQProcessor

    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    library_search = AWQProcessor._compute_best_clip
    monkeypatch.setattr(AWQProcessor, "_compute_best_clip", library_search)  # Put back.
    monkeypatch.chdir(tmp_path)
    text = " ".join(map(str, range(200)))
    pack(str(one_layer), str(tmp_path / "out"), Packing("awq", 4, 64, 256), text, trust=False)
    assert {row.type for row in describe(tmp_path / "out", "awq").types} == {"INT4", "BF16"}


@pytest.mark.slow
def test_an_unsupported_architecture_is_a_clear_error(editable, tmp_path):
    edit_json(editable / "config.json", model_type="bert")
    with pytest.raises(RuntimeError, match="does not support the architecture 'bert'"):
        quantize(editable, "rtn", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [editable]


@pytest.mark.slow
def test_gptq_and_awq_have_a_quarter_less_kl_than_rounding(lesson):
    folders = [made.made_model(lesson, method) for method in ("rtn", "gptq", "awq")]
    configs = [json.loads((f / "quantize_config.json").read_text()) for f in folders]
    assert {(config["bits"], config["group_size"]) for config in configs} == {(4, 64)}
    _, rtn, gptq, awq = compare(lesson.source_model, *folders, repeats=0).models
    print(*(f"{m.label}: KL {m.kl:.4f} ± {m.kl_se:.4f}" for m in (rtn, gptq, awq)), sep="\n")
    assert max(gptq.kl, awq.kl) <= 0.75 * rtn.kl


@pytest.mark.slow
def test_plain_transformers_opens_the_outputs(lesson, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")
    folders = [made.made_model(lesson, method) for method in ("rtn", "gptq", "awq")]
    command = [sys.executable, "-c", WITHOUT_AIDEMO, *folders]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-2000:]
    losses = [float(loss) for loss in re.findall(r"LOSS (\S+)", result.stdout)]
    print(losses)
    assert len(losses) == 3 and all(loss < 4 for loss in losses)  # Guessing gives 10.8.


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_chat_with_the_output(lesson, method):
    chat = aidemo.ChatSession(aidemo.load(made.made_model(lesson, method)), temperature=0)
    assert "Paris" in chat.ask("What is the capital of France?", max_tokens=16).text
