"""Questions about a picture of a phone photograph's size. The model is always SmolVLM."""

import io
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import aidemo
from aidemo.chat import Handler
from benchmarks import peers

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, FOLLOW_UP = "What does the sign say?", "What colour is it?"


def photograph(seed: int) -> bytes:
    """Twelve megapixels, with enough grain to make the JPEG as large as a camera's."""
    image = Image.fromarray(
        np.random.default_rng(seed).integers(110, 140, (3024, 4032, 3), np.uint8)
    )
    pen = ImageDraw.Draw(image)
    pen.rectangle((600, 900, 3400, 2100), "red")
    pen.text((2016, 1512), f"GATE {seed}", "white", ImageFont.load_default(500), "mm")
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def session(llm: Any) -> Any:
    return aidemo.ChatSession(llm, handler=Handler(), temperature=0, max_tokens=20)


def first_answer(who: str, model: str, seed: int) -> float:
    """From the file's bytes to the end of the answer, which must be right."""
    chat, file = (
        session(aidemo.load(f"{MODEL}:Q8_0" if who == "llama.cpp" else MODEL)),
        photograph(seed),
    )
    start = perf_counter()
    assert str(seed) in chat.ask(QUESTION, images=[file]).text
    return perf_counter() - start


def follow_up(who: str, model: str, seed: int) -> float:
    """First token of a second question. The library's handler is held to the same tiles."""
    from llama_cpp import mtmd_cpp
    from llama_cpp.llama_chat_format import MTMDChatHandler

    from aidemo.chat.engines.local import CPU_IMAGE_TOKENS

    chat = session(aidemo.load(f"{MODEL}:Q8_0"))
    chat.ask(QUESTION, images=[photograph(seed)])
    if who == "aidemo":
        return chat.ask(FOLLOW_UP).first_token_s
    params = mtmd_cpp.mtmd_context_params_default()
    params.image_max_tokens = CPU_IMAGE_TOKENS
    mtmd_cpp.mtmd_context_params_default = lambda: params
    handler = MTMDChatHandler(str(chat.llm.projector), verbose=False)
    llm = peers.library(
        chat.llm.model_path, 4096, chat_handler=handler, n_threads=chat.llm.n_threads
    )
    llm.create_chat_completion(chat.messages[:1], max_tokens=1)
    start = perf_counter()
    llm.create_chat_completion(
        [*chat.messages, {"role": "user", "content": FOLLOW_UP}], max_tokens=1
    )
    return perf_counter() - start
