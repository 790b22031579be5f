import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import llama_cpp
import pytest
from PIL import Image

import aidemo
from aidemo.files.folder import Folder, read_folder
from aidemo.files.gguf import read_header
from aidemo.files.memory import CUDA_BYTES, predict
from aidemo.hub.names import projector_beside
from aidemo.machine import extras, resources
from aidemo.runtime import loaders
from aidemo.runtime.loaders import load_pipeline, placement
from tests.checks.models import copy
from tests.conftest import SMALL
from tests.files.tiny import write_gguf

MIB = 2**20
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def tiny(tmp_path):
    return write_gguf(tmp_path / "tiny-F32.gguf")[0]


@pytest.fixture
def folder(tmp_path, small_folder):
    """The user's own copy of the model. Its weights are a link: replace them, never edit them."""
    return copy(small_folder, tmp_path / "my model")


@pytest.fixture
def conversions(monkeypatch, tmp_path):
    """Record conversions instead of running them, to test the cache around them."""
    made = []

    def make_gguf(folder, out, quant, trust_remote_code):
        made.append(quant)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch()

    monkeypatch.setenv("AIDEMO_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("aidemo.quantize.to_gguf.make_gguf", make_gguf)
    return made


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_defaults(small_gguf, capfd):
    llm = aidemo.load(f"{SMALL}:q8_0")
    assert type(llm) is llama_cpp.Llama and llm.model_path == str(small_gguf)
    assert (llm.n_ctx(), llm.n_threads_batch) == (8192, resources.usable_cpus())
    assert (
        "Paris"
        in llm("The capital of France is", max_tokens=4, temperature=0)["choices"][0]["text"]
    )
    output = capfd.readouterr()
    assert not output.out and "context of 8192 tokens" in output.err and len(output.err) < 300


def test_options_win_and_a_misspelt_one_is_refused(tiny, capfd):
    llm = aidemo.load(tiny, n_ctx=256, n_threads=1, n_gpu_layers=0)
    assert (llm.n_ctx(), llm.n_threads) == (256, 1)
    assert not capfd.readouterr().err
    aidemo.load(tiny, verbose=True).close()
    assert "llama_model_loader" in capfd.readouterr().err
    aidemo.load(tiny)
    with pytest.raises(ValueError, match="no option n_context"):
        aidemo.load(tiny, n_context=256)


def test_fresh_loads_do_not_repeat_each_other(tiny):
    def text(**options):
        return aidemo.load(tiny, **options)("a", max_tokens=40, temperature=1)["choices"][0]["text"]

    assert len({text() for _ in range(4)}) > 1
    assert text(seed=1) == text(seed=1)


def test_a_cached_fetch_imports_no_engine_and_no_http_library(small_gguf):
    heavy = "{'torch', 'llama_cpp', 'huggingface_hub'} & sys.modules.keys()"
    code = f"import aidemo, sys; print(aidemo.fetch('{SMALL}:Q8_0'), {heavy})"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == f"{small_gguf} set()"


def test_local_gguf_names(tmp_path):
    parts = write_gguf(tmp_path / "m-Q4_0.gguf", tensors_per_shard=8)
    assert aidemo.load(parts[2]).model_path == str(parts[0])
    assert aidemo.fetch(tmp_path) == aidemo.fetch(f"{tmp_path}:q4_0") == parts[0]
    with pytest.raises(ValueError, match="cannot apply"):
        aidemo.fetch(f"{parts[0]}:Q8_0")
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match=parts[1].name):
        aidemo.load(parts[0])


def test_a_folder_is_converted_once_and_again_after_it_changes(folder, conversions):
    with ThreadPoolExecutor() as pool:
        (first,) = set(pool.map(aidemo.fetch, [f"{folder}:Q4_K_M", f"{folder}:q4km"] * 2))
    (folder / "README.md").write_text("Notes change nothing.")
    assert aidemo.fetch(f"{folder}:Q4_K") == first
    aidemo.fetch(f"{folder}:fp16")
    assert conversions == ["Q4_K_M", "F16"] and first.exists()
    os.utime(folder / "config.json", (0, 0))
    assert aidemo.fetch(f"{folder}:Q4_K_M") == first and len(conversions) == 2
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace("100000", "200000"))
    os.utime(folder / "config.json", (0, 0))  # the same size and time, as `cp -p` can leave
    assert aidemo.fetch(f"{folder}:Q4_K_M").exists()
    assert len(conversions) == 3 and first.exists()


@pytest.mark.slow
def test_two_processes_convert_the_same_folder(folder):
    command = [sys.executable, "-c", "import aidemo, sys; print(aidemo.fetch(sys.argv[1]))"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([*command, f"{folder}:Q8_0"], **pipes) for _ in range(2)]
    outputs, messages = zip(*(child.communicate() for child in children), strict=True)
    assert [child.returncode for child in children] == [0, 0], messages
    (path,) = {output.strip() for output in outputs}
    made = read_header(path)
    shutil.rmtree(made.path.parents[1])
    assert made.types()[0].type == "Q8_0" and not made.missing_bytes
    assert "".join(messages).count("Making") == 1


