"""The one path from a kernel's source to machine code, which is compiled once per machine.

Numba's own cache is not used: it needs a source file, watches only that file, and runs whatever it finds.
"""

import hashlib
import inspect
import marshal
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import torch
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparsegnn.kernels.cpu import disk_cache
from sparsegnn.kernels.cpu.lanes import REGISTER_BYTES
from sparsegnn.kernels.forking import hold_during_fork

# A kernel is (factory, *constants): the factory returns a function that closes over the constants. Their
# `repr` is part of the cache key, so generated source is cached by passing it as a constant.
Kernel = tuple[Any, ...]

_TYPES = {
    None: types.none,  # lets Numba prune the branches for an absent argument
    int: types.int64,
    torch.float32: types.CPointer(types.float32),
    torch.float64: types.CPointer(types.float64),
    torch.bfloat16: types.CPointer(types.uint16),
    torch.uint8: types.CPointer(types.uint8),
    torch.int32: types.CPointer(types.int32),
    torch.uint32: types.CPointer(types.uint32),
    torch.int64: types.CPointer(types.int64),
    torch.uint64: types.CPointer(types.uint64),
}
_NUMBA_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")

# Read on import, so that a later edit cannot give old code a new key. A frozen application has no sources.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = {
    path: hashlib.sha256(path.read_bytes()).hexdigest()
    for path in sorted([*_PACKAGE.glob("*.py"), *_PACKAGE.glob("cpu/**/*.py")])
}

counts: Counter[str] = Counter()  # of the kernels that this process has "compiled" and "loaded"
_addresses: dict[tuple[Hashable, ...], int] = {}
_libraries: list[Any] = []  # they own the code

hold_during_fork(global_compiler_lock, llvmlite.binding.ffi.lib._lock)


def build(key: tuple[Any, ...]) -> int:
    """The address of the code for `key`, which is a kernel and then the type of each of its arguments."""
    with global_compiler_lock:
        if key not in _addresses:
            (factory, *constants), *arguments = key
            signature = types.void(*(_TYPES[argument] for argument in arguments))
            _addresses[key] = _load_or_compile(factory, constants, signature)
        return _addresses[key]


def _load_or_compile(factory: Callable[..., Any], constants: list[Any], signature: Any) -> int:
    context = cpu_target.target_context
    source = _source_digest(factory)
    key = _cache_key(factory, source, constants, signature)
    stored = None if source is None else disk_cache.read(key)
    if stored is None:
        function = factory(*constants)
        function.__name__ = function.__qualname__ = key  # symbols of different kernels must not clash
        compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
        symbol, library = compiled.native_name, compiled._library
        if source is not None and not library.has_dynamic_globals:
            disk_cache.write(key, marshal.dumps((symbol, library.serialize_using_object_code())))
    else:
        context.refresh()  # defines the symbols that Numba's code may refer to
        symbol, state = marshal.loads(stored)
        library = context.codegen().unserialize_library(state)
    counts["compiled" if stored is None else "loaded"] += 1
    _libraries.append(library)
    return library.get_pointer_to_function(symbol)


def _source_digest(factory: Callable[..., Any]) -> str | None:
    """A hash of the factory's file, or None if the sources cannot be read, which rules out the disk cache."""
    path = Path(inspect.getfile(factory))
    if path in _SOURCES:
        return _SOURCES[path]
    return hashlib.sha256(path.read_bytes()).hexdigest() if _SOURCES and path.is_file() else None


def _cache_key(factory: Callable[..., Any], source: str | None, constants: list[Any], signature: Any) -> str:
    """A name that changes with anything that can change the machine code."""
    cpu = cpu_target.target_context.codegen().magic_tuple()  # the target triple, the CPU's name, its features
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    settings = [getattr(numba.config, name) for name in _NUMBA_SETTINGS]
    kernel = (factory.__qualname__, source, constants, signature)
    description = repr((cpu, REGISTER_BYTES, versions, settings, list(_SOURCES.values()), kernel))
    return f"{factory.__name__}_{hashlib.sha256(description.encode()).hexdigest()[:32]}"
