"""What the installed transformers knows, read from its files: importing it takes seconds."""

import re
import sys
from functools import cache
from importlib import util
from pathlib import Path

from aidemo.machine.extras import installed_version


def has_module(name: str) -> bool:
    """Finds a top-level module without running it."""
    return name in sys.modules or util.find_spec(name) is not None


def transformers_version() -> str:
    """Empty when transformers is not installed."""
    return installed_version("transformers") or ""


def transformers_lacks(name: str) -> bool:
    """Whether a model type or a tokenizer class is unknown to it. False when we cannot tell."""
    known = _known_names()
    name = name.removesuffix("Fast")
    # Classes such as BartTokenizer live on as aliases, in a folder named after the model.
    return bool(known) and not {name, name.removesuffix("Tokenizer").lower()} & known


@cache
def _known_names() -> set[str]:
    spec = util.find_spec("transformers")
    if not spec or not spec.origin:
        return set()
    models = Path(spec.origin).parent / "models"
    names = {folder.name.replace("_", "") for folder in models.iterdir()}
    for file in (models / "auto").glob("*.py"):
        names.update(re.findall(r'"([\w.-]+)"', file.read_text(encoding="utf-8")))
    return names | {"PreTrainedTokenizer"}
