"""From a kernel's source to machine code, compiled once per machine."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types

from sparsegnn.kernels.cpu.lanes import REGISTER_BYTES

# A kernel is (factory, *constants): the factory returns a function that closes over the constants.
Kernel = tuple[Any, ...]

_TYPES = {
    None: types.none,  # lets Numba prune the branches for an absent argument
    int: types.int64,
    torch.float32: types.CPointer(types.float32),
    torch.float64: types.CPointer(types.float64),
    torch.bfloat16: types.CPointer(types.uint16),
    torch.int32: types.CPointer(types.int32),
    torch.int64: types.CPointer(types.int64),
}
# Numba notices changes to a kernel's own file only, not to the intrinsics that it calls.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].glob("cpu/*.py")))))

_addresses: dict[tuple[Hashable, ...], int] = {}
_alive: list[Any] = []
_lock = threading.Lock()


def build(key: tuple[Any, ...]) -> int:
    """The address of the code for `key`, which is a kernel and then the type of each of its arguments."""
    with _lock:
        if key not in _addresses:
            (factory, *constants), *arguments = key
            signature = types.void(*(_TYPES[argument] for argument in arguments))
            _alive.append(_compile(factory(*constants), signature, factory.__name__, constants))
            _addresses[key] = _alive[-1].address
    return _addresses[key]


def _compile(function: Callable[..., None], signature: Any, name: str, constants: list[Any]) -> Any:
    # A name, and so cache files, of its own. Under one name Numba numbers the files of all specialisations,
    # and two processes that compile at once can each take the same number.
    digest = _SOURCES.copy()
    digest.update(repr((constants, signature, REGISTER_BYTES)).encode())
    function.__name__ = function.__qualname__ = f"{name}_{digest.hexdigest()[:20]}"
    options = {"error_model": "numpy", "_nrt": False}
    try:
        return numba.cfunc(signature, cache=True, **options)(function)
    except (RuntimeError, OSError):  # no folder can be written
        return numba.cfunc(signature, **options)(function)
