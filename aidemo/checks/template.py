"""Checks that a chat template exists, belongs to this tokenizer, and ends turns with a stop token.

The template is tried on a short chat in the sandbox, and judged by what it writes after a reply.
"""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import jinja2

from aidemo.chat.engines.prompter import render
from aidemo.chat.errors import TemplateError
from aidemo.checks import tokenizer
from aidemo.checks.finding import Finding, Severity, repair_fix
from aidemo.files.folder import Folder, table
from aidemo.hub.sources import origin
from aidemo.wording import some

MARKER = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|</?(?:start|end)_of_turn>|\[/?INST\]")
# Only a model that was trained to chat stops at one of these. Each has the token that opens a turn.
TURN_ENDS = {
    "<|im_end|>": "<|im_start|>",
    "<|eot_id|>": "<|start_header_id|>",
    "<end_of_turn>": "<start_of_turn>",
}
REPLY, FOLLOW_UP = "First reply", "Second question"
CHAT = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": REPLY},
    {"role": "user", "content": FOLLOW_UP},
]
SYSTEM = {"role": "system", "content": "First instruction"}
# A template called raise_exception, or missed some input. Any other failure is a fault.
REFUSALS = (jinja2.TemplateError, jinja2.UndefinedError, TypeError)
# Qwen publishes its base models with a template whose end token does not stop them.
QWEN_BASE = re.compile(r"(Qwen/)?Qwen[\d.]*(-Coder|-Math)?-[\d.]+B(-A[\d.]+B)?(-Base)?", re.I)


@dataclass(frozen=True)
class ChatFacts:
    """What the check needs, whether it came from a folder or from a GGUF header."""

    name: str
    template: str
    template_file: str
    bos: str
    eos: str  # what the tokenizer calls the end
    stops: set[str]  # what really stops generation
    stops_file: str
    control: dict[str, int]
    vocabulary: Container[str] | None  # the other tokens; None if they could not be read
    fix: str

    @property
    def named_for_chat(self) -> bool:
        return bool(re.search(r"instruct|chat|-it\b", self.name, re.IGNORECASE))

    @property
    def unstopped_severity(self) -> Severity:
        """Only the name tells Qwen's base model from a fine-tune of it that never stops."""
        return "info" if QWEN_BASE.fullmatch(self.name) else "warning"

    def stop_fix(self, ending: str) -> str:
        return f"Add {self.control[ending]} to the stop tokens, eos_token_id, or run:\n{self.fix}"


@dataclass(frozen=True)
class Trial:
    fault: Finding | None = None  # why the template cannot be used with this tokenizer
    expects_other_input: bool = False  # such as pictures, so the fault may be our plain chat's
    unstopped: str = ""  # the token that ends its turns, if generation does not stop there
    drops_system: bool = False


def folder_template(folder: Folder) -> tuple[str, str]:
    """The template that transformers would use, and the file that holds it."""
    file = "chat_template.jinja"
    if file in folder.names and file not in folder.damaged:
        return file, (folder.path / file).read_text(encoding="utf-8", errors="replace")
    for file in ("tokenizer_config.json", "chat_template.json"):
        template = folder.json.get(file, {}).get("chat_template")
        if isinstance(template, list):  # several, each with a name
            named = {str(table(t).get("name")): table(t).get("template") for t in template}
            template = named.get("default")
        if template:
            return file, str(template)
    return "chat_template.jinja", ""


def stop_ids(folder: Folder) -> tuple[str, list[int]]:
    """The ids at which `generate` stops, and their file. The tokenizer has no say in it."""
    file = "generation_config.json" if "generation_config.json" in folder.json else "config.json"
    ids = folder.json.get(file, {}).get("eos_token_id")
    if ids is None and file == "config.json":
        ids = folder.text_config.get("eos_token_id")
    return file, [n for n in (ids if isinstance(ids, list) else [ids]) if isinstance(n, int)]


def folder_facts(folder: Folder) -> ChatFacts:
    template_file, template = folder_template(folder)
    stops_file, ids = stop_ids(folder)
    control = tokenizer.added_tokens(folder)
    published = origin(folder.path / "config.json")
    return ChatFacts(
        name=published.repo if published else folder.path.absolute().name,
        template=template,
        template_file=template_file,
        bos=tokenizer.named_token(folder, "bos_token"),
        eos=tokenizer.named_token(folder, "eos_token"),
        stops={text for text, id_ in control.items() if id_ in ids},
        stops_file=stops_file,
        control=control,
        vocabulary=tokenizer.ordinary_tokens(folder) or None,
        fix=repair_fix(folder.path),
    )


