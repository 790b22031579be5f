"""Pictures for transformers, through the model's own processor."""

from functools import lru_cache
from typing import Any

import torch
import transformers

from ..content.images import open_image
from .local import ImageToken
from .prompter import render


class Processor:
    def __init__(self, pipe: Any) -> None:
        self._model, load = pipe.model, transformers.AutoProcessor.from_pretrained
        self._process = pipe.processor or load(self._model.name_or_path, trust_remote_code=False)
        # What the template writes for an image is what the processor looks for.
        text = {"type": "text", "text": "Zq7"}
        chat = [{"role": "user", "content": [text, {"type": "image"}, text]}]
        prompt = render(self._process.chat_template, chat)
        self._placeholder = prompt.split("Zq7")[1]
        self.tokens = lru_cache(maxsize=256)(self._tokens)

    def inputs(self, tokens: list[int]) -> dict[str, Any]:
        """The model's arguments for a whole prompt that has images."""
        images = [token.url for token in tokens if isinstance(token, ImageToken) and token.tile]
        inputs, ids = self._run(images), torch.tensor([tokens], device=self._model.device)
        del inputs["attention_mask"]
        inputs |= {name: (ids < 0).long() for name in inputs if name.endswith("token_type_ids")}
        return inputs | {"input_ids": ids.masked_fill(ids < 0, self._model.config.image_token_id)}

    def _tokens(self, url: str) -> list[int]:
        tokens, image = self._run([url])["input_ids"][0].tolist(), self._model.config.image_token_id
        first, other = tokens.index(image), ImageToken(url)
        tokens = [other if token == image else token for token in tokens]
        tokens[first] = ImageToken(url, tile=1)  # by which `inputs` counts the images
        return tokens

    def _run(self, urls: list[str]) -> dict[str, Any]:
        text, images = self._placeholder * len(urls), [open_image(url) for url in urls]
        inputs = self._process([images], [text], add_special_tokens=False, return_tensors="pt")
        return dict(inputs.to(self._model.device, dtype=self._model.dtype))
