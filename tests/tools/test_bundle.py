import subprocess
import sys
import zipfile

import nbformat
import pytest

from tools import bundle, lessons


def test_solutions_can_be_left_out_of_both_editions(tmp_path):
    wheel = tmp_path / "aidemo-1.0-py3-none-any.whl"
    wheel.touch()
    for solutions in (True, False):
        bundle.copy_lessons(tmp_path, wheel, solutions)
        for source in [*lessons.find(), *lessons.find(edition="zh")]:
            copy = tmp_path / source.relative_to(lessons.ROOT)
            nbformat.validate(lessons.read(copy))
            found = {tag for cell in lessons.read(copy).cells for tag in lessons.tags(cell)}
            assert {"answer", "check"} <= found and ("solution" in found) == solutions
            assert "wrong_answer" not in copy.read_text(encoding="utf-8")


def test_bundling_needs_only_the_standard_library():
    subprocess.run(
        [sys.executable, "-S", "-c", "import tools.bundle"], cwd=lessons.ROOT, check=True
    )


@pytest.mark.slow
def test_the_bundle_holds_the_course_and_the_wheel_all_that_the_package_reads(tmp_path):
    def files(*patterns):
        found = (path for pattern in patterns for path in lessons.ROOT.glob(pattern))
        names = {path.relative_to(lessons.ROOT).as_posix() for path in found if path.is_file()}
        return {name for name in names if "__pycache__" not in name and "/." not in name}

    out = tmp_path / "course.zip"
    bundle.bundle(out)
    assert list(tmp_path.iterdir()) == [out]
    with zipfile.ZipFile(out) as archive:
        names = set(archive.namelist())
        (wheel,) = (name for name in names if name.endswith(".whl"))
        packed = zipfile.ZipFile(archive.open(wheel)).namelist()
    assert files("notebooks/**/*.ipynb", "data/**/*", "docs/*.md", "README*.md") <= names
    wanted = files("aidemo/**/*") | {f"aidemo/{name}" for name in files("data/**/*")}
    assert {name for name in packed if ".dist-info/" not in name} == wanted
