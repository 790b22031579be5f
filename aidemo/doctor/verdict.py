"""Turns what was observed in a run into findings. Nothing here loads a model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from aidemo.checks import Finding
from aidemo.checks.finding import BASE, Severity, quote, repair_fix
from aidemo.checks.gguf_header import CONVERT_AGAIN
from aidemo.checks.template import ChatFacts, try_template
from aidemo.checks.weights import RANDOM, SAVE_AGAIN
from aidemo.wording import some

SENTENCES = {"English": "The quick brown fox is 12 years old.", "Chinese": "今天天气很好"}
# The first exchange sets an example, without which a talkative model may need pages to finish.
CHAT = [
    {"role": "user", "content": "What is the capital of Italy? Answer in one word."},
    {"role": "assistant", "content": "Rome."},
    {"role": "user", "content": "What is the capital of France? Answer in one word."},
]
ANSWER, REPLY_TOKENS = "Paris", 128
# Small working models score under 50 on the probe's text; blind guessing scores tens of thousands.
SANE_PERPLEXITY, NONSENSE_PERPLEXITY = 200, 1000
NOT_A_LANGUAGE_MODEL = "Not run: the config does not describe a model that continues text."
NOT_FINITE_FIX = "Go back to an earlier checkpoint, or download or convert the file again."


@dataclass
class Observed:
    stage: str = "starting"  # the last one that began
    error: str = ""  # what ended that stage
    setting: str = ""  # engine, precision and device
    missing_weights: list[str] = field(default_factory=list)
    unset_buffers: list[str] = field(default_factory=list)
    round_trips: dict[str, str] = field(default_factory=dict)  # what came back, by language
    finite: bool = True
    perplexity: float | None = None
    first_bad_layer: str = ""
    bad_weights: list[str] = field(default_factory=list)
    cures: dict[str, bool] = field(default_factory=dict)  # whether a safer setting worked
    prompt: str = ""
    reply: str | None = None  # None if there is no template to chat with
    ended: bool = False

    @property
    def nonsense(self) -> bool:
        return not self.finite or (self.perplexity or 0) >= SANE_PERPLEXITY

    @property
    def answered(self) -> bool:
        return self.ended and ANSWER in (self.reply or "")

    @property
    def explained(self) -> bool:
        """Whether there is no point in trying another precision or device."""
        return bool(self.missing_weights or self.unset_buffers) or self.answered


def notes(seen: Observed) -> list[str]:
    lines = []
    if seen.perplexity:
        lines.append(f"Perplexity {seen.perplexity:,.1f} on plain text ({seen.setting}).")
    if seen.reply is not None:
        ending = "and stopped" if seen.ended else "and did not stop"
        lines.append(f"Asked for the capital of France, it said {seen.reply[:100]!r} {ending}.")
    return lines


def judge(seen: Observed, path: Path, facts: ChatFacts | None) -> Iterator[Finding]:
    file = path.absolute().name
    mend = repair_fix(path) if path.is_dir() else CONVERT_AGAIN
    if "Unrecognized configuration class" in seen.error:  # transformers has no type for this
        yield Finding("info", "config.json", NOT_A_LANGUAGE_MODEL, "")
    elif seen.error:
        severity: Severity = "info" if seen.stage.startswith("trying") else "error"
        fix = "Mend any other finding first. Then check the libraries and memory:\naidemo doctor"
        yield Finding(severity, file, f"It failed while {seen.stage}. {seen.error}", fix)
    if seen.missing_weights:
        message = f"These weights were not in the files: {some(seen.missing_weights)}. {RANDOM}"
        yield Finding("error", file, message, f"{SAVE_AGAIN}\nIf the config is at fault:\n{mend}")
    if seen.unset_buffers:
        message = f"These buffers were never filled: {some(seen.unset_buffers)}. Results change "
        message += "from run to run: unlike version 4, transformers 5 discards an unsaved buffer."
        fix = "Fill them in _init_weights, or in a new environment:\npip install 'transformers<5'"
        yield Finding("error", file, message, fix)
    for language, back in seen.round_trips.items():
        message = f"The tokenizer turns {SENTENCES[language]!r} into {back[:80]!r}. "
        if language == "Chinese" and "unk" in back.lower():
            message += "Its vocabulary has no Chinese."
            yield Finding("info", file, message, "For Chinese, choose a model such as Qwen.")
        elif back != SENTENCES[language]:
            message += "Unsure: tokenizer_class may override tokenizer.json with other rules."
            yield Finding("error", file, message, mend)
    if seen.nonsense:
        yield _nonsense(seen, path)
    elif seen.reply is not None and facts:
        yield from _chat(seen, facts)
    if seen.finite and seen.bad_weights:
        message = f"{some(seen.bad_weights)}: NaN or infinity, which our text did not reach."
        yield Finding("error", file, f"{message} Other text can give '!!!!'.", NOT_FINITE_FIX)


def _nonsense(seen: Observed, path: Path) -> Finding:
    file = path.absolute().name
    cause, fix = _cause(seen, path)
    if seen.perplexity is None:
        evidence = f"The logits hold NaN or infinity ({seen.setting}). "
        evidence += 'Sampling then picks token 0, often "!", again and again.'
        if seen.first_bad_layer:
            evidence += f" The first layer to produce them is {seen.first_bad_layer}."
        return Finding("error", file, f"{evidence} {cause}", fix)
    evidence = f"Perplexity on plain text is {seen.perplexity:,.0f}; under 50 is usual."
    if seen.answered:
        cause = "Yet it answers well: some chat models read only their own format."
        return Finding("info", file, f"{evidence} {cause}", "")
    severity: Severity = "warning" if seen.perplexity < NONSENSE_PERPLEXITY else "error"
    return Finding(severity, file, f"{evidence} {cause}", fix)


def _cause(seen: Observed, path: Path) -> tuple[str, str]:
    if seen.cures.get("float32"):
        fix = f'aidemo.load({str(path)!r}, dtype="float32")  # or "bfloat16", which has its range'
        return "float32 cures it, so a value is too large for 16 bits: float16 ends at 65,504.", fix
    if seen.cures.get("the CPU"):
        option = 'device_map="cpu"' if path.is_dir() else "n_gpu_layers=0"
        cause = "The CPU cures it, so the files are sound and the GPU's kernels or driver are not."
        return cause, f"aidemo.load({str(path)!r}, {option})  # and report it to the device's maker"
    if seen.bad_weights:
        guess = "Unsure: training diverged, a conversion overflowed, or the file was corrupted."
        return f"The weights are not finite: {some(seen.bad_weights)}. {guess}", NOT_FINITE_FIX
    if seen.explained:
        return "The weights or buffers named above explain it.", "Mend those first."
    tried = f"It is no better with {' or '.join(seen.cures)}. " if seen.cures else ""
    guess = "Unsure: damaged or wrongly unpacked weights, or another model's tokenizer or config."
    return tried + guess, f"aidemo doctor {quote(path)} --run --base {BASE}"


def _chat(seen: Observed, facts: ChatFacts) -> Iterator[Finding]:
    reply = seen.reply or ""
    ending = try_template(facts).unstopped
    unended = f"The reply did not end within {REPLY_TOKENS} tokens."
    if ending and ending in reply:
        message = f"The model ended its turn with {ending} and ran on: that is not a stop token."
        fix = f"Add {facts.control[ending]} to eos_token_id, or run:\n{facts.fix}"
        yield Finding("error", facts.stops_file, message, fix)
    elif seen.ended:
        return
    elif ending:
        message = f"{unended} It never wrote {ending}. Unsure: it may be a base model."
        fix = f"To chat, use its instruct version, or train it on texts that end with {ending}."
        yield Finding(facts.unstopped_severity, facts.template_file, message, fix)
    elif re.search(r"think|<\|channel\|>", seen.prompt[-40:] + reply[:40], re.IGNORECASE):
        yield Finding("info", facts.template_file, f"{unended} It was still thinking.", "")
    else:
        words = reply.split()
        loops = len(set(words)) <= len(words) / 3
        message = f"{unended} It repeats itself." if loops else unended
        message += " Unsure: it was trained with another template, or without an end-of-turn token."
        fix = f"A repetition penalty (repeat_penalty=1.1) only eases it. Try:\n{facts.fix}"
        yield Finding("error" if loops else "warning", facts.template_file, message, fix)


def against_base(seen: Observed, base: Observed, path: Path) -> Iterator[Finding]:
    file = path.absolute().name
    if not base.perplexity:
        message = f"The base could not be scored. {base.error or 'Its logits are not finite.'}"
        yield Finding("info", file, message, f"aidemo doctor {BASE} --run")
    # Quantizing to 4 bits adds a tenth to a half, and fine-tuning seldom doubles it.
    elif seen.perplexity and seen.perplexity > 3 * base.perplexity:
        message = f"Perplexity is {seen.perplexity:,.1f}, and the base's {base.perplexity:,.1f}. "
        message += "Unsure: too few bits or too high a learning rate may have harmed it."
        yield Finding("warning", file, message, f"aidemo compare {BASE} {quote(path)}")
