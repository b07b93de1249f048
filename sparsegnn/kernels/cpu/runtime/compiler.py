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

from sparsegnn.kernels.cpu.runtime import disk_cache
from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES
from sparsegnn.kernels.forking import hold_during_fork

_NUMBA_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")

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
    with global_compiler_lock:
        source = _source_digest(factory)
        key = _cache_key(factory, source, (constants, signature, from_frame))
        if key not in _addresses:
            stored = None if source is None else disk_cache.read(key)
            if stored is None:
                library, symbol = _compile(factory(*constants), key, signature, from_frame)
                if source is not None and not library.has_dynamic_globals:
                    disk_cache.write(key, marshal.dumps((symbol, library.serialize_using_object_code())))
            else:
                library, symbol = _load(stored)
            _libraries.append(library)
            _addresses[key] = library.get_pointer_to_function(symbol)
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
    counts["compiled"] += 1
    return library, symbol


def _add_entry_point(library: Any, name: str, callee: str, signature: Any) -> None:
    """Define `name`, which loads each word as its parameter's type and calls `callee`."""
    word, void = ir.IntType(64), ir.VoidType()
    kinds = [cpu_target.target_context.get_value_type(argument) for argument in signature.args]
    module = library.create_ir_module(name)
    entry = ir.Function(module, ir.FunctionType(void, [word, word, word, word.as_pointer()]), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    *arguments, words = entry.args
    for place, kind in enumerate(kinds[len(arguments) :]):
        arguments.append(builder.load(builder.bitcast(builder.gep(words, [word(place)]), kind.as_pointer())))
    # Inlined, the whole kernel would go through code generation once more.
    builder.call(ir.Function(module, ir.FunctionType(void, kinds), callee), arguments, attrs=["noinline"])
    builder.ret_void()
    library.add_ir_module(module)


def _load(stored: bytes) -> tuple[Any, str]:
    context = cpu_target.target_context
    context.refresh()  # defines the symbols that Numba's code may refer to
    symbol, state = marshal.loads(stored)
    counts["loaded"] += 1
    return context.codegen().unserialize_library(state), symbol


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
