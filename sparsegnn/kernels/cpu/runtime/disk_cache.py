"""Machine code on disk: one file for each cache key, which starts with a checksum of the key and the code.

A file appears by an atomic rename, so any number of processes may write at once. Nothing here fails: an
entry that is missing, damaged or unwritable is a miss.
"""

import hashlib
import os
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba
from numba.misc.appdirs import user_cache_dir

MAX_BYTES = 256 << 20
MAX_IDLE_SECONDS = 30 * 24 * 3600
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    """What `write` stored under `key`, if it is intact."""
    for folder in _folders():
        path = folder / (key + _SUFFIX)
        try:
            content = path.read_bytes()
        except OSError:
            continue
        code = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] == _checksum(key, code):
            with suppress(OSError):
                os.utime(path)  # `_prune` takes this for the time of last use
            return code
    return None


def write(key: str, code: bytes) -> None:
    """Store `code` in the first folder that takes it, if any does."""
    for folder in _folders():
        draft = folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _prune(folder)
            draft.write_bytes(_checksum(key, code) + code)
            draft.replace(folder / (key + _SUFFIX))
            return
        except OSError:
            with suppress(OSError):
                draft.unlink()


def _folders() -> list[Path]:
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "sparsegnn")]
    return [Path(__file__).with_name("__pycache__"), Path(user_cache_dir("sparsegnn", appauthor=False))]


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@cache
def _prune(folder: Path) -> None:
    """Once in a process, remove the entries that have long been idle, and the least recent beyond the limit."""
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for last_use, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES or time.time() - last_use > MAX_IDLE_SECONDS:
            with suppress(OSError):
                path.unlink()
