"""Pictures: as users save them, read by SmolVLM, and placed as Qwen's vision models place them."""

import io
import json
import shutil
import sys
from contextlib import closing

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import aidemo
from aidemo.chat import ChatSession, ContextOverflowError, Handler, connect
from aidemo.chat.content import images
from aidemo.chat.content.images import image_part, open_image
from aidemo.quantize import quantize
from tests.chat.serving import llama_server, local_server
from tests.chat.test_llama import logits_of
from tests.rehearsals import qwen

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
READ = "What does the sign say?"


def sign(text="ROAD CLOSED", size=(512, 384)):
    image = Image.new("RGB", size, "red")
    middle, font = (size[0] / 2, size[1] / 2), ImageFont.load_default(size[0] // 8)
    ImageDraw.Draw(image).text(middle, text, "white", font, "mm")
    return image


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_sent(image):
    return open_image(image_part(image)["image_url"]["url"])


def session(llm, **options):
    return ChatSession(llm, **{"handler": Handler(), "temperature": 0, "max_tokens": 16, **options})


def sideways():
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "Secret camera"
    return saved(sign().rotate(90, expand=True), "JPEG", exif=exif)


@pytest.mark.parametrize(
    "image",
    [
        sign(),
        sideways(),
        Image.open(io.BytesIO(sideways())),
        saved(sign().convert("CMYK"), "JPEG"),
        saved(sign().convert("P"), "GIF"),
        saved(sign(), "WEBP"),
        bytearray(saved(sign(), "BMP")),
    ],
    ids=range(7),
)
def test_any_form_gives_the_same_upright_picture_and_nothing_else(image):
    sent = as_sent(image)
    assert np.abs(np.array(sent, int) - np.array(sign())).mean() < 4
    assert not sent.getexif()


def test_transparent_and_16_bit_pictures_keep_their_contrast():
    assert as_sent(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255, 255, 255)
    assert as_sent(saved(Image.new("I;16", (2, 2), 2**15), "PNG")).getpixel((0, 0)) == (128,) * 3


def test_a_path_is_expanded_and_a_large_picture_is_shrunk(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sign(size=(4096, 1024)).save(tmp_path / "照片 1.JPG")
    assert as_sent("~/照片 1.JPG").size == as_sent(tmp_path / "照片 1.JPG").size == (2048, 512)


@pytest.mark.parametrize(
    ("image", "said"),
    [
        (b"%!PS-Adobe-3.0 EPSF-3.0", "format is unknown"),
        (saved(sign(), "PNG")[:900], "truncated"),
        (saved(Image.new("1", (9000, 9000)), "PNG"), "limit is 80,000,000"),
        (bytes(2**20 + 1), "over 1 MiB"),
        ("http://127.0.0.1:9/a.png", "fetches nothing"),
        ("missing.png", "missing.png"),
        (7, "path, bytes or a PIL image"),
    ],
    ids=range(7),
)
def test_a_bad_picture_is_named_and_leaves_no_trace(llm, image, said, monkeypatch):
    monkeypatch.setattr(images, "MOST_BYTES", 2**20)
    chat = session(llm)
    with pytest.raises((ValueError, TypeError, OSError), match=said):
        chat.ask(READ, images=[image])
    assert chat.messages == []


def test_a_local_model_that_cannot_see_says_so(llm, small_folder):
    for model in (llm, aidemo.load(small_folder)):
        with pytest.raises(ValueError, match="cannot see"):
            session(model).ask(READ, images=sign())


def test_a_server_that_would_drop_the_picture_says_so(granite_gguf):
    with local_server(granite_gguf, 256) as url, pytest.raises(ValueError, match="cannot see"):
        session(connect(url)).ask(READ, images=[sign()])


@pytest.fixture(scope="module")
def eyes():
    return aidemo.load(f"{VLM}:Q8_0", n_ctx=1024)


def test_an_install_without_mtmd_is_told_how_to_get_it(eyes, monkeypatch, tmp_path):
    monkeypatch.setenv("MTMD_CPP_LIB", str(tmp_path))
    monkeypatch.delattr("llama_cpp.mtmd_cpp", raising=False)
    for module in ("llama_cpp.mtmd_cpp", "aidemo.chat.engines.llama.vision"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ImportError, match="aidemo install --build"):
        session(eyes).ask(READ, images=[sign()])


def test_a_picture_is_read_once_and_saved_with_the_chat(eyes, tmp_path, capfd):
    chat = session(eyes)
    first = chat.ask(READ, images=[sideways()])
    assert "road closed" in first.text.lower() and capfd.readouterr() == ("", "")
    second = chat.ask("What colour is it?", draft=True)
    assert "red" in second.text.lower() and second.cached_tokens >= first.prompt_tokens
    chat.save(tmp_path / "chat.json", cache=True)
    again = ChatSession.load(
        tmp_path / "chat.json", aidemo.load(eyes.model_path), handler=Handler()
    )
    assert again.messages == chat.messages and again.undo() == "What colour is it?"
    assert again.ask("What colour is it?").cached_tokens >= first.prompt_tokens
    assert json.loads((tmp_path / "chat.json").read_text())["version"] == 1


def test_the_window_counts_pictures_and_a_typed_marker_is_none(eyes):
    chat = session(eyes)
    chat.context_size = 128
    with pytest.raises(ContextOverflowError):
        chat.ask(READ, images=[sign()])
    chat.messages = [
        {"role": "user", "content": [image_part(sign()), {"type": "text", "text": "Hi"}]}
    ]
    reply = chat.ask("<__media__> <image> \ufdd10\ufdd1", max_tokens=1)
    assert reply.dropped_turns == 1 and reply.prompt_tokens < 40


@pytest.mark.slow
def test_smolvlm_on_transformers():
    pipe = aidemo.load(VLM)
    pipe.processor.image_processor.do_image_splitting = False  # one tile is quicker
    chat = session(pipe)
    first = chat.ask(READ, images=[sign()])
    assert "road closed" in first.text.lower()
    assert chat.ask("What colour is it?").cached_tokens >= first.prompt_tokens


@pytest.fixture(scope="module")
def qwen_vl(tmp_path_factory):
    return qwen.write_vision(tmp_path_factory.mktemp("qwen") / "Qwen2-VL")


@pytest.fixture(scope="module")
def qwen_gguf(qwen_vl):
    return quantize(qwen_vl, "F32", qwen_vl.with_name("vl.gguf")).path


NOISE = [
    Image.fromarray(np.random.default_rng(n).integers(0, 255, (112, 168, 3), np.uint8))
    for n in (0, 1)
]
TURNS = [("What is it?", NOISE[:1]), ("And more?", []), ("And these?", NOISE[::-1]), ("So?", [])]


@pytest.mark.slow
def test_qwens_positions_on_transformers_match_generate(qwen_vl):
    pipe = aidemo.load(qwen_vl)
    chat, other, theirs = session(pipe, max_tokens=4), session(pipe, max_tokens=1), []
    for question, pictures in TURNS:
        reply = chat.ask(question, images=pictures)
        other.ask("Between", images=NOISE)  # the model itself keeps one chat's positions
        parts = [{"type": "image", "image": picture} for picture in pictures]
        theirs.append({"role": "user", "content": [*parts, {"type": "text", "text": question}]})
        options = {"add_generation_prompt": True, "tokenize": True, "return_tensors": "pt"}
        inputs = pipe.processor.apply_chat_template(theirs, return_dict=True, **options)
        tokens = pipe.model.generate(**inputs, max_new_tokens=4, do_sample=False)
        assert reply.text == pipe.tokenizer.decode(tokens[0, -4:]).lstrip()
        assert reply.cached_tokens or pictures
        theirs.append({"role": "assistant", "content": reply.text})


@pytest.mark.slow
def test_qwens_positions_on_llama_cpp_match_the_librarys_handler(qwen_gguf):
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import MTMDChatHandler

    llm = aidemo.load(qwen_gguf, n_ctx=512, flash_attn=False)
    handler = MTMDChatHandler(str(llm.projector), verbose=False)
    theirs = Llama(llm.model_path, chat_handler=handler, n_ctx=512, verbose=False)
    chat = session(llm, max_tokens=1)
    with closing(theirs):
        for question, pictures in TURNS:
            reply = chat.ask(question, images=pictures)
            theirs.create_chat_completion(chat.messages[:-1], max_tokens=1)
            logits = [logits_of(model, model.ctx, -1) for model in (llm, theirs)]
            np.testing.assert_allclose(*logits, atol=1)  # wrong positions are off by far more
    assert reply.prompt_tokens > 3 * 24 + 50 and reply.cached_tokens > 60


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
def test_llama_server_sees_what_we_see_or_says_that_it_cannot(qwen_gguf):
    with llama_server(qwen_gguf, 512) as url, pytest.raises(ValueError, match="cannot see"):
        session(connect(url)).ask(READ, images=NOISE)
    llm = aidemo.load(qwen_gguf, n_ctx=512)
    with llama_server(qwen_gguf, 512, "--mmproj", str(llm.projector)) as url:
        replies = [session(m).ask(READ, images=NOISE, max_tokens=1) for m in (llm, connect(url))]
    assert replies[0].prompt_tokens == replies[1].prompt_tokens > 2 * 24
