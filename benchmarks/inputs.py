"""Texts and chats of a given size, drawn by seed from the course's own texts."""

import random
from typing import Any

from aidemo.files.corpus import calibration_text, evaluation_text

Messages = list[dict[str, str]]
TOPICS = "tides bread chess rain glass maps bees sleep rust kites salt owls tea ice silk clocks"


class Inputs:
    def __init__(self, model: str, seed: int) -> None:
        from llama_cpp import Llama

        self.random = random.Random(seed)
        self._vocabulary = Llama(model, vocab_only=True, verbose=False)
        paragraphs = f"{calibration_text()}\n\n{evaluation_text()}".split("\n\n")
        self.paragraphs = [p for p in paragraphs if p.isascii() and "\n" not in p and len(p) > 200]

    def count(self, text: str) -> int:
        return len(self._vocabulary.tokenize(text.encode(), add_bos=False))

    def text(self, tokens: int) -> str:
        pool = " ".join(self.random.sample(self.paragraphs, len(self.paragraphs)))
        ids = self._vocabulary.tokenize(pool.encode(), add_bos=False)
        return self._vocabulary.detokenize((ids * (tokens // len(ids) + 1))[:tokens]).decode()

    def question(self) -> str:
        return f"{self.text(self.random.randint(8, 24))}... Explain that at length."

    def chat(self, tokens: int) -> Messages:
        """About this many tokens of history, in exchanges like those that the workloads add."""
        messages = [{"role": "system", "content": "You are a patient teacher."}]
        while self.size(messages) < tokens - 50:
            messages.append({"role": "user", "content": self.question()})
            messages.append({"role": "assistant", "content": self.text(64)})
        return messages

    def size(self, messages: Any) -> int:
        return sum(self.count(message["content"]) + 5 for message in messages)

    def essays(self) -> list[str]:
        topics = self.random.sample(TOPICS.split(), 16)
        return [f"Write a long, detailed essay about {topic}." for topic in topics]

    def with_typos(self) -> str:
        words = " ".join(self.random.sample(self.paragraphs, 2)).split(" ")
        long_words = [index for index, word in enumerate(words) if len(word) > 5]
        for index in self.random.sample(long_words, 3):
            words[index] = words[index][:2] + words[index][3:]
        return " ".join(words)
