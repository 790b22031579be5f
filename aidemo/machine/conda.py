"""conda brings its own C++ library, which is often older than the one that a CUDA wheel needs.

A process holds one libstdc++. A plain Python would take the system's for llama.cpp, but a
notebook's kernel has loaded conda's before its first cell, and cannot swap it.
"""

import re
import shlex
import sys
from pathlib import Path


def libstdcxx() -> Path | None:
    path = Path(sys.base_prefix, "lib", "libstdc++.so.6")
    return path if path.is_file() else None


def libstdcxx_version() -> tuple[int, ...]:
    """The newest GLIBCXX that conda's library provides, such as (3, 4, 29); () without one."""
    if not (path := libstdcxx()):
        return ()
    found = re.findall(rb"GLIBCXX_3\.4\.(\d+)\0", path.read_bytes())
    return (3, 4, max(map(int, found), default=0))


def too_old() -> str:
    """The cause and the cure."""
    prefix = shlex.quote(sys.base_prefix)
    return (
        "conda's libstdc++ is too old for the CUDA wheel. Run this in a terminal, then restart "
        f"the kernel:\n  conda install -y -p {prefix} -c conda-forge 'libstdcxx-ng>=14'"
    )


def is_to_blame(error: str) -> bool:
    """Whether the system's loader is complaining of conda's library."""
    return libstdcxx() is not None and bool(
        re.search(r"`(GLIBCXX|CXXABI)_[\d.]+' not found", error)
    )
