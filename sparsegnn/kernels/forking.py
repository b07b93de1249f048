"""Locks that `fork` waits for. A child has only the thread that forked, so it could never get a held lock."""

import os
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

# Held while a backend is imported. Python's own lock on a half-imported module would stay held in the child.
loading = threading.RLock()

_locks: list[AbstractContextManager[Any]] = []
_held = ExitStack()
_is_child = False


def hold_during_fork(*locks: AbstractContextManager[Any]) -> None:
    """Make every fork wait for these locks, in this order, and release them in both processes."""
    _locks.extend(locks)


def is_forked_child() -> bool:
    """Whether this process is a fork of one that had imported this module."""
    return _is_child


def _acquire() -> None:
    _held.enter_context(loading)
    for lock in _locks:  # read only now, since the import that was in progress may have added some
        _held.enter_context(lock)


def _release() -> None:
    _held.pop_all().close()


def _release_in_child() -> None:
    global _is_child
    _is_child = True
    _release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release_in_child)
