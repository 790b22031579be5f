"""Builds the zip that learners upload: the wheel, both editions of the lessons, data and docs.

Each lesson in it also holds the wheel, so that it works when it is uploaded alone. Only pip and
the standard library are used, so that no environment has to be set up first.
"""

import argparse
import base64
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools.setup_cell import PACKED, own_lines

ROOT = Path(__file__).parents[1]
BUNDLE = ROOT / "dist" / "aidemo-course.zip"
# How Colab, Kaggle and JupyterLab are each told to fold a cell away.
FOLDED = {"cellView": "form", "_kg_hide-input": True, "jupyter": {"source_hidden": True}}


def build_wheel(folder: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("aidemo-*.whl"))


def _package_cell(wheel: Path) -> dict[str, Any]:
    version, content = wheel.name.split("-")[1], base64.b64encode(wheel.read_bytes()).decode()
    source = PACKED.format(name=wheel.name, version=version, content=content)
    cell = {"cell_type": "code", "id": "package", "metadata": FOLDED, "source": source}
    return cell | {"execution_count": None, "outputs": []}


def copy_lessons(folder: Path, wheel: Path, solutions: bool) -> None:
    package = _package_cell(wheel)
    for path in (*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("notebooks/zh/*.ipynb")):
        notebook, cells = json.loads(path.read_bytes()), []
        for cell in notebook["cells"]:
            cell["metadata"].pop("wrong_answer", None)  # For the tests, and nearly a solution.
            if cell["id"] == "setup":
                cells.append(package)
                cell["source"] = "import aidemo\n" + own_lines("".join(cell["source"]))
            if solutions or "solution" not in cell["metadata"].get("tags", []):
                cells.append(cell)
        copy = folder / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(notebook | {"cells": cells}, ensure_ascii=False, indent=1)
        copy.write_text(text + "\n", encoding="utf-8")


def bundle(out: Path, solutions: bool = True) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        contents = Path(scratch) / "contents"
        copy_lessons(contents, build_wheel(contents), solutions)
        for name in ("data", "docs"):
            shutil.copytree(ROOT / name, contents / name, ignore=shutil.ignore_patterns(".*"))
        for page in ROOT.glob("README*.md"):
            shutil.copy(page, contents)
        Path(shutil.make_archive(str(contents), "zip", contents)).replace(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solutions", default="yes", choices=["yes", "no"])
    bundle(BUNDLE, solutions=parser.parse_args().solutions == "yes")
    print(f"Built {BUNDLE} ({BUNDLE.stat().st_size / 1e6:.1f} MB)")
