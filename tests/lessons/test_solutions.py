"""Each exercise's check tells its solution from its blank and from a plausible wrong answer."""

import re

import matplotlib
import pytest

import aidemo
from aidemo.course.exercises import exercise
from tools import lessons

matplotlib.use("agg")
EXERCISES = [
    pytest.param(cells, index, id=f"{path.stem}-{cell.id}")
    for path in lessons.find()
    for cells in [lessons.read(path).cells]
    for index, cell in enumerate(cells)
    if "answer" in lessons.tags(cell)
]


@pytest.fixture(scope="module")
def lesson():
    return aidemo.setup(preset=lessons.STORED_PRESET)


@pytest.mark.parametrize(("cells", "index"), EXERCISES)
def test_only_the_solution_passes(cells, index, lesson, llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer, check, solution = cells[index : index + 3]
    namespace = {"aidemo": aidemo, "exercise": exercise, "lesson": lesson, "llm": llm}
    if 'role="vision"' in next(cell.source for cell in cells if cell.id == "setup"):
        namespace["lesson"] = aidemo.setup(role="vision")
    for cell in cells[:index]:
        if "definitions" in lessons.tags(cell):
            exec(cell.source, namespace)

    def verdict(source):
        exec(source, namespace)
        exec(check.source, namespace)
        return namespace[re.findall(r"^def (\w+)\(\)", check.source, re.MULTILINE)[-1]]

    assert verdict(answer.source) == "unanswered"
    assert verdict(answer.metadata.wrong_answer) == "not yet"
    assert verdict("\n".join(lessons.PYTHON_BLOCK.findall(solution.source))) == "passed"
