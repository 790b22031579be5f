"""Keeping a model usable in a forked process, which inherits only the thread that forked."""

import ctypes
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Any] = WeakSet()


def new_lock() -> threading.RLock:
    """A lock that a forked child does not wait on for a thread that it does not have."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as the logging module does


def _dismiss_openmp_threads() -> None:
    """llama.cpp and PyTorch would wait for ever for them. Both sides start new ones as needed."""
    with suppress(OSError):  # only Linux has this file, and GNU's OpenMP
        loaded = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        for path in {line.split(maxsplit=5)[-1] for line in loaded if "/libgomp" in line}:
            with suppress(OSError, AttributeError):
                ctypes.CDLL(path).omp_pause_resource_all(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_openmp_threads, after_in_child=_free_locks)
