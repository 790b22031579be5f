import random
from pathlib import Path

import pytest

from aidemo.hub.names import ModelName, choose, parse, projector_beside, projector_of

TYPES = """Q2_K Q2_K_L Q3_K_S Q3_K_M Q3_K_XL Q4_0 Q4_0_4_4 Q4_1 Q4_K_S Q4_K_M Q6_K Q6_K_L Q8_0
IQ2_S IQ2_XS IQ2_XXS IQ4_NL IQ4_XS TQ1_0 F16 BF16 F32 MXFP4"""


def pick(quant, *files):
    return choose(ModelName(repo="o/r", quant=quant), list(files))


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("o/r", {}),
        (" o/r:q4_k_m\n", {"quant": "q4_k_m"}),
        ("o/r\N{FULLWIDTH COLON}Q8_0", {"quant": "Q8_0"}),
        ("o/r/sub/m.GGUF", {"file": "sub/m.GGUF"}),
        ("https://hf.co/o/r/", {"site": "https://hf.co"}),
        ("https://hf.co/o/r:Q8_0", {"site": "https://hf.co", "quant": "Q8_0"}),
        ("https://hf.co/o/r/blob/main/config.json", {"site": "https://hf.co"}),
        ("https://hf.co/o/r/tree/v2", {"site": "https://hf.co", "revision": "v2"}),
        (
            "https://hf.co/o/r/resolve/main/a%20b.gguf?download=true",
            {"site": "https://hf.co", "file": "a b.gguf"},
        ),
        ("https://modelscope.cn/models/o/r/files", {"site": "https://modelscope.cn"}),
        (
            "https://modelscope.cn/models/o/r/file/view/master/m.gguf",
            {"site": "https://modelscope.cn", "file": "m.gguf"},
        ),
    ],
)
def test_hub_names(text, fields):
    assert parse(text) == ModelName(repo="o/r", **fields)


