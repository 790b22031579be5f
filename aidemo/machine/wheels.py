"""Built wheels are kept, each in a folder with a record of all that it depends on."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from aidemo.machine.extras import release, supported_engine
from aidemo.machine.platforms import home


def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has only lists, and versions are compared as tuples."""
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}


@dataclass(frozen=True)
class Recipe:
    """What a built wheel depends on, apart from the version in its file name. Python's version
    is not here: the library is loaded through ctypes, so one wheel serves them all."""

    system: str  # "linux-x86_64"
    glibc: tuple[int, ...]
    compiler: str
    cpu_features: tuple[str, ...]  # the instruction sets that it may use
    flags: tuple[str, ...]
    cuda: tuple[int, int] | None = None
    architectures: tuple[int, ...] = ()
    quick: bool = False

    @property
    def lacks_images(self) -> bool:
        """This flag, which older recipes have, leaves out the mtmd library."""
        return "-DLLAVA_BUILD=OFF" in self.flags

    @property
    def key(self) -> str:
        """A folder name such as cuda13.0-sm75-1a2b3c4d."""
        words = [f"cuda{self.cuda[0]}.{self.cuda[1]}"] if self.cuda else ["cpu"]
        words += [f"sm{each}" for each in self.architectures] + (["quick"] if self.quick else [])
        digest = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()
        return "-".join([*words, digest[:8]])


@dataclass(frozen=True)
class Kept:
    path: str
    recipe: Recipe


def _places() -> list[Path]:
    chosen = os.environ.get("AIDEMO_WHEELS")
    return ([Path(chosen).expanduser().absolute()] if chosen else []) + [home() / "wheels"]


def wheel_folder() -> Path:
    """Where a new wheel goes: AIDEMO_WHEELS, unless that is read-only, as a Kaggle dataset is."""
    first = _places()[0]
    existing = next(each for each in (first, *first.parents) if each.exists())
    return first if existing.is_dir() and os.access(existing, os.W_OK) else _places()[-1]


def version_of(wheel: Path) -> str:
    return wheel.name.split("-")[1]


def newest_wheel(folder: Path) -> Path | None:
    found = folder.glob("llama_cpp_python-*.whl")
    wheels = [w for w in found if supported_engine().accepts(version_of(w))]
    return max(wheels, key=lambda wheel: release(version_of(wheel)), default=None)


def record(folder: Path, recipe: Recipe) -> None:
    """Written after the wheel, so a folder that has a record has a whole wheel."""
    partial = folder / "recipe.partial"
    partial.write_text(json.dumps(asdict(recipe), indent=1), encoding="utf-8")
    partial.replace(folder / "recipe.json")


def kept_wheels() -> list[Kept]:
    """The kept wheels, newest version first."""
    kept = []
    for place in _places():
        # An upload adds or drops a folder level, depending on what was zipped.
        for path in (p for depth in range(3) for p in place.glob("*/" * depth + "recipe.json")):
            try:
                recipe = Recipe(**json.loads(path.read_bytes(), object_hook=with_tuples))
            except (OSError, ValueError, TypeError):
                continue  # not ours, or damaged: the wheel is built again
            if wheel := newest_wheel(path.parent):
                kept.append(Kept(str(wheel), recipe))
    return sorted(kept, key=lambda each: release(version_of(Path(each.path))), reverse=True)
