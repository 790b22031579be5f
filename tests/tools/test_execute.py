import json
import subprocess
import sys

import pytest

from tests.tools.notebooks import edit, write_lesson
from tools import execute, lessons, refresh
from tools.run import run_lesson

NOISY = """
import os, sys
from tqdm import tqdm
for word in tqdm(["one ", "two "]):
    print(word, end="", flush=True)
print(os.path.expanduser("~/model.gguf"))
"""


def test_a_failure_is_named_and_the_other_lessons_still_run(course, tmp_path, monkeypatch, capsys):
    other_kernel = tmp_path / "kernels" / "python3" / "kernel.json"
    other_kernel.parent.mkdir(parents=True)
    other_kernel.write_text('{"argv": ["false"], "display_name": "Other", "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    links = "[next](01_good.ipynb) [docs](../docs/chat.md#top)"
    write_lesson(course / "00_bad.ipynb", links, broken='raise ValueError("no <b>luck</b>")')
    big = f"import sys, time; assert (PRESET, sys.prefix) == ('qwen', {sys.prefix!r})"
    write_lesson(course / "01_good.ipynb", big=f"{big}; held = b'x' * 200_000_000; time.sleep(1)")
    write_lesson(course / "02_dies.ipynb", crash="import os; os._exit(1)")
    write_lesson(course / "03_quits.ipynb", leave="raise SystemExit", never="1")
    (course / "04_damaged.ipynb").write_text("{")

    assert execute.main(["--preset", "qwen"]) == 1

    shown = capsys.readouterr().out
    assert "00_bad, cell broken: ValueError: no <b>luck</b>" in shown
    assert "02_dies, cell crash: DeadKernelError" in shown
    assert "03_quits, cell leave" in shown and "04_damaged, " in shown
    assert shown.splitlines()[-1].startswith("1 passed, 4 failed")
    folder = tmp_path / "executed" / "en"
    good = json.loads((folder / "results.json").read_text())[1]
    assert not good["error"] and good["peak_bytes"] > 200_000_000
    index, page = (folder / "index.html").read_text(), (folder / "00_bad.html").read_text("utf-8")
    assert 'href="01_good.html"' in index and "<b>" not in index
    assert 'href="01_good.html"' in page and (folder / "01_good.html").exists()
    assert 'href="../../docs/chat.md#top"' in page
    dead, passed = ((folder / f"{name}.html").read_text("utf-8") for name in ("02_dies", "01_good"))
    assert dead.count("FAILED") == 2 and "FAILED" not in passed


def test_refresh_stores_clean_outputs_that_validate_then_holds_the_code_to(course):
    path = write_lesson(course / "00_noisy.ipynb", noisy=NOISY, total="1 + 1")
    assert refresh.main([]) == 0
    for stored in (path, lessons.chinese(path)):
        noisy = lessons.read(stored).cells[2]
        assert [output.text for output in noisy.outputs] == ["one two ~/model.gguf\n"]
        assert list(noisy.metadata) == ["tags"]

    edit(path, "total", "1 + 2")
    code = "import sys, tools.validate as v; v.validate(sys.argv[1:])"
    shown = subprocess.check_output([sys.executable, "-c", code, path], cwd=lessons.ROOT, text=True)
    assert "1 failed, 2 passed" in shown and "Cell 2: Cell outputs differ" in shown

    before = path.read_bytes()
    assert refresh.main(["--last-run"]) == 1, "that run was of other code"
    assert path.read_bytes() == before
    edit(path, "total", "1 + 1")
    assert refresh.main(["--last-run"]) == 0
    results = execute.EXECUTED / "en" / "results.json"
    results.write_text(results.read_text().replace("SmolLM2", "Other"))
    assert refresh.main(["--last-run"]) == 1, "that run was of another model"


def test_after_ctrl_c_no_row_or_page_is_left_from_an_earlier_pass(course, tmp_path, monkeypatch):
    paths = [write_lesson(course / name, last="1") for name in ("00_a.ipynb", "01_b.ipynb")]
    execute.execute(paths, tmp_path, "smol")
    edit(paths[0], "last", "1 / 0")

    def run_or_interrupt(path, *arguments):
        if path == paths[1]:
            raise KeyboardInterrupt
        return run_lesson(path, *arguments)

    monkeypatch.setattr(execute, "run_lesson", run_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        execute.execute(paths, tmp_path, "smol")
    index = (tmp_path / "index.html").read_text()
    assert index.count("FAIL") == 2 and "01_b.html" not in index
    assert "ZeroDivisionError" in (tmp_path / "00_a.html").read_text("utf-8")


def test_lessons_are_chosen_by_number_or_name(course):
    third, fourth = (write_lesson(course / name) for name in ("03_a_b.ipynb", "04_c.ipynb"))
    assert lessons.find("3") == lessons.find("a_b") == lessons.find(str(third)) == [third]
    assert lessons.find("04, 03") == lessons.find() == [third, fourth]
    with pytest.raises(SystemExit, match="No lesson is called 5. There are: 03_a_b, 04_c"):
        lessons.find("5")
