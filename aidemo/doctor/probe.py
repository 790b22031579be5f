"""Runs a model and writes down what happens. It judges nothing: `verdict` does that.

This is the child process of `aidemo doctor --run`.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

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


def main(path: str, out: str, dtype: str | None, trust_remote_code: bool) -> None:
    """Save before each stage, so that the parent learns where a crash happened."""
    for seen in observe(Path(path), dtype, trust_remote_code):
        with building(Path(out)) as file:
            file.write_text(json.dumps(asdict(seen)), encoding="utf-8")


def observe(
    path: Path, dtype: str | None = None, trust_remote_code: bool = False
) -> Iterator[Observed]:
    """Yield all that is known so far, before each stage and once more at the end."""
    seen = Observed()
    patient = TransformersPatient(path, trust_remote_code) if path.is_dir() else GgufPatient(path)
    try:
        for stage in _stages(patient, dtype, seen):
            seen.stage = stage
            yield seen
    except Exception as error:
        # `load` wraps an error in the file checks' findings, which the report has already.
        cause = error.__cause__ if " cannot be loaded.\n" in str(error) else error
        seen.error = f"{type(cause).__name__}: {' '.join(str(cause).split())[:600]}"
    yield seen


def _stages(patient: Patient, dtype: str | None, seen: Observed) -> Iterator[str]:
    yield "loading"
    patient.open(dtype)
    seen.setting = patient.setting
    seen.missing_weights, seen.unset_buffers = patient.missing_weights, patient.unset_buffers
    yield "tokenizing"
    for language, sentence in SENTENCES.items():
        seen.round_trips[language] = patient.decode(patient.encode(sentence, first=False)).strip()
    yield "scoring plain text"
    seen.perplexity = score(patient)
    seen.finite = seen.perplexity is not None
    seen.bad_weights = patient.bad_weights()  # a short text does not use every weight
    if seen.perplexity is None:
        seen.first_bad_layer = patient.first_bad_layer(patient.encode(TEXT))
    else:
        yield "chatting"
        seen.prompt, seen.reply, seen.ended = patient.answer(CHAT, REPLY_TOKENS)
    if not _sane(seen.perplexity) and not seen.explained:
        for setting, options in patient.safer_settings():
            yield f"trying {setting}"
            patient.open(**options)
            seen.cures[setting] = _sane(score(patient))
            if seen.cures[setting]:
                break


def _sane(perplexity: float | None) -> bool:
    return perplexity is not None and perplexity < SANE_PERPLEXITY


def score(patient: Patient) -> float | None:
    """The perplexity of the plain text, or None if the logits are not numbers."""
    ids = patient.encode(TEXT)
    logits = patient.logits(ids)[:-1]
    # Some models forbid a token with minus infinity. NaN and plus infinity both reach the maximum.
    best = logits.max(axis=1, keepdims=True)
    if not np.isfinite(best).all():
        return None
    logits = logits - best
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), ids[1:]]
    return float(np.exp(min(float(losses.mean()), 50)))
