"""The one path from a kernel's source to machine code, which is compiled once per machine.

Numba's own cache is not used: it needs a source file, watches only that file, and runs whatever it finds.
"""

import hashlib
import inspect
import marshal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparsegnn.kernels.cpu.runtime import disk_cache, native
from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES
from sparsegnn.kernels.forking import hold_during_fork

_NUMBA_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")
_ENTRY_POINT = ir.FunctionType(ir.VoidType(), [*[ir.IntType(64)] * 3, ir.IntType(64).as_pointer()])

# Read on import, so that a later edit cannot give old code a new key. A frozen application has no sources.
_PACKAGE = Path(__file__).parents[2]
_SOURCES = {
    path: hashlib.sha256(path.read_bytes()).hexdigest()
    for path in sorted([*_PACKAGE.glob("*.py"), *_PACKAGE.glob("cpu/**/*.py")])
}

counts: Counter[str] = Counter()  # of the kernels that this process has "compiled" and "loaded"
_addresses: dict[str, int] = {}
_libraries: list[Any] = []  # they own the code

hold_during_fork(global_compiler_lock, llvmlite.binding.ffi.lib._lock)


def build(factory: Callable[..., Any], constants: Sequence[Any], signature: Any, *, from_frame: bool) -> int:
    """The address of the C function `factory(*constants)`, compiled for `signature`.

    With `from_frame` it is called as (block, first, last, words), and reads its other arguments from `words`.
    """

    def make(key: str) -> tuple[int, bytes | None]:
        library, symbol = _compile(factory(*constants), key, signature, from_frame)
        _libraries.append(library)
        address = library.get_pointer_to_function(symbol)
        if library.has_dynamic_globals:
            return address, None
        return address, marshal.dumps((symbol, library.serialize_using_object_code()))

    return _cached(factory, (constants, signature, from_frame), make, lambda key, stored: _load(stored))


def build_ir(define: Callable[..., None], constants: Sequence[Any]) -> int:
    """The address of the kernel whose body `define(function, *constants)` writes in LLVM IR.

    It is called as (block, first, last, words). The constants' `repr` is part of the cache key.
    """

    def make(key: str) -> tuple[int, bytes | None]:
        module = ir.Module(key)
        define(ir.Function(module, _ENTRY_POINT, key), *constants)
        code = native.compile_module(module)
        return native.load(key, code), code

    return _cached(define, constants, make, native.load)


def _cached(
    factory: Callable[..., Any],
    specialization: Any,
    make: Callable[[str], tuple[int, bytes | None]],
    load: Callable[[str, bytes], int],
) -> int:
    """An address from memory, from what `make` once gave for the disk, or else from `make`."""
    with global_compiler_lock:
        source = _source_digest(factory)
        key = _cache_key(factory, source, specialization)
        if key not in _addresses:
            stored = None if source is None else disk_cache.read(key)
            if stored is None:
                _addresses[key], code = make(key)
                if source is not None and code is not None:
                    disk_cache.write(key, code)
            else:
                _addresses[key] = load(key, stored)
            counts["compiled" if stored is None else "loaded"] += 1
        return _addresses[key]


def _compile(function: Callable[..., None], name: str, signature: Any, from_frame: bool) -> tuple[Any, str]:
    """A library of machine code, and the symbol to call."""
    function.__name__ = function.__qualname__ = name  # symbols of different kernels must not clash
    options = {"error_model": "numpy", "_nrt": False}
    # `numba.cfunc` would also close the library, to which the entry point has yet to be added.
    callback: Any = CFunc(function, (signature.args, signature.return_type), {}, options)
    result = callback._compile_uncached()
    library, symbol = result.library, result.fndesc.llvm_cfunc_wrapper_name
    if from_frame:
        _add_entry_point(library, name, symbol, signature)
        symbol = name
    library.finalize()
    return library, symbol


def _add_entry_point(library: Any, name: str, callee: str, signature: Any) -> None:
    """Define `name`, which loads each word as its parameter's type and calls `callee`."""
    word, void = ir.IntType(64), ir.VoidType()
    kinds = [cpu_target.target_context.get_value_type(argument) for argument in signature.args]
    module = library.create_ir_module(name)
    entry = ir.Function(module, _ENTRY_POINT, name)
    builder = ir.IRBuilder(entry.append_basic_block())
    *arguments, words = entry.args
    for place, kind in enumerate(kinds[len(arguments) :]):
        arguments.append(builder.load(builder.bitcast(builder.gep(words, [word(place)]), kind.as_pointer())))
    # Inlined, the whole kernel would go through code generation once more.
    builder.call(ir.Function(module, ir.FunctionType(void, kinds), callee), arguments, attrs=["noinline"])
    builder.ret_void()
    library.add_ir_module(module)


def _load(stored: bytes) -> int:
    context = cpu_target.target_context
    context.refresh()  # defines the symbols that Numba's code may refer to
    symbol, state = marshal.loads(stored)
    _libraries.append(context.codegen().unserialize_library(state))
    return _libraries[-1].get_pointer_to_function(symbol)


def _source_digest(factory: Callable[..., Any]) -> str | None:
    """A hash of the factory's file, or None if the sources cannot be read, which rules out the disk cache."""
    path = Path(inspect.getfile(inspect.unwrap(factory)))
    if path in _SOURCES:
        return _SOURCES[path]
    return hashlib.sha256(path.read_bytes()).hexdigest() if _SOURCES and path.is_file() else None


def _cache_key(factory: Callable[..., Any], source: str | None, specialization: Any) -> str:
    """A name that changes with anything that can change the machine code."""
    cpu = cpu_target.target_context.codegen().magic_tuple()  # the target triple, the CPU's name, its features
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    settings = [getattr(numba.config, name) for name in _NUMBA_SETTINGS]
    kernel = (factory.__qualname__, source, specialization)
    description = repr((cpu, REGISTER_BYTES, versions, settings, list(_SOURCES.values()), kernel))
    return f"{factory.__name__}_{hashlib.sha256(description.encode()).hexdigest()[:32]}"