def check_template(facts: ChatFacts) -> Iterator[Finding]:
    trial = try_template(facts)
    if trial.fault:
        yield trial.fault
    if ending := trial.unstopped:
        message = f"The chat template ends a turn with {ending} (id {facts.control[ending]}), but "
        message += "that is not a stop token. The model answers, and then goes on for ever."
        sure = ending == facts.eos or facts.named_for_chat
        message += "" if sure else " Unsure: a base model may merely carry a template."
        severity = "error" if sure else facts.unstopped_severity
        yield Finding(severity, facts.stops_file, message, facts.stop_fix(ending))
    if trial.drops_system:
        message = "The chat template drops a system prompt without an error."
        fix = "Put it at the start of the first question, as aidemo.ChatSession does."
        yield Finding("warning", facts.template_file, message, fix)


def try_template(facts: ChatFacts) -> Trial:
    if not facts.template:
        return Trial(_missing(facts))
    try:
        prompt = _render(facts, CHAT)
        if lost := sorted({m["role"] for m in CHAT if m["content"] not in prompt}):
            return _loses_text(facts, lost)
        # A template may refuse a system prompt, or insist that the user speaks last.
        with_system = _render(facts, [SYSTEM, *CHAT], may_refuse=True)
        last = _markers(facts, _render(facts, CHAT[:2], may_refuse=True).partition(REPLY)[2])
    except TemplateError as error:
        cause = error.__cause__ or error
        if type(cause) not in REFUSALS:
            message = f"The chat template is broken, or was cut short: {cause}"
            return Trial(Finding("error", facts.template_file, message, facts.fix))
        message = f"The chat template refuses a plain chat ({cause}), so it was not checked."
        return Trial(Finding("info", facts.template_file, message, ""), expects_other_input=True)
    between = _markers(facts, prompt.partition(REPLY)[2].partition(FOLLOW_UP)[0])
    if fault := _foreign(facts, between, last):
        return Trial(fault)
    # Some templates end only the final reply, and some let the next speaker's token do it.
    endings = [text for text in between + last[:1] if text in facts.control]
    unstopped = endings[0] if endings and not facts.stops & set(endings) else ""
    drops = bool(with_system) and any(m["content"] not in with_system for m in [SYSTEM, *CHAT])
    return Trial(unstopped=unstopped, drops_system=drops)


def _loses_text(facts: ChatFacts, roles: list[str]) -> Trial:
    message = f"The chat template leaves out text that the {' and the '.join(roles)} wrote."
    parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    prompt = _render(facts, parts, may_refuse=True)
    if any(m["content"] not in prompt for m in CHAT):
        return Trial(Finding("error", facts.template_file, message, facts.fix))
    message += " It reads only lists of parts, so plain text from a runtime is lost."
    fix = 'Give content as [{"type": "text", "text": ...}], as aidemo.ChatSession does.'
    return Trial(Finding("warning", facts.template_file, message, fix), expects_other_input=True)


def _render(facts: ChatFacts, messages: list[Any], may_refuse: bool = False) -> str:
    asks = messages[-1]["role"] == "user"
    tokens = {"bos_token": facts.bos, "eos_token": facts.eos}
    try:
        return render(facts.template, messages, add_generation_prompt=asks, **tokens)
    except TemplateError as error:
        if may_refuse and type(error.__cause__) in REFUSALS:
            return ""
        raise


def _markers(facts: ChatFacts, text: str) -> list[str]:
    control = {token for token in facts.control if token in text and len(token.strip()) > 2}
    return sorted(control | set(MARKER.findall(text)), key=lambda t: (text.index(t), -len(t)))


def _missing(facts: ChatFacts) -> Finding:
    message = "There is no chat template. Without one, a runtime refuses to chat or guesses."
    if turn_end := sorted(({facts.eos} | facts.stops) & set(TURN_ENDS)):
        message += f" It stops at {turn_end[0]}, so it is a chat model."
        return Finding("error", facts.template_file, message, facts.fix)
    message += " Unsure: that is right for a base model, which only continues text."
    severity: Severity = "warning" if facts.named_for_chat else "info"
    return Finding(severity, facts.template_file, message, f"If it is a chat model:\n{facts.fix}")


def _foreign(facts: ChatFacts, between: list[str], last: list[str]) -> Finding | None:
    if facts.vocabulary is None:
        return None
    known = [m for m in between + last[:1] if m in facts.control or m in facts.vocabulary]
    unknown = [marker for marker in between if marker not in known]
    evidence = f"The chat template writes {some(unknown)}, for which this tokenizer has no token"
    cause = "The template is another model's, so replies ramble or repeat the question."
    if unknown and not known:
        return Finding("error", facts.template_file, f"{evidence}. {cause}", facts.fix)
    # Healthy templates do spell roles out as plain text, so that alone proves nothing.
    opener = TURN_ENDS.get(facts.eos, "")
    if unknown and opener in facts.control and opener not in between:
        message = f"{evidence}, and never the tokenizer's own {opener}. Unsure: {cause}"
        return Finding("warning", facts.template_file, message, facts.fix)
    return None