def test_local_names_win(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("o/r").mkdir(parents=True)
    Path("我的 模型").mkdir()
    assert parse("o/r:Q8_0") == ModelName(path=Path("o/r"), quant="Q8_0")
    assert parse('"~/我的 模型"') == ModelName(path=tmp_path / "我的 模型")
    for mistyped in ("o/typo.gguf", "./a/b", "/a/b", "../a", "gpt2", "", "a/b/c", Path("a/b")):
        with pytest.raises(FileNotFoundError, match="no file or folder"):
            parse(mistyped)


def test_an_address_that_is_no_model():
    with pytest.raises(ValueError, match="aidemo.connect"):
        parse("http://localhost:8080/v1")


def test_each_type_finds_only_itself_however_it_is_spelt():
    rng = random.Random(0)

    def respell(quant):
        quant = quant.replace("_", rng.choice(["_", "-", ""]))
        return rng.choice([str.upper, str.lower])(quant.replace("F16", rng.choice(["F16", "FP16"])))

    for _ in range(30):
        stem = rng.choice(["Qwen2.5-7B-", "model.", "QwQ-32B_", "tune-bf16-", "a.i1-", "gguf/"])
        files = {
            quant: f"{stem}{respell(quant)}{rng.choice(['', '-imat'])}.gguf"
            for quant in TYPES.split()
        }
        for quant, file in files.items():
            assert pick(respell(quant), *files.values()) == [file]


def test_aliases_and_unsloths_mark():
    assert pick("Q4_K", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf") == ["m-Q4_K_M.gguf"]
    assert pick("Q4_K_XL", "m-UD-Q4_K_XL.gguf") == ["m-UD-Q4_K_XL.gguf"]
    assert pick("Q6_K", "m-UD-Q6_K.gguf", "m-Q6_K.gguf") == ["m-Q6_K.gguf"]
    assert pick("ud-q6_k", "m-UD-Q6_K.gguf", "m-Q6_K.gguf") == ["m-UD-Q6_K.gguf"]


def test_shards():
    parts = ["m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf"]
    assert pick("Q4_0", *reversed(parts)) == parts
    assert choose(ModelName(repo="o/r", file=parts[1]), parts) == parts
    assert pick("Q4_0", *parts, "m-q4_0.gguf") == ["m-q4_0.gguf"]
    with pytest.raises(FileNotFoundError, match=parts[0]):
        pick("Q4_0", parts[1])


def test_projectors_drafters_and_matrices_are_not_models():
    assert pick("", "mmproj-F16.gguf", "imatrix.gguf", "m-F16.gguf")[0] == "m-F16.gguf"
    assert pick("Q4_0", "m-imatrix-Q4_0.gguf") == ["m-imatrix-Q4_0.gguf"]
    with pytest.raises(FileNotFoundError, match="has no Q8_0"):
        pick("Q8_0", "m-Q4_0.gguf", "MTP/mtp-m-Q8_0.gguf", "mmproj-Q8_0.gguf")


# A model, its projector, and the rest of its repository.
PUBLISHED = {
    "ggml-org": """SmolVLM-256M-Instruct-f16 mmproj-SmolVLM-256M-Instruct-Q8_0
        SmolVLM-256M-Instruct-Q8_0 mmproj-SmolVLM-256M-Instruct-f16""",
    "unsloth": """gemma-4-E4B-it-UD-Q4_K_XL mmproj-F16 mmproj-BF16 mmproj-F32
        gemma-4-E4B-it-IQ4_NL BF16/gemma-4-E4B-it-BF16-00001-of-00002 mtp-gemma-4-E4B-it""",
    "bartowski": """google_gemma-3-4b-it-Q4_K_M mmproj-google_gemma-3-4b-it-f16
        mmproj-google_gemma-3-4b-it-bf16 google_gemma-3-4b-it-imatrix""",
    "lmstudio-community": "gemma-3-4b-it-Q3_K_L mmproj-model-f16 gemma-3-4b-it-Q8_0",
    "mradermacher": "MangaLMM.Q4_K_M MangaLMM.mmproj-Q8_0 MangaLMM.mmproj-f16 MangaLMM.f16",
    "mradermacher, weighted": "LightOnOCR-2-1B.i1-Q5_K_M LightOnOCR-2-1B.mmproj-Q8_0",
}


def ggufs(text):
    return [f"{stem}.gguf" for stem in text.split()]


@pytest.mark.parametrize("publisher", PUBLISHED)
def test_each_publishers_projector_comes_with_its_model(publisher):
    model, projector, *_ = files = ggufs(PUBLISHED[publisher])
    assert choose(ModelName(repo="o/r", file=model), files[::-1]) == [model, projector]


def test_in_a_shared_folder_a_projector_must_bear_its_models_name():
    files = ggufs(" ".join(PUBLISHED.values()) + " google_gemma-3-1b-it-Q8_0 model-Q8_0")
    for publisher, text in PUBLISHED.items():
        model, projector, *_ = ggufs(text)
        nameless = publisher in ("unsloth", "lmstudio-community")
        assert projector_of(model, files) == ([] if nameless else [projector])
    assert projector_of(files[-2], files) == projector_of(files[-1], files) == []


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("b/m-Q8_0 b/mmproj-F16 a/m-Q8_0 a/mmproj-F16 mmproj-Q8_0", "b/mmproj-F16"),
        ("Q8_0/m-Q8_0 mmproj-F16", "mmproj-F16"),
        ("m-Q8_0/m-Q8_0 mmproj-m-f16 other-Q8_0", "mmproj-m-f16"),
        ("m-Q8_0 mmproj-m-F16 mmproj-Q8_0", "mmproj-m-F16"),
        ("m-Q8_0/m-Q8_0 mmproj-F16 other/other-Q8_0", None),
        ("m/m-Q8_0 mmproj-F16", None),
        ("m-1.7B-Q8_0 mmproj-m-17B-F16", None),
        ("m-Q8_0 ._mmproj-m-F16", None),
    ],
)
def test_the_projector_of_the_first_file_on_a_disk(tmp_path, files, found):
    for file in ggufs(files):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert projector_beside(tmp_path / ggufs(files)[0]) == (found and tmp_path / f"{found}.gguf")


def test_no_match_and_several_matches_list_names_to_paste():
    files = "a-Q8_0.gguf", "b-Q8_0.gguf", "a-q2_k.gguf", "mmproj-F16.gguf"
    with pytest.raises(FileNotFoundError) as error:
        pick("F16", *files)
    assert str(error.value).split()[-3:] == ["o/r/a-Q8_0.gguf", "o/r:Q2_K", "o/r/b-Q8_0.gguf"]
    for quant in ("Q8_0", ""):
        with pytest.raises(ValueError, match="Choose one"):
            pick(quant, *files)


def test_a_repository_with_both_kinds():
    files = "config.json", "model.safetensors", "m-Q8_0.gguf"
    assert pick("Q8_0", *files) == ["m-Q8_0.gguf"]
    assert pick("", *files) == pick("Q4_0", *files) == ["config.json", "model.safetensors"]
    with pytest.raises(FileNotFoundError, match="no GGUF or safetensors"):
        pick("", "config.json", "onnx/model.onnx")
