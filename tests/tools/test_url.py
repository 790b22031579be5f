import subprocess

import pytest

from tests.tools.notebooks import edit, write_lesson
from tools import lessons, translate
from tools.setup_cell import BOOTSTRAP
from tools.url import write_address


@pytest.fixture
def pair(course):
    path = write_lesson(course / "00_a.ipynb", setup=f"{BOOTSTRAP}\nlesson = aidemo.setup()")
    translate.translate(path)
    edit(lessons.chinese(path), "title", "# 一课")
    translate.translate(path, confirmed=True)
    return path, lessons.chinese(path)


@pytest.mark.parametrize(
    "url", ["https://github.com/li/llm", " https://github.com/li/llm.git/", "git@github.com:li/llm"]
)
def test_each_edition_gets_the_source_and_badges_that_open_itself(pair, url):
    write_address("https://github.com/old/name", "main")
    write_address(url, "v2")
    english, chinese = map(lessons.read, pair)
    assert translate.drift(english, chinese) == []
    for notebook, folder in ((english, "notebooks"), (chinese, "notebooks/zh")):
        _, launch, _, setup = (cell.source for cell in notebook.cells)
        location = f"li/llm/blob/v2/{folder}/00_a.ipynb)"
        assert f"(https://colab.research.google.com/github/{location}" in launch
        assert f"/kernels/welcome?src=https://github.com/{location}" in launch
        assert 'SOURCE = "git+https://github.com/li/llm@v2"' in setup.replace(".git@", "@")
        assert setup.endswith("lesson = aidemo.setup()")


@pytest.mark.parametrize(
    "remote", ["https://li:token@github.com/li/llm.git", "ssh://git@github.com:22/li/llm"]
)
def test_the_address_defaults_to_the_clones_remote(pair, tmp_path, monkeypatch, remote):
    monkeypatch.setattr(lessons, "ROOT", tmp_path)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match="no remote"):
        write_address("", "main")
    subprocess.run(["git", "remote", "add", "origin", remote], cwd=tmp_path, check=True)
    assert 'SOURCE = "git+https://github.com/li/llm' in write_address("", "main")


def test_another_host_gets_no_badges_and_none_undoes_everything(pair):
    before = [path.read_bytes() for path in pair]
    write_address("https://github.com/li/llm", "main")
    assert "no badges" in write_address("https://gitee.com/li/llm", "main")
    assert (
        "colab-badge" not in pair[0].read_text() and "gitee.com/li/llm@main" in pair[0].read_text()
    )
    write_address("none", "main")
    assert [path.read_bytes() for path in pair] == before


@pytest.mark.parametrize(
    ("url", "branch"),
    [
        ("li/llm", "main"),
        ("https://li:token@github.com/li/llm", "main"),
        ("https://github.com/li/llm/tree/main", "main"),
        ('https://example.org/a"+b', "main"),
        ("https://github.com/li/llm", 'ma"in'),
    ],
)
def test_a_bad_address_changes_nothing(pair, url, branch):
    before = pair[0].read_bytes()
    with pytest.raises(ValueError):
        write_address(url, branch)
    assert pair[0].read_bytes() == before
