"""Which requirements are missing, by installed metadata. `packaging` may not be there to ask."""

import re
from dataclasses import dataclass
from importlib import metadata
from operator import eq, ge, gt, le, lt, ne

from aidemo.wording import FixableError

ENGINE = "llama-cpp-python"
_COMPARISONS = {">=": ge, "<=": le, "==": eq, "!=": ne, ">": gt, "<": lt}


class MissingExtraError(FixableError, ImportError):
    """Its fix is the command that installs the extra."""


def release(version: str) -> tuple[int, ...]:
    """The numbers of a version, padded so that they compare: "2.6+cu124" gives (2, 6, 0, 0)."""
    numbers = re.findall(r"\d+", re.split(r"[^\d.]", version)[0])
    return (*map(int, numbers), 0, 0, 0, 0)[:4]


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True)
class Requirement:
    name: str
    versions: str = ""  # such as ">=0.3.30,<0.4"

    def __str__(self) -> str:
        return self.name + self.versions

    def accepts(self, version: str | None) -> bool:
        return version is not None and all(
            _COMPARISONS[sign](release(version), release(bound))
            for sign, bound in re.findall(r"([<>=!]=|[<>])([\d.]+)", self.versions)
        )


def declared(package: metadata.Distribution, extra: str = "") -> list[Requirement]:
    """What one extra of a package requires ("" is the package itself), nested extras expanded."""
    found = []
    for line in package.requires or []:
        text, _, marker = line.replace(" ", "").partition(";")
        parts = re.fullmatch(r"([\w.-]+)(?:\[(.*)\])?\(?(.*?)\)?", text)
        if not parts or "".join(re.findall(r"""extra==['"](.+?)['"]""", marker)) != extra:
            continue
        name, inner, versions = parts.groups("")
        # aidemo is on no index, so pip must never be handed that name.
        if name != package.name:
            found.append(Requirement(name, versions))
        if inner and installed_version(name):
            for each in inner.split(","):
                found += declared(metadata.distribution(name), each)
    return found


def requirements(*extras: str) -> list[Requirement]:
    """What these extras of aidemo require; "" stands for the bare package."""
    package = metadata.distribution("aidemo")
    known = package.metadata.get_all("Provides-Extra") or []
    for extra in extras:
        if extra and extra not in known:
            raise ValueError(f"aidemo has no extra {extra!r}. It has: {', '.join(known)}.")
    return list(dict.fromkeys(each for extra in extras for each in declared(package, extra)))


def supported_engine() -> Requirement:
    """The range of llama-cpp-python versions that this package works with."""
    return next(each for each in requirements("") if each.name == ENGINE)


def unmet(wanted: list[Requirement]) -> list[Requirement]:
    return [each for each in wanted if not each.accepts(installed_version(each.name))]


def require(extra: str) -> None:
    """Raise an ImportError that gives the install command, unless the extra is installed."""
    if missing := unmet(requirements(extra)):
        raise MissingExtraError(
            f"This needs aidemo's {extra!r} extra (missing: {', '.join(map(str, missing))}).",
            f"python -c \"import aidemo; aidemo.setup('{extra}')\"  "
            f"# or, in the checkout: pip install '.[{extra}]'",
        )
