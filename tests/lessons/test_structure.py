"""What every lesson has in common, and what its stored outputs may hold."""

import re

import nbformat
import pytest

from tools import lessons, outputs, translate, url

ENGLISH = lessons.find()
each_lesson = pytest.mark.parametrize("path", ENGLISH, ids=lambda path: path.stem)
LOCAL_PATH = re.compile(r"(?<![a-z.~])/(home|Users|tmp|work|root(?!/autodl-))/\S*|\$TMPDIR|\.venv/")


def test_lessons_are_numbered_without_a_gap_in_both_editions():
    assert [int(path.name[:2]) for path in ENGLISH] == list(range(16))
    assert [path.name for path in lessons.find(edition="zh")] == [path.name for path in ENGLISH]


@each_lesson
def test_it_opens_with_title_parameters_and_setup(path):
    notebook = lessons.read(path)
    nbformat.validate(notebook)
    assert notebook.cells[0].id == "title" and notebook.cells[0].source.startswith("# ")
    parameters, setup = lessons.code_cells(notebook)[:2]
    assert [cell for cell in notebook.cells if "parameters" in lessons.tags(cell)] == [parameters]
    for default in ('PRESET = "auto"', 'MODEL = ""', 'LANG = "en"'):
        assert default in parameters.source
    assert setup.id == "setup" and "aidemo.setup(" in setup.source
    source = "".join(re.findall(r'^SOURCE = "(.*)"', setup.source, re.MULTILINE))
    assert url.with_source(setup.source, source) == setup.source, "run: make url URL=none"


@each_lesson
def test_it_ends_with_a_link_to_the_next_lesson(path):
    ending = "".join(cell.source for cell in lessons.prose_cells(lessons.read(path))[-3:])
    for following in ENGLISH[ENGLISH.index(path) + 1 :][:1]:
        assert f"]({following.name})" in ending


@each_lesson
def test_it_has_whole_exercises(path):
    cells = lessons.read(path).cells
    answers = [index for index, cell in enumerate(cells) if "answer" in lessons.tags(cell)]
    assert len(answers) >= 2
    for index in answers:
        task, answer, check, solution = cells[index - 1 : index + 3]
        assert task.cell_type == "markdown"
        assert "raise NotImplementedError" in answer.source and answer.metadata.get("wrong_answer")
        assert "check" in lessons.tags(check) and translate.HAN.search(check.source)
        assert "solution" in lessons.tags(solution) and "<details>" in solution.source


@each_lesson
def test_stored_outputs_are_whole_short_and_clean(path):
    notebook = lessons.read(path)
    for cell in lessons.code_cells(notebook):
        assert cell.outputs or "check" not in lessons.tags(cell), f"{cell.id} was never run"
        assert all(output.output_type != "error" for output in cell.outputs), cell.id
        assert len(cell.outputs) <= 12, f"{cell.id} is in fragments"
        for output in cell.outputs:
            data = output.get("data", {"text/plain": output.get("text")})
            assert len(data.get("text/plain", "")) < 6000, f"{cell.id} is a flood"
            text = "\n".join(data[kind] for kind in data if kind.startswith("text/"))
            assert not LOCAL_PATH.search(text), cell.id
    outputs.clean(notebook)
    assert notebook == lessons.read(path), "run: make refresh"
    assert path.stat().st_size < 500_000


@each_lesson
def test_the_chinese_edition_is_in_step(path):
    chinese = lessons.read(lessons.chinese(path))
    assert translate.drift(lessons.read(path), chinese) == [], "run: make translate"
    title = chinese.cells[0].source
    assert "模型" in title and "英文" in title, "say who wrote it, and where outputs come from"
