"""Writes a repository's address into every lesson's set-up cell, with Colab and Kaggle badges.

It is the clone's own remote unless one is given. The address `none` takes both out again.
Either way the cells get tools/setup_cell.py's text.
"""

import argparse
import re
import subprocess

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell

from tools import lessons, translate
from tools.setup_cell import BOOTSTRAP, own_lines

# No quotes or brackets, since it goes into code and Markdown; no user name, which may be a token.
ADDRESS = re.compile(r"(https?://[\w.:-]+|file://)(/[\w.~%+-]+)+")
GITHUB = re.compile(r"https?://(?:www\.)?github\.com/(.+)", re.IGNORECASE)
COLAB = "https://colab.research.google.com"
KAGGLE = "https://kaggle.com"
LABELS = {"en": "Open in {}", "zh": "在 {} 中打开"}


def web_address(url: str) -> str:
    """The address that anyone can clone, from either form that a Git host offers."""
    url = re.sub(r"^(?:ssh://)?git@([\w.-]+)(?::\d+/|[:/])", r"https://\1/", url.strip()).rstrip(
        "/"
    )
    github = GITHUB.fullmatch(url)
    if not ADDRESS.fullmatch(url) or (github and github[1].count("/") != 1):
        raise ValueError("Give the repository alone, with no password: URL=https://HOST/OWNER/NAME")
    return url


def own_remote() -> str:
    """The address that this clone came from, less any user name or token in it."""
    command = ["git", "ls-remote", "--get-url"]  # reads the settings, and calls no host
    url = subprocess.run(command, cwd=lessons.ROOT, capture_output=True, text=True).stdout.strip()
    if not url.startswith(("https://", "http://", "ssh://", "git@")):
        raise ValueError(
            "This clone has no remote on the web. Give one: URL=https://HOST/OWNER/NAME"
        )
    return re.sub(r"^(https?://)[^/]*@", r"\1", url)


def with_source(setup_cell: str, source: str) -> str:
    """A set-up cell with the shared bootstrap, and the lesson's own lines after it."""
    return BOOTSTRAP.replace('SOURCE = ""', f'SOURCE = "{source}"') + own_lines(setup_cell)


def badges(location: str, edition: str) -> str:
    """`location` is OWNER/NAME/blob/BRANCH/PATH."""
    label = LABELS[edition].format
    return (
        f"[![{label('Colab')}]({COLAB}/assets/colab-badge.svg)]({COLAB}/github/{location})\n"
        f"[![{label('Kaggle')}]({KAGGLE}/static/images/open-in-kaggle.svg)]"
        f"({KAGGLE}/kernels/welcome?src=https://github.com/{location})"
    )


def _launch_cell(blob: str, name: str, edition: str) -> NotebookNode:
    english = badges(f"{blob}/notebooks/{name}", "en")
    if edition == "en":
        return new_markdown_cell(english, id="launch")
    chinese = badges(f"{blob}/notebooks/zh/{name}", "zh")
    confirmed = {"translates": translate.digest(english)}
    return new_markdown_cell(chinese, id="launch", metadata=confirmed)


def write_address(url: str, branch: str) -> str:
    """Rewrite both editions, and return what was written."""
    if not re.fullmatch(r"[\w./-]+", branch):
        raise ValueError(f"{branch!r} is not the name of a branch or tag.")
    address = "" if url == "none" else web_address(url or own_remote())
    source = address and f"git+{address}@{branch}"
    github = GITHUB.fullmatch(address.removesuffix(".git"))
    for edition in lessons.EDITIONS:
        for path in lessons.find(edition=edition):
            notebook = lessons.read(path)
            notebook.cells = [cell for cell in notebook.cells if cell.id != "launch"]
            setup = next(cell for cell in notebook.cells if cell.id == "setup")
            setup.source = with_source(setup.source, source)
            if github:
                launch = _launch_cell(f"{github[1]}/blob/{branch}", path.name, edition)
                notebook.cells.insert(1, launch)
            lessons.write(notebook, path)
    note = "launch badges" if github else "no badges: those are made for GitHub addresses only"
    return f'Every lesson now has SOURCE = "{source}" and {note}.'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--branch", default="main")
    try:
        print(write_address(**vars(parser.parse_args())))
    except ValueError as error:
        parser.error(str(error))