def test_llama_cpps_own_reason_reaches_the_caller(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf", "from-the-future")
    with pytest.raises(ValueError, match="(?s)unknown model architecture.*newer"):
        aidemo.load(path)


def test_the_file_checks_explain_a_failure(tiny, folder):
    tiny.write_bytes(tiny.read_bytes()[:-1000])
    with pytest.raises(ValueError, match="(?s)Fix: .*not within the file bounds"):
        aidemo.load(tiny)
    tiny.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(ValueError, match="LFS"):
        aidemo.load(tiny)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes()[:100_000])
    with pytest.raises(ValueError, match=r"(?s)- tokenizer\.json: .*Fix: "):
        aidemo.load(folder)


def test_short_memory_shrinks_the_context_and_names_who_holds_it(small_gguf, monkeypatch, capfd):
    free = predict(read_header(small_gguf), 4096).total
    monkeypatch.setattr(resources, "available_memory", lambda: free)
    monkeypatch.setattr(resources, "memory_holders", lambda: ["another notebook's kernel"])
    assert aidemo.load(small_gguf, n_gpu_layers=0).n_ctx() == 4096
    assert "another notebook's kernel" in capfd.readouterr().err
    with pytest.raises(MemoryError, match="(?s)kernel.*smaller n_ctx"):
        aidemo.load(small_gguf, n_ctx=100_000, n_gpu_layers=0)


@pytest.mark.parametrize("options", [{"n_gpu_layers": 25}, {"offload_kqv": False}])
def test_the_cache_that_stays_in_ram_must_fit(small_gguf, monkeypatch, options):
    """Six layers' caches take 36 MiB, which is less than the weights on the GPU."""
    monkeypatch.setattr(resources, "gpus", lambda: [resources.Gpu("T4", (7, 5), 2**34, 2**34)])
    monkeypatch.setattr(resources, "available_memory", lambda: 35 * MIB)
    with pytest.raises(MemoryError, match="smaller n_ctx"):
        loaders._fit(read_header(small_gguf), True, options | {"n_ctx": 8192}, None)
    assert loaders._fit(read_header(small_gguf), True, options | {"n_ctx": 1024}, None)


@pytest.mark.parametrize("verbose", [False, True])
def test_ctrl_c_inside_llama_cpps_log_callback_is_not_lost(tiny, verbose):
    def press_in_the_callback(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("keep", "llama_log_callback"):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    before = signal.getsignal(signal.SIGINT)
    sys.setprofile(press_in_the_callback)
    try:
        with pytest.raises(KeyboardInterrupt):
            aidemo.load(tiny, verbose=verbose)
    finally:
        sys.setprofile(None)
    assert signal.getsignal(signal.SIGINT) is before
    with ThreadPoolExecutor() as pool:
        assert pool.submit(aidemo.load, tiny).result().n_vocab()


def test_an_open_model_serves_exit_handlers_and_is_freed_quietly(tiny):
    code = (
        "import atexit; atexit.register(lambda: print(llm('a', max_tokens=1)['object']))\n"
        f"import torch, aidemo; llm = aidemo.load({str(tiny)!r}, n_ctx=256, n_gpu_layers=0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "text_completion\n", "")


@pytest.mark.parametrize(
    ("offloads", "free", "layers", "said"),
    [
        (True, [8000], -1, "31 of 31 layers on the GPU"),
        (True, [300, 300], -1, "31 of 31"),
        (True, [200], 14, "14 of 31"),
        (True, [], -1, "31 of 31"),
        (False, [8000], 0, "aidemo install"),
    ],
)
def test_layers_go_to_a_simulated_gpu(small_gguf, monkeypatch, capfd, offloads, free, layers, said):
    gpus = [resources.Gpu("T4", (7, 5), 2**34, mib * MIB + CUDA_BYTES) for mib in free]
    monkeypatch.setattr(resources, "gpus", lambda: gpus)
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: offloads)
    given = aidemo.load(small_gguf).model_params.n_gpu_layers
    assert given == (2**31 - 1 if layers == -1 else layers)
    assert said in capfd.readouterr().err


def test_safetensors_give_a_pipeline_whatever_the_folder_is_called(folder):
    pipe = aidemo.load(folder.rename(folder.with_name("model-AWQ")), device="cpu")
    assert pipe.task == "text-generation"
    output = pipe("The capital of France is", max_new_tokens=3, do_sample=False)
    assert "Paris" in output[0]["generated_text"]


def test_a_gptq_folder_names_the_one_extra_that_it_needs(folder, monkeypatch):
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    monkeypatch.setattr(extras, "installed_version", lambda name: None)
    with pytest.raises(ImportError, match=r"setup\('quantize'\)"):
        load_pipeline(read_folder(folder), False, {})


def described(path, packed):
    """In capitals, as some publishers write it."""
    config = {"quantization_config": {"quant_method": "GPTQ"}} if packed else {}
    return Folder(path, set(), {"config.json": config})


def test_the_cpu_gets_float32_unless_memory_is_short(small_folder, monkeypatch):
    import transformers.pipelines  # noqa: F401 (it must see the real functions when it is imported)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    assert placement(read_folder(small_folder))["dtype"] == "float32"
    assert placement(described(small_folder, packed=True))["dtype"] == "bfloat16"
    monkeypatch.setattr(resources, "available_memory", lambda: 400 * MIB)
    assert str(aidemo.load(small_folder).model.dtype) == "torch.bfloat16"
    assert str(aidemo.load(small_folder, dtype="float16").model.dtype) == "torch.float16"


@pytest.mark.parametrize(
    ("capability", "packed", "dtype"),
    [((7, 5), False, "float16"), ((8, 9), False, "bfloat16"), ((8, 9), True, "float16")],
)
def test_dtype_for_a_simulated_gpu(tmp_path, monkeypatch, capability, packed, dtype):
    cuda = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda: capability)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert placement(described(tmp_path, packed)) == {"device_map": "auto", "dtype": dtype}


