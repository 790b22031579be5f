"""The child process of `--run`: it writes down what a model does, for `verdict` to judge."""

import gc
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from aidemo.chat.engines.prompter import render
from aidemo.checks.template import try_template
from aidemo.compare.measure import log_softmax
from aidemo.doctor.against_base import chat_facts
from aidemo.doctor.patients import GgufPatient, Patient, TransformersPatient
from aidemo.doctor.verdict import CHAT, REPLY_TOKENS, SANE_PERPLEXITY, SENTENCES, Observed
from aidemo.files.atomic import building

# Model-written, and so plain that any working language model finds it easy.
TEXT = (
    "Water is found in rivers, lakes and seas. When the sun heats it, some of it turns into "
    "vapour and rises into the air. High in the sky the vapour cools and forms clouds. When the "
    "drops in a cloud become too heavy, they fall to the ground as rain or snow. The rain flows "
    "into the rivers, and the rivers carry it back to the sea."
)


def main(path: str, out: str, dtype: str | None, trust: bool) -> None:
    """Save before each stage, so that the parent learns where a crash happened."""
    for seen in observe(Path(path), dtype, trust):
        with building(Path(out)) as file:
            file.write_text(json.dumps(asdict(seen)), encoding="utf-8")


def observe(path: Path, dtype: str | None = None, trust: bool = False) -> Iterator[Observed]:
    """Yield all that is known so far, before each stage and once more at the end."""
    seen = Observed()
    try:
        for stage in _stages(seen, path, dtype, trust):
            seen.stage = stage
            yield seen
    except Exception as error:
        seen.error = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
    yield seen


def _stages(seen: Observed, path: Path, dtype: str | None, trust: bool) -> Iterator[str]:
    yield "loading"
    patient = _open(path, dtype, trust, cpu=False)
    seen.setting = patient.setting
    seen.missing_weights, seen.unset_buffers = patient.missing_weights, patient.unset_buffers
    yield "tokenizing"
    for language, sentence in SENTENCES.items():
        seen.round_trips[language] = patient.decode(patient.encode(sentence, first=False)).strip()
    yield "scoring plain text"
    seen.perplexity = score(patient)
    seen.finite = seen.perplexity is not None
    seen.bad_weights = patient.bad_weights()  # a short text does not use every weight
    facts = chat_facts(path)
    if not seen.finite:
        seen.first_bad_layer = patient.first_bad_layer(patient.encode(TEXT))
    elif facts and facts.template and not try_template(facts).expects_other_input:
        yield "chatting"  # with a faulty template too
        # Not apply_chat_template, which sets no limit on a template that never ends.
        tokens = {"bos_token": facts.bos, "eos_token": facts.eos} | patient.special_tokens
        seen.prompt = render(facts.template, CHAT, enable_thinking=False, **tokens)
        new = patient.generate(seen.prompt, facts.bos, REPLY_TOKENS)
        seen.reply, seen.ended = patient.decode(new), len(new) < REPLY_TOKENS
    if seen.nonsense and not seen.explained:
        safer = {"float32": patient.can_widen, "the CPU": patient.logits.on_gpu}
        del patient
        for setting, applies in safer.items():
            if applies and not any(seen.cures.values()):
                yield f"trying {setting}"
                perplexity = score(_open(path, "float32", trust, cpu=setting == "the CPU"))
                seen.cures[setting] = perplexity is not None and perplexity < SANE_PERPLEXITY


def _open(path: Path, dtype: str | None, trust: bool, cpu: bool) -> Patient:
    gc.collect()  # two copies of the model may not fit
    return TransformersPatient(path, dtype, trust, cpu) if path.is_dir() else GgufPatient(path, cpu)


def score(patient: Patient) -> float | None:
    """The perplexity of the plain text, or None if the logits are not numbers."""
    ids = patient.encode(TEXT)
    logits = patient.logits.read(ids, keep=len(ids))[:-1]
    # Some models forbid a token with minus infinity. NaN and plus infinity both reach the maximum.
    if not np.isfinite(logits.max(axis=1)).all():
        return None
    losses = [-log_softmax(row)[token] for row, token in zip(logits, ids[1:], strict=True)]
    return float(np.exp(min(np.mean(losses), 50)))
