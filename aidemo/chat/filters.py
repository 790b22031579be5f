"""Filters for text that arrives in pieces: reasoning tags, stop strings and runaway loops.

A tag or a stop string may be split over several pieces, so each filter holds back an
ending that could still become one. The work per piece does not grow with the reply.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

# How each family of models opens and closes a thought.
REASONING_TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<ifm|think>": "</ifm|think>",
    "<think:opensource>": "</think:opensource>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
    "<|think|>": "<|end|>",
    "to=self<|message|>": "<|eom|>",
    "<|content_thinking|>": "<|end_message|>",
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",
}
# What some put around an answer. A tag with no closing is simply left out.
ANSWER_TAGS = {
    "<|channel|>final<|message|>": "<|end|>",
    "<|channel|>final<|constrain|>json<|message|>": "<|end|>",
    "<|channel|>commentary<|message|>": "<|end|>",
    "<|content|>": "<|end|>",
    "to=user<|message|>": "<|eom|>",
    "<|content_text|>": "<|end_message|>",
    "<|open|>response<|sep|>": "<|close|>response<|sep|>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
    "<|START_TEXT|>": "<|END_TEXT|>",
    "<|start|>assistant": "",
    "<|begin|>assistant": "",
    "<|message_model|>": "",
    "<|close|>message<|sep|>": "",
    "</mm:think>": "",
}


def tags_for(template: str) -> tuple[dict[str, str], dict[str, str]]:
    """Reasoning tags and answer tags. Ordinary words count only if the template asks for them."""
    thoughts, answers = dict(REASONING_TAGS), dict(ANSWER_TAGS)
    if "[BEGIN FINAL RESPONSE]" in template:
        thoughts["Here are my reasoning steps:"] = "[BEGIN FINAL RESPONSE]"
        answers["[BEGIN FINAL RESPONSE]"] = "[END FINAL RESPONSE]"
    if "<response></response>" in template:
        answers["<response>"] = "</response>"
    return thoughts, answers


class Until:
    """Passes text through until one of the `ends` appears."""

    def __init__(self, ends: Sequence[str]) -> None:
        self.ends = ends
        self.held = ""
        self.found = ""  # which of the ends it was
        self.rest: str | None = None  # what came after it, once one was found

    def feed(self, piece: str) -> str:
        if not self.ends:
            return piece
        text = self.held + piece
        found = [(text.find(end), len(end)) for end in self.ends if end in text]
        if found:
            start, length = min(found, key=sum)  # the one that is complete first
            self.found = text[start : start + length]
            self.held, self.rest = "", text[start + length :]
            return text[:start]
        starts = range(max(len(text) - max(map(len, self.ends)), 0), len(text))
        unsure = (i for i in starts if any(end.startswith(text[i:]) for end in self.ends))
        safe = next(unsure, len(text))
        self.held = text[safe:]
        return text[:safe]


class ReasoningSplitter:
    """Splits a reply into reasoning and answer. A tag counts only at the start or after another."""

    def __init__(self, template: str = "") -> None:
        self._thoughts, self._answers = tags_for(template)
        # Some tokenizers put spaces around control tokens, so tags are compared without any.
        self._tags = {"".join(tag.split()): tag for tag in self._thoughts | self._answers}
        self._start = ""  # text that may yet turn out to be a tag
        self._part: Until | None = None  # None while we do not know what comes next
        self._thinking = False

    def feed(self, piece: str) -> tuple[str, str]:
        reasoning = answer = ""
        while piece:
            if self._part is None:
                piece = self._open(piece)
                continue
            text = self._part.feed(piece)
            if self._thinking:
                reasoning += text
            else:
                answer += text
            if self._part.rest is None:
                break
            closing, piece, self._part = self._part.found, self._part.rest, None
            if closing in self._answers:  # it ends the thought and opens the answer
                piece = closing + piece
        return reasoning, answer

    def flush(self) -> tuple[str, str]:
        held = self._part.held if self._part else self._start
        return (held, "") if self._part and self._thinking else ("", held)

    def _open(self, piece: str) -> str:
        """Look for a tag at the start of a part, and give the text that is left to read."""
        text, self._start = (self._start + piece).lstrip(), ""
        bare = "".join(text.split())
        found = next((tag for tag in self._tags if bare.startswith(tag)), "")
        if not found and any(tag.startswith(bare) for tag in self._tags):
            self._start = text
            return ""
        tag = self._tags.get(found, "")
        self._thinking = tag in self._thoughts
        closing = self._thoughts.get(tag) or self._answers.get(tag)
        if closing != "":
            self._part = Until([closing] if closing else [])
        return re.sub(r"\s*\S", "", text, count=len(found)) if found else text


def open_tag(prompt: str, tags: Iterable[str] = REASONING_TAGS) -> str:
    """The tag that a template left open at the end of the prompt, or ''."""
    prompt = prompt.rstrip()
    return next((tag for tag in tags if prompt.endswith(tag)), "")


# "1,000 times", "fifty more rows", "一百遍". A count in words is taken as the most it could be.
_WORDS = {"ten": 10, "teen": 20, "ty": 100, "十": 100, "hundred": 1000, "百": 1000}
_REQUESTED = re.compile(
    r"(\d{1,9}(?:[,.'_\s]\d{3}){0,2}|tee?n|ty|hundred|thousand|million|(?<=\d)k|[十百千万])"
    r"(?:[ -][a-z]+|[一二三四五六七八九])?\s?(?:times|rows|lines|copies|遍|次|行)"
)


class LoopDetector:
    """Notices a reply that has repeated one stretch of text, letter for letter, too long.

    Too long is 1,500 bytes, but at least 6 and at most 200 repeats, or a little more than
    the question asked for. Real tables and code differ from row to row and never get there.
    """

    def __init__(self, question: str, given: str = "") -> None:
        self._question = question
        self._given = given.encode(errors="replace")  # the user's text, which a reply may copy
        self.circling = False  # an earlier, weaker sign: time to steer the reply, not to stop it
        self._text = bytearray()
        self._checked = 0

    @cached_property
    def _requested(self) -> int:
        found = _REQUESTED.findall(self._question.lower())
        counts = [re.sub(r"\D", "", text) or _WORDS.get(text, 10**6) for text in found]
        return max(map(int, counts), default=0)

    def feed(self, piece: str) -> bool:
        text = self._text
        text += piece.encode(errors="replace")
        if len(text) - self._checked < 32:
            return False
        self._checked = len(text)
        self.circling = self.circling or self._goes_in_circles()
        earlier = text.rfind(text[-128:], max(len(text) - 4096, 0), len(text) - 1)
        if earlier < 0:
            return False
        period = len(text) - 128 - earlier
        repeats = max(min(1500 // period, 200), 6, self._requested * 5 // 4)
        repeats = max(repeats, self._given.count(text[-period:]) + 3)
        return len(text) >= period * repeats and text.endswith(text[-period:] * repeats)

    def _goes_in_circles(self) -> bool:
        """Whether the latest prose is mostly repeats that were neither asked for nor copied."""
        if len(self._text) < 400 or self._requested:
            return False
        tail = bytes(self._text[-400:])
        runs = [tail[start : start + 24] for start in range(len(tail) - 24)]
        if len(set(runs)) > len(runs) / 2 or any(run in self._given for run in runs[::24]):
            return False
        text = tail.decode(errors="ignore")
        return sum(map(str.isalpha, text)) > 0.45 * len(text)  # numbers and tables do repeat
