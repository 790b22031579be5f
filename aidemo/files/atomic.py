"""Make a file or folder so that it appears whole or not at all, and only once."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path


@contextmanager
def building(out: Path) -> Iterator[Path]:
    """Give an unused path to make a file or folder at, and rename it to `out` on success.

    An existing `out` is replaced, but only then: a caller that must not overwrite checks first.
    Scratch files may go beside the given path, and are removed either way.
    """
    out = Path(os.path.abspath(out))
    out.parent.mkdir(parents=True, exist_ok=True)
    # Beside `out`, because a rename is atomic only within one file system. Hidden, because
    # a killed process leaves it behind and nothing may take it for a model.
    with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
        made = Path(scratch, out.name)
        try:
            yield made
        except RuntimeError:
            # Native code calls a full disk "iostream error". Writing more gets the real cause.
            try:
                with (made if made.is_file() else made.with_name("trial")).open("ab") as file:
                    file.write(bytes(2**20))
            except OSError as error:
                cause = f"{error.strerror}: there is no room to make {out.name}."
                fix = "Free some space, or move the output or AIDEMO_HOME to another disk."
                raise OSError(error.errno, f"{cause} {fix}") from None
            raise
        if made.is_dir() and out.exists():
            # A rename cannot replace a folder that holds anything, so the old one steps aside.
            out.rename(Path(scratch, f"{out.name}.old"))
        made.replace(out)


def one_at_a_time(lock: Path) -> AbstractContextManager[object]:
    """Wait for any other process or thread that is in here. A killed one frees the lock."""
    from huggingface_hub.utils import WeakFileLock  # also works on disks without file locks

    lock.parent.mkdir(parents=True, exist_ok=True)
    return WeakFileLock(lock)


def refuse_to_replace(out: Path, overwrite: bool) -> None:
    if out.exists() and not overwrite:
        fix = "Choose a new name, or pass --overwrite (overwrite=True in Python)."
        raise FileExistsError(f"{out} exists. {fix}")
