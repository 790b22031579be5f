import pytest
from nbformat.v4 import new_markdown_cell

from tests.tools.notebooks import edit, write_lesson
from tools import lessons
from tools.translate import drift, translate


def problems(path):
    return "\n".join(drift(lessons.read(path), lessons.read(lessons.chinese(path))))


@pytest.fixture
def path(course):
    """A lesson whose translation is confirmed."""
    path = write_lesson(course / "00_a.ipynb", work="print(1)")
    assert "not translated" in translate(path, confirmed=True)[0], "a copy is no translation"
    edit(lessons.chinese(path), "title", "# 一课")
    assert translate(path, confirmed=True) == []
    return path


def test_only_the_language_parameter_differs(path):
    sources = [cell.source for cell in lessons.read(lessons.chinese(path)).cells]
    parameters = lessons.read(path).cells[1].source
    assert sources == ["# 一课", parameters.replace('"en"', '"zh"'), "print(1)"]
    assert 'LANG = "zh"' in sources[1]


def test_changed_code_is_noticed_and_copied(path):
    edit(path, "work", "print(2)")
    assert "work: its code or outputs differ" in problems(path)
    assert translate(path) == []
    assert lessons.read(lessons.chinese(path)).cells[2].source == "print(2)"


def test_changed_prose_stays_a_problem_until_it_is_confirmed(path):
    edit(path, "title", "# A better lesson")
    assert "English changed" in translate(path)[0]
    assert translate(path, confirmed=True) == []


def test_new_prose_is_missing_and_a_solutions_code_is_written_once(path):
    notebook = lessons.read(path)
    solution = "Solution\n```python\nx = 1\n```"
    notebook.cells.append(new_markdown_cell(solution, id="s", metadata={"tags": ["solution"]}))
    lessons.write(notebook, path)
    assert "cell s is missing" in problems(path)
    translate(path)
    edit(lessons.chinese(path), "s", "答案\n```python\nx = 0\n```")
    assert translate(path, confirmed=True) == []
    assert lessons.read(lessons.chinese(path)).cells[-1].source == "答案\n```python\nx = 1\n```"


def test_a_removed_cell_is_noticed(path):
    write_lesson(path)
    assert "extra cells" in problems(path)


def test_a_notebook_saved_on_windows_is_the_same_notebook(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert problems(path) == ""
