"""Every lesson on models other than the one that its stored outputs come from."""

import pytest

from tools import lessons
from tools.run import run_lesson

pytestmark = pytest.mark.rehearsal
VISION = lessons.find("images")[0]  # It has the same model under every preset.
OTHERS = [path for path in lessons.find() if path != VISION]
each_lesson = pytest.mark.parametrize("path", OTHERS, ids=lambda path: path.stem)
GRANITE = "ibm-granite/granite-4.0-350m"


def run(path, rehearsal, **settings):
    """The executed lesson is kept in build/rehearsed/, to be read."""
    result = run_lesson(path, lessons.ROOT / "build/rehearsed" / rehearsal / path.name, **settings)
    assert result.failure() == ""
    return result.model


@each_lesson
def test_granite_under_its_bare_name(path):
    assert run(path, "granite", preset="auto", model=GRANITE) in (GRANITE, f"{GRANITE}:Q8_0")


@each_lesson
def test_qwen_talking_nonsense(path, qwen_hub):
    if path.stem == "10_troubleshooting":  # Its patient is a Qwen only in the Chinese edition.
        path = lessons.chinese(path)
    assert run(path, "qwen", preset="qwen").startswith("Qwen/Qwen2.5")
