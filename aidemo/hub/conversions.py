"""Where the GGUF files that `fetch` converts are kept, by the content of their source.

A source folder has a shelf, and the shelf has a place for each content that the source has had.
Nothing finished is deleted: a conversion may be the last copy of an earlier checkpoint.
"""

import hashlib
import os
from pathlib import Path

from aidemo.files.atomic import building
from aidemo.hub import names
from aidemo.hub.sources import sha256
from aidemo.machine.platforms import home

PROJECTOR = "mmproj-Q8_0.gguf"  # one serves all the types of a vision model


def place(folder: Path) -> Path:
    """The folder for the conversions of what `folder` holds now."""
    shelf = _shelf(folder)
    files = sorted(names.transformers_files([p.name for p in folder.iterdir() if p.is_file()]))
    stats = [(folder / file).stat() for file in files]
    # Reading gigabytes takes seconds, so the answer is kept until a size or a time changes.
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    note = shelf / f"{digest((files, stamps))}.txt"
    if not note.exists():
        content = digest([(file, sha256(folder / file)) for file in files])
        with building(note) as unfinished_note, building(shelf / "source.txt") as source:
            unfinished_note.write_text(content, encoding="utf-8")
            source.write_bytes(bytes(folder.resolve()))
    return shelf / note.read_text(encoding="utf-8")


def find(folder: Path, quant: str) -> Path | None:
    """The conversion of `folder` to this type, if it has been made."""
    finished = _shelf(folder).glob("[!.]*/*.gguf")  # a hidden folder may vanish while it is read
    made = [p for p in finished if names.with_type([p.name], quant) and p.name != PROJECTOR]
    return next((path for path in made if path.parent == place(folder)), None)


def source_of(path: Path) -> str:
    """The name "folder:QUANT" that this file was converted for; empty for any other file."""
    note = path.absolute().parent.parent / "source.txt"
    if not (note.is_relative_to(home() / "gguf") and note.is_file()):
        return ""
    return f"{os.fsdecode(note.read_bytes())}:{names.type_of(path.name)}"


def _shelf(folder: Path) -> Path:
    return home() / "gguf" / digest(folder.resolve().as_posix())


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
