"""Any form of MODEL works in every lesson, or is refused by set-up with the reason."""

import json

import pytest

import aidemo
from aidemo.course.presets import check_usable, own_model
from aidemo.course.setup import Lesson
from aidemo.hub.names import parse
from tests.hub.loopback import running_hub
from tests.quantize.tiny import edit_json, linked


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path) as hub:
        hub.repos["me/m"] = {"config.json": b"{}", "model.safetensors": b"weights"}
        hub.repos["me/m-GGUF"] = {"m-Q8_0.gguf": b"GGUF", "m-Q4_0.gguf": b"GGUF"}
        yield hub


@pytest.mark.parametrize(
    ("typed", "chat", "source"),
    [
        ("me/m", "me/m:Q8_0", "me/m"),
        ('"me/m\N{FULLWIDTH COLON}q4_0"', "me/m:q4_0", "me/m"),
        ("https://huggingface.co/me/m/blob/main/config.json", "me/m:Q8_0", "me/m"),
        ("me/m-GGUF:Q4_0", "me/m-GGUF:Q4_0", None),
        ("me/m-GGUF/m-Q8_0.gguf", "me/m-GGUF/m-Q8_0.gguf", None),
        ("https://hf.co/me/m-GGUF/resolve/main/m-Q8_0.gguf", "me/m-GGUF/m-Q8_0.gguf", None),
    ],
)
def test_each_role_gets_the_form_that_it_needs(hub, typed, chat, source):
    def meaning(model):
        return parse(model).repo, parse(model).quant, parse(model).file

    model, is_gguf = own_model(typed, "chat")
    assert (meaning(model), is_gguf) == (meaning(chat), source is None)
    if source:
        assert meaning(own_model(typed, "source")[0]) == meaning(source)
    else:
        with pytest.raises(ValueError, match="starts from unquantized"):
            own_model(typed, "source")
    assert not hub.downloads


def test_a_gguf_repository_without_a_type_lists_its_models(hub):
    with pytest.raises(ValueError, match="me/m-GGUF:Q4_0"):
        own_model("me/m-GGUF", "chat")


def test_local_names_work_from_any_folder(small_folder, small_gguf, tmp_path, monkeypatch):
    folder = linked(small_folder, tmp_path / "my model")
    monkeypatch.chdir(tmp_path)
    for typed in ("my model", "my model/", "my model/config.json"):
        assert own_model(typed, "chat") == (f"{folder}:Q8_0", False)
    assert own_model("my model:Q4_0", "source")[0] == str(folder)
    assert aidemo.setup(role="chat", model=str(small_gguf)).chat_model == str(small_gguf)
    with pytest.raises(ValueError, match="finished GGUF"):
        aidemo.setup(role="source", model=str(small_gguf))


def test_a_model_that_no_lesson_could_use_is_refused(small_folder, tmp_path):
    folder = linked(small_folder, tmp_path / "model")
    check_usable(f"{folder}:Q8_0", "chat")
    with pytest.raises(ValueError, match="not a GGUF type"):
        check_usable(f"{folder}:Q9_BOGUS", "chat")
    with pytest.raises(ValueError, match="has no qkv_proj.weight"):
        Lesson("smol", "", str(folder), None, None, "en", {}, folder).require_weights(
            "qkv_proj.weight"
        )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    with pytest.raises(ValueError, match="no chat template"):
        check_usable(str(folder), "chat")
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(ValueError, match="already quantized"):
        check_usable(str(folder), "chat")


def test_a_lesson_on_images_refuses_a_model_that_cannot_see(small_folder, small_gguf):
    for model in (small_folder, small_gguf):
        with pytest.raises(ValueError, match="cannot see images"):
            aidemo.setup(role="vision", model=str(model))
