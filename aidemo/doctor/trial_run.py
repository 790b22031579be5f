"""`--run`: tries a model's tokenizer, its logits and a chat turn, and judges each as it goes."""

import gc
import pickle
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from aidemo.chat.engines.prompter import render
from aidemo.checks import chat_facts
from aidemo.checks.finding import BASE, NOT_RUN, Finding, Severity, label, quote, repair_fix
from aidemo.checks.gguf_header import CONVERT_AGAIN
from aidemo.checks.template import try_template
from aidemo.checks.weights import RANDOM, SAVE_AGAIN
from aidemo.compare.measure import log_softmax
from aidemo.doctor.patients import GgufPatient, Patient, TransformersPatient
from aidemo.files.atomic import building
from aidemo.runtime.child import StepError, progress_bar, run_step
from aidemo.wording import some

SENTENCES = ("The quick brown fox is 12 years old.", "今天天气很好")
# Model-written, and so plain that any working language model finds it easy.
TEXT = (
    "Water is found in rivers, lakes and seas. When the sun heats it, some of it turns into "
    "vapour and rises into the air. High in the sky the vapour cools and forms clouds. When the "
    "drops in a cloud become too heavy, they fall to the ground as rain or snow. The rain flows "
    "into the rivers, and the rivers carry it back to the sea."
)
# The first exchange sets an example, without which a talkative model may need pages to finish.
CHAT = [
    {"role": "user", "content": "What is the capital of Italy? Answer in one word."},
    {"role": "assistant", "content": "Rome."},
    {"role": "user", "content": "What is the capital of France? Answer in one word."},
]
REPLY_TOKENS = 128
# Small working models score under 50 on TEXT; blind guessing scores tens of thousands.
SANE_PERPLEXITY, NONSENSE_PERPLEXITY = 200, 1000
NOT_FINITE_FIX = "Go back to an earlier checkpoint, or download or convert the file again."