def test_repository_code_runs_only_on_request(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    ran = tmp_path / "ran"
    (folder / "custom.py").write_text(
        f"open({str(ran)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(folder, model_type="custom", architectures=["Model"], auto_map=auto_map)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        aidemo.load(folder)
    assert not ran.exists()
    assert type(aidemo.load(folder, trust_remote_code=True).model).__name__ == "Model"
    assert ran.exists()


def test_another_thread_may_remove_its_scratch_folder_at_any_time(folder, conversions, monkeypatch):
    shelf = aidemo.fetch(f"{folder}:Q8_0").parents[1]
    scratch, scandir = shelf / ".source.txt.x.partial", os.scandir

    def vanishing(path):
        if path == scratch:
            scratch.rmdir()
        return scandir(path)

    scratch.mkdir()
    monkeypatch.setattr(os, "scandir", vanishing)
    assert aidemo.fetch(f"{folder}:Q4_0").exists()


def test_a_projector_is_found_named_left_out_or_refused(tiny, tmp_path, monkeypatch):
    assert (aidemo.load(tiny).projector, aidemo.load(tiny).image_tokens) == (None, None)
    beside, other = tmp_path / "mmproj-tiny-F16.gguf", tmp_path / "eyes.gguf"
    beside.touch()
    other.touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert aidemo.load(tiny.name).projector == beside
    assert aidemo.load(tiny, projector=None).projector is None
    for name in ("eyes.gguf", "~/eyes.gguf", other):
        llm = aidemo.load(tiny, projector=name, image_tokens=64)
        assert (llm.projector, llm.image_tokens) == (other, 64)
    for wrong in ("typo.gguf", tmp_path):
        with pytest.raises(FileNotFoundError, match="no file .* projector="):
            aidemo.load(tiny, projector=wrong)


@pytest.mark.parametrize(("mib", "layers"), [(100, 14), (1000, 0)])
def test_a_projector_takes_its_share_of_the_gpu(small_gguf, tmp_path, monkeypatch, mib, layers):
    gpu = resources.Gpu("T4", (7, 5), 2**34, 300 * MIB + CUDA_BYTES)
    monkeypatch.setattr(resources, "gpus", lambda: [gpu])
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: True)
    with (projector := tmp_path / "eyes.gguf").open("wb") as file:
        file.truncate(mib * MIB)
    assert aidemo.load(small_gguf, projector=projector).model_params.n_gpu_layers == layers


def test_one_projector_is_converted_for_all_types(folder, conversions, monkeypatch):
    def make_projector(folder, out, trust_remote_code):
        conversions.append("projector")
        out.touch()

    monkeypatch.setattr("aidemo.quantize.to_gguf.make_projector", make_projector)
    assert projector_beside(aidemo.fetch(f"{folder}:Q8_0")) is None
    edit_config(folder, vision_config={})
    paths = [aidemo.fetch(f"{folder}:{quant}") for quant in ("Q4_0", "Q8_0", "Q4_0")]
    assert conversions == ["Q8_0", "Q4_0", "projector", "Q8_0"]
    (projector,) = set(map(projector_beside, paths))
    projector.unlink()  # as if killed between the two steps
    assert aidemo.fetch(f"{folder}:Q8_0") == paths[1] and conversions[4:] == ["projector"]


@pytest.mark.slow
def test_a_converted_vision_model_sees():
    chat = aidemo.ChatSession(aidemo.load(f"{VISION}:Q8_0", n_ctx=1024, image_tokens=64))
    picture = Image.new("RGB", (64, 64), "red")
    reply = chat.ask("What colour is this?", images=[picture], temperature=0, max_tokens=12)
    assert "red" in reply.text.lower()


@pytest.mark.slow
def test_a_vision_folder_gets_its_processor_and_few_tiles_on_a_cpu():
    pipe = aidemo.load(VISION, device="cpu")
    inputs = pipe.processor(text="<image>", images=[Image.new("RGB", (64, 64))])
    assert pipe.task == "text-generation"
    assert inputs["input_ids"][0].count(pipe.model.config.image_token_id) == 5 * 64
