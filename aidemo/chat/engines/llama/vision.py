"""Pictures for llama.cpp. Its mtmd library runs the projector, which turns pixels into tokens."""

import ctypes
import os
import weakref
from functools import lru_cache
from typing import Any

import llama_cpp as lib
import numpy as np

from ...content.images import open_image
from ..local import CPU_IMAGE_TOKENS, ImageToken

try:
    from llama_cpp import mtmd_cpp as mtmd
except (OSError, RuntimeError):
    cause = "This llama-cpp-python was built without mtmd, its library for images."
    raise ImportError(f"{cause} Run `aidemo install --build`, then restart Python.") from None

# mtmd logs every step. A Python function would swallow Ctrl-C, so a harmless native one gets it.
mtmd.mtmd_helper_log_set(ctypes.cast(lib.llama_max_devices, lib.llama_log_callback), None)


class Vision:
    def __init__(self, llm: Any) -> None:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = lib.llama_supports_gpu_offload() and llm.model_params.n_gpu_layers != 0
        params.n_threads, params.warmup, params.print_timings = llm.n_threads_batch, False, False
        usual = -1 if params.use_gpu else CPU_IMAGE_TOKENS  # -1 leaves it to the model
        params.image_max_tokens = getattr(llm, "image_tokens", None) or usual
        path = os.path.expanduser(llm.projector)
        self._ctx: Any = mtmd.mtmd_init_from_file(os.fsencode(path), llm.model, params)
        if not self._ctx or not mtmd.mtmd_support_vision(self._ctx):
            raise ValueError(f"{path} is damaged, or is not this model's projector for images.")
        weakref.finalize(self, mtmd.mtmd_free, self._ctx)
        self._chunks = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self._chunks)
        self._url = ""  # of the picture that is in the chunks
        self.tokens = lru_cache(maxsize=256)(self._tokens)

    def read(self, ctx: Any, token: ImageToken, position: int) -> None:
        """Encode one tile of a picture, and put it in the KV cache."""
        chunk, end = self._cut_up(token.url)[token.tile], ctypes.pointer(lib.llama_pos())
        rows = lib.llama_n_batch(ctx)
        if mtmd.mtmd_helper_eval_chunk_single(self._ctx, ctx, chunk, position, 0, rows, False, end):
            raise RuntimeError("llama.cpp could not read the image. Memory is the usual cause.")

    def _tokens(self, url: str) -> list[int]:
        """The picture's tiles, with the text that this family of models puts around them."""
        tokens: list[int] = []
        for tile, chunk in enumerate(self._cut_up(url)):
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                length = ctypes.pointer(ctypes.c_size_t())
                text: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, length)
                tokens += text[:count]
            else:
                positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
                tokens += [ImageToken(url, tile, count / positions)] * positions
        return tokens

    def _cut_up(self, url: str) -> list[Any]:
        if url != self._url:
            image, self._url = open_image(url), ""
            pixels: Any = np.ctypeslib.as_ctypes(np.array(image).ravel())
            bitmap = mtmd.mtmd_bitmap_init(image.width, image.height, pixels)
            text = mtmd.mtmd_input_text(text=mtmd.mtmd_default_marker(), parse_special=True)
            text.text_len = len(mtmd.mtmd_default_marker())
            bitmaps = (ctypes.c_void_p * 1)(bitmap)
            failed = mtmd.mtmd_tokenize(self._ctx, self._chunks, ctypes.pointer(text), bitmaps, 1)
            mtmd.mtmd_bitmap_free(bitmap)
            if failed:
                raise ValueError(f"The projector cannot take an image of {image.size} pixels.")
            self._url = url
        count = mtmd.mtmd_input_chunks_size(self._chunks)
        return [mtmd.mtmd_input_chunks_get(self._chunks, index) for index in range(count)]