class TrialRun:
    """What a run has found so far. `faulty` says that the file checks found an error."""

    def __init__(self, path: Path, dtype: str | None, trust: bool, faulty: bool = False) -> None:
        self.path, self.absolute = path, path.absolute()  # the child works in another folder
        self.dtype, self.trust, self.faulty = dtype, trust, faulty
        self.name, self.facts = label(path), chat_facts(path)
        self.mend = repair_fix(path) if path.is_dir() else CONVERT_AGAIN
        self.stage = "starting"
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.unchecked = [NOT_RUN]
        self.perplexity: float | None = None

    def in_child(self) -> "TrialRun":
        """A broken model can crash its process, or use up the memory. Then it is not ours."""
        with tempfile.TemporaryDirectory() as scratch, progress_bar(f"Running {self.name}") as show:
            self.save(file := Path(scratch, "trial"))
            try:
                run_step(main, show, file=file)
            except (StepError, MemoryError) as error:
                trial = pickle.loads(file.read_bytes())
                trial.fail(f"The process died. {getattr(error, 'cause', error)}")
                return trial
            return pickle.loads(file.read_bytes())

    def save(self, file: Path) -> None:
        with building(file) as new:
            new.write_bytes(pickle.dumps(self))

    def add(self, severity: Severity, message: str, fix: str = "", file: str = "") -> None:
        self.findings.append(Finding(severity, file or self.name, message, fix))

    def fail(self, cause: str) -> None:
        cause = cause.replace(str(self.absolute), str(self.path))
        # A failure that follows from another finding is no second error.
        follows = self.stage.startswith("trying") or (self.faulty and self.stage == "loading")
        other_kind = "Unrecognized configuration class" in cause  # transformers has no type for it
        message = f"It failed while {self.stage}. {cause}"
        fix = "Mend any other finding first. Then check the libraries and memory:\naidemo doctor"
        self.add("info" if follows or other_kind else "error", message, fix)

    def stages(self) -> Iterator[str]:
        """Does the work, and yields the name of each stage before it begins."""
        yield "loading"
        patient = self.load(self.dtype)
        self.check_loading(patient)
        explained = bool(self.findings)
        yield "tokenizing"
        self.check_round_trips(patient)
        yield "scoring plain text"
        self.perplexity = perplexity = score(patient)
        self.unchecked = ["a chat turn."]
        bad_weights = some(patient.bad_weights())  # a short text does not use every weight
        if perplexity is None:
            evidence = f"The logits hold NaN or infinity ({patient.setting}). "
            evidence += 'Sampling then picks token 0, often "!", again and again.'
            if layer := patient.first_bad_layer(patient.encode(TEXT)):
                evidence += f" The first layer to produce them is {layer}."
        else:
            self.notes.append(f"Perplexity {perplexity:,.1f} on plain text ({patient.setting}).")
            if bad_weights:
                message = f"{bad_weights}: NaN or infinity, which our text did not reach."
                self.add("error", f"{message} Other text can give '!!!!'.", NOT_FINITE_FIX)
            yield "chatting"
            answered = self.chat(patient, sane=perplexity < SANE_PERPLEXITY)
            evidence = f"Perplexity on plain text is {perplexity:,.0f}; under 50 is usual."
            if perplexity < SANE_PERPLEXITY:
                return
            if answered:
                self.add("info", f"{evidence} Yet it answers well: it may read only chats.")
                return
        self.add_nonsense(evidence, bad_weights, explained)
        safer = [] if explained else patient.safer
        del patient
        yield from self.try_cures(evidence, safer)

    def load(self, dtype: str | None, cpu: bool = False) -> Patient:
        gc.collect()  # two copies of the model may not fit
        if self.absolute.is_dir():
            return TransformersPatient(self.absolute, dtype, self.trust, cpu)
        return GgufPatient(self.absolute, cpu)

    def check_loading(self, patient: Patient) -> None:
        if missing := some(patient.missing_weights):
            fix = f"{SAVE_AGAIN}\nIf the config is at fault:\n{self.mend}"
            self.add("error", f"These weights were not in the files: {missing}. {RANDOM}", fix)
        if unset := some(patient.unset_buffers):
            cause = "Results change from run to run: transformers 5 discards an unsaved buffer."
            fix = "Fill them in _init_weights, or use:\npip install 'transformers<5'"
            self.add("error", f"These buffers were never filled: {unset}. {cause}", fix)

    def check_round_trips(self, patient: Patient) -> None:
        for sentence in SENTENCES:
            back = patient.decode(patient.encode(sentence, first=False)).strip()
            evidence = f"The tokenizer turns {sentence!r} into {back[:80]!r}."
            if not sentence.isascii() and "unk" in back.lower():
                self.add("info", f"{evidence} It has no Chinese.", "Choose a model such as Qwen.")
            elif back != sentence:
                cause = "Unsure: tokenizer_class may override tokenizer.json with other rules."
                self.add("error", f"{evidence} {cause}", self.mend)

    def chat(self, patient: Patient, sane: bool) -> bool:
        """Whether it answers rightly and stops. A faulty template is tried too."""
        facts = self.facts
        if not facts.template or (tried := try_template(facts)).expects_other_input:
            return False
        # Not apply_chat_template, which sets no limit on a template that never ends.
        tokens = {"bos_token": facts.bos, "eos_token": facts.eos} | patient.special_tokens
        prompt = render(facts.template, CHAT, enable_thinking=False, **tokens)
        new = patient.generate(prompt, facts.bos, REPLY_TOKENS)
        reply, ended = patient.decode(new), len(new) < REPLY_TOKENS
        stop = "stopped" if ended else "did not stop"
        self.notes.append(f"Asked for the capital of France, it said {reply[:100]!r} and {stop}.")
        self.unchecked = []
        if sane and tried.unstopped and tried.unstopped in reply:
            message = f"The model ended its turn with {tried.unstopped} and ran on."
            self.add("error", message, facts.stop_fix(tried.unstopped), facts.stops_file)
        elif sane and not ended:
            self.add_unended(prompt, reply, tried.unstopped)
        return ended and "Paris" in reply

    def add_unended(self, prompt: str, reply: str, ending: str) -> None:
        facts, words = self.facts, reply.split()
        cause = "Unsure: it was trained with another template, or without an end-of-turn token."
        fix = f"A repetition penalty (repeat_penalty=1.1) only eases it. Try:\n{facts.fix}"
        severity: Severity = "warning"
        if ending:
            cause = f"It never wrote {ending}. Unsure: it may be a base model."
            fix = f"To chat, use its instruct version, or train it on texts that end with {ending}."
            severity = facts.unstopped_severity
        elif re.search(r"think|<\|channel\|>", prompt[-40:] + reply[:40], re.IGNORECASE):
            severity, cause, fix = "info", "It was still thinking.", ""
        elif len(set(words)) <= len(words) / 3:
            severity, cause = "error", f"It repeats itself. {cause}"
        message = f"The reply did not end within {REPLY_TOKENS} tokens. {cause}"
        self.add(severity, message, fix, facts.template_file)

    def add_nonsense(self, evidence: str, bad_weights: str, explained: bool) -> None:
        cause = "Unsure: damaged or wrongly unpacked weights, or a foreign tokenizer or config."
        fix = f"aidemo doctor {quote(self.path)} --run --base {BASE}"
        if bad_weights:
            guess = "Unsure: training diverged, a conversion overflowed, or the file was corrupted."
            cause, fix = f"The weights are not finite: {bad_weights}. {guess}", NOT_FINITE_FIX
        elif explained:
            cause, fix = "The weights or buffers named above explain it.", "Mend those first."
        mild = self.perplexity and self.perplexity < NONSENSE_PERPLEXITY
        self.add("warning" if mild else "error", f"{evidence} {cause}", fix)

    def try_cures(self, evidence: str, safer: list[str]) -> Iterator[str]:
        """A cure replaces the guess in the last finding, which stands if the retry crashes."""
        for setting in safer:
            yield f"trying {setting}"
            perplexity = score(self.load("float32", cpu=setting == "the CPU"))
            if perplexity and perplexity < SANE_PERPLEXITY:
                cause = "float32 cures it, so a value is too large for 16 bits: "
                cause += "float16 ends at 65,504."
                option = 'dtype="float32")  # or "bfloat16", which has its range'
                if setting == "the CPU":
                    cause = "The CPU cures it, so the GPU's kernels or driver are at fault."
                    option = 'device_map="cpu")' if self.absolute.is_dir() else "n_gpu_layers=0)"
                fix = f"aidemo.load({str(self.path)!r}, {option}"
                self.add(self.findings.pop().severity, f"{evidence} {cause}", fix)
                return
            self.notes.append(f"It is no better with {setting}.")


def main(file: str) -> None:
    """The child process. It saves before each stage, so the parent learns where a crash came."""
    trial = pickle.loads(Path(file).read_bytes())
    try:
        for stage in trial.stages():
            trial.stage = stage
            trial.save(Path(file))
    except Exception as error:
        trial.fail(f"{type(error).__name__}: {' '.join(str(error).split())[:600]}")
    trial.save(Path(file))


def score(patient: Patient) -> float | None:
    """The perplexity of the plain text, or None if the logits are not numbers."""
    ids = patient.encode(TEXT)
    logits = patient.logits.read(ids, keep=len(ids))[:-1]
    # Some models forbid a token with minus infinity. NaN and plus infinity both reach the maximum.
    if not np.isfinite(logits.max(axis=1)).all():
        return None
    losses = [-log_softmax(row)[token] for row, token in zip(logits, ids[1:], strict=True)]
    return float(np.exp(min(np.mean(losses), 50)))
