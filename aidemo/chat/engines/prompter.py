"""Messages to prompt text and token ids, through the model's own chat template."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import Any

import jinja2
from jinja2.sandbox import SecurityError

from ..content.calls import Syntax, calls_of, find_syntax, in_words, one_call_each
from ..content.messages import ROLES, Message, every_text, images_of, parts_of
from ..errors import TemplateError
from ..filters import open_tag, tags_for
from .sandbox import Budget, Sandbox, budget

_BREAK = "\ufdd0"  # a Unicode noncharacter: set aside for programs, never part of real text
_IMAGE = "\ufdd1"  # another, which stands around the number of an image
_PROBE = "Zq7probe"


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    """Compile with the settings and helpers that transformers gives to template authors."""
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _tojson
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda f: f"{datetime.now():{f}}")
    # {% generation %} only marks text for training; a `with` block leaves that text as it is.
    return sandbox.metered(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template))


def render(template: str, messages: list[Message], **variables: Any) -> str:
    """Run a chat template. By default the text ends where the assistant starts to speak."""
    variables = {"add_generation_prompt": True, "tools": None, **variables}
    budget.set(Budget(messages))
    try:
        program = _compiled(template)
        budget.set(Budget(messages))  # anew: a large, sound template takes seconds to compile
        return program.render(messages=messages, **variables)
    except Exception as error:  # a template is a program, and can fail in any way
        fix = "Fix the messages, or pass another with template=."
        raise TemplateError(f"The chat template failed: {str(error).rstrip('.')}. {fix}") from error


def alternating(messages: list[Message]) -> list[Message]:
    """The same text as strict user and assistant turns, starting with the user."""
    messages = in_words(messages)
    turns = [{"role": "user", "content": ""}] if messages[0]["role"] == "assistant" else []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += "\n\n" + message["content"]
        else:  # some templates demand a field for each answer's reasoning
            turns.append({"role": role, "content": message["content"], "reasoning_content": ""})
    return turns


def _alternating_after_system(messages: list[Message]) -> list[Message]:
    if messages[0]["role"] == "system":
        return [messages[0], *alternating(messages[1:])]
    return alternating(messages)


class _Parts(str):
    """Text that is also a list of one text part, for templates that expect pictures too."""

    def __iter__(self) -> Iterator[Any]:
        yield {"type": "text", "text": str(self)}

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if isinstance(index, slice) else [*self][index]


# The ways to hand a conversation to a template, from the most faithful to the least.
_ARRANGEMENTS: list[Any] = [list, _alternating_after_system, alternating]
_NO_TOOLS: list[Any] = [None, []]  # a template made for tools may insist on a list


@dataclass
class Vocabulary:
    """What a prompt needs to know of a tokenizer."""

    encode: Callable[[str], list[int]]  # reads control tokens in the text; adds no BOS
    control: dict[str, int]  # such as <|im_end|>
    added: dict[str, int]  # other whole-word tokens, such as <think> or <table>
    variables: dict[str, str]  # bos_token, eos_token and the like, for the template
    bos: int | None
    adds_bos: bool
    for_grammars: Any = None  # a function that gives llguidance's tokenizer, which is slow to make


class Prompter:
    """Makes the prompts of one model."""

    def __init__(self, template: str | None, vocabulary: Vocabulary) -> None:
        if not template or "messages" not in template:
            found = f"{template[:40]!r} is no chat template" if template else "This model has none"
            raise TemplateError(
                f"A chat needs a chat template. {found}. Use the model's instruct version, or pass "
                "the Jinja text of its template: ChatSession(llm, template=Path("
                "'chat_template.jinja').read_text()). A guessed format would give poor replies."
            )
        self.template, self.vocabulary = template, vocabulary
        self._thoughts, self._answers = tags_for(template)
        used = {text: token for text, token in vocabulary.added.items() if text in template}
        self.markers = {
            text: token
            for text, token in (used | vocabulary.control).items()
            if len(text.strip()) > 1
        }
        starts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in self.markers)
        self._marker_start = re.compile("|".join(starts) or "(?!)")

    def text(self, messages: list[Message], thinking: bool | None = None, tools: Any = ()) -> str:
        prompt = self._render(messages, thinking, tools).replace(_BREAK, "")
        return re.sub(rf"{_IMAGE}\d+{_IMAGE}", "<image>", prompt)

    def tokens(
        self, messages: list[Message], thinking: bool | None, tools: Any = (), see: Any = None
    ) -> tuple[list[int], str]:
        """The prompt's token ids, and the tag that it leaves open. `see` gives an image's ids."""
        prompt = self._render(messages, thinking, tools)
        encode, bos = self.vocabulary.encode, self.vocabulary.bos
        images = [url for message in messages for url in images_of(message)]
        first, *others = re.split(rf"{_BREAK}|{_IMAGE}(\d+){_IMAGE}", prompt)
        tokens = encode(first)
        for image, part in zip(others[::2], others[1::2], strict=True):
            tokens += see(images[int(image)]) if image else []
            # Some tokenizers put a space before any text. A newline in front takes that space.
            newline, both = encode("\n"), encode("\n" + part)
            tokens += both[len(newline) :] if both[: len(newline)] == newline else encode(part)
        if tokens[:2] == [bos, bos]:
            del tokens[0]
        elif self.vocabulary.adds_bos and bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        return tokens, open_tag(prompt, self._thoughts | self._answers)

    @cached_property
    def end_of_turn(self) -> int | None:
        """The control token that closes an answer, which a model's files may not list as a stop."""
        after = self._sample(3, None).partition("assistant" + _PROBE)[2].lstrip()
        closers = [text for text in self.vocabulary.control if text and after.startswith(text)]
        closers = [text for text in closers if not is_reasoning_token(text, self.template)]
        return self.vocabulary.control[max(closers, key=len)] if closers else None

    @cached_property
    def syntax(self) -> Syntax | None:
        variables: Any = self.vocabulary.variables
        return find_syntax(partial(render, self.template, **variables))

    def _sample(self, length: int, thinking: bool | None) -> str:
        chat = [{"role": role, "content": role + _PROBE} for role in ("user", "assistant", "user")]
        try:
            return self._whole(chat[:length], thinking)
        except TemplateError as error:
            if isinstance(error.__cause__, SecurityError):
                raise
            return self._whole(chat[:1], thinking)  # it may still serve for a single question

    def _render(self, messages: list[Message], thinking: bool | None, tools: Any) -> str:
        if any(message.get("tool_calls") for message in messages):
            if not self.syntax:
                messages = in_words(messages)
            elif not self.syntax.several:
                messages = one_call_each(messages)
        offered = every_text(tools, self._as_text) if tools and self.syntax else None
        prompt = self._whole(list(self._for_template(messages)), thinking, offered)
        if thinking is not False:
            return prompt
        if tag := open_tag(prompt, self._thoughts):
            return f"{prompt}\n{self._thoughts[tag]}\n\n"
        if offered and open_tag(self._no_thought, self._answers):
            return prompt  # once inside the answer's channel, the model could call nothing
        return prompt + self._no_thought

    def _as_text(self, text: str) -> str:
        # A control token that someone typed is broken after its first character. The two
        # halves are tokenized apart, so the model reads it as the plain text that it is.
        return self._marker_start.sub(rf"\g<0>{_BREAK}", text.replace(_IMAGE, "\ufffd"))

    def _for_template(self, messages: list[Message]) -> Iterator[Message]:
        """Each content as one string, in which numbers mark the images."""
        images = 0
        for message in messages:
            content = ""
            for part in parts_of(message):
                if "text" in part:
                    content += "\n" if content and not content.endswith(_IMAGE) else ""
                    content += self._as_text(part["text"])
                else:
                    content += f"{_IMAGE}{images}{_IMAGE}"
                    images += 1
            # Some templates ask only whether a message has the key for calls.
            others = {key: message[key] for key in message.keys() - {"content", "tool_calls"}}
            others |= {"tool_calls": calls} if (calls := calls_of(message)) else {}
            yield {**every_text(others, self._as_text), "content": content}

    def _whole(self, messages: list[Message], thinking: bool | None, offered: Any = None) -> str:
        """The prompt, from the first form of the chat of which the template loses no message."""
        variables = self.vocabulary.variables | _switches(self.template, thinking)

        def run(chat: list[Message], kind: type[str], tools: Any) -> str:
            typed = [{**message, "content": kind(message["content"])} for message in chat]
            return render(self.template, typed, tools=tools, **variables)

        failures = []
        choices = [offered] if offered else _NO_TOOLS
        for tools, arrange, kind in product(choices, _ARRANGEMENTS, [str, _Parts]):
            try:
                prompt = run(arrange(messages), kind, tools)
                if self._plainly_shows(messages, prompt):
                    return prompt
                # A template may also quote or move a text, so each is replaced by a number.
                numbered = [{**m, "content": f"{_PROBE}{n}x"} for n, m in enumerate(messages)]
                shown = set(re.findall(rf"{_PROBE}(\d+)x", run(arrange(numbered), kind, tools)))
                # Words beside a call may go. The call itself is shown: `syntax` has seen to that.
                shown |= {str(n) for n, m in enumerate(messages) if "tool_calls" in m}
                lost = [m["role"] for n, m in enumerate(messages) if str(n) not in shown]
                if not lost:
                    return prompt
                raise TemplateError(
                    f"The chat template leaves out a {lost[0]} message, so the model would never "
                    "see it. Pass another with template=."
                )
            except TemplateError as error:
                if isinstance(error.__cause__, SecurityError):
                    raise
                failures.append(error)
        raise failures[0]

    def _plainly_shows(self, messages: list[Message], prompt: str) -> bool:
        """Whether each text stands in the prompt, in order, and cannot be the template's own."""
        position = 0
        for text in (message["content"].strip() for message in messages):
            position = prompt.find(text, position)
            if position < 0 or text in self.template or text in ROLES:
                return False
            position += len(text)
        return True

    @cached_property
    def _no_thought(self) -> str:
        """What to write after the prompt, so that the model starts with its answer."""
        off = self._sample(1, False)
        start = off.partition("user" + _PROBE)[2]
        earlier = self._sample(3, False).partition("user" + _PROBE)[2]
        earlier = earlier.partition("assistant" + _PROBE)[0]
        if earlier.startswith(start) and open_tag(earlier, self._answers):
            return earlier.removeprefix(start)  # the header that an earlier answer has
        if off != self._sample(1, True) or open_tag(off, self._thoughts.values()):
            return ""  # the template has seen to it
        for opening, closing in self._thoughts.items():
            if closing in self.template and not closing.startswith("<|"):  # those also end turns
                return f"{opening}\n\n{closing}\n\n"
        return ""


def _switches(template: str, thinking: bool | None) -> dict[str, Any]:
    """The thinking switch, under each name that templates have for it."""
    if thinking is None:
        return {}
    switches: dict[str, Any] = {"enable_thinking": thinking, "thinking": thinking}
    switches |= {"disable_reasoning": not thinking, "thinking_budget": -1 if thinking else 0}
    if '"disabled"' in template:
        switches["thinking_mode"] = "enabled" if thinking else "disabled"
    if "'no_think'" in template:
        switches["reasoning_effort"] = "high" if thinking else "no_think"
    elif '"none"' in template and not thinking:
        switches["reasoning_effort"] = "none"
    return switches


def is_reasoning_token(text: str, template: str) -> bool:
    """Whether this control token is part of the tags that the template's model writes."""
    return "think" in text.lower() or any(text in tags for tags in _tags_in(template))


@lru_cache(maxsize=16)
def _tags_in(template: str) -> list[str]:
    thoughts, answers = tags_for(template)
    # A template may put a tag together from pieces, so only its first token is looked for.
    tags = (thoughts | answers).items()
    return [a + b for a, b in tags if a.partition(">")[0] + ">" in template or a in template]
