"""Kernels that are launched with named, typed arguments.

    @kernel_factory
    def scale(width):
        def kernel(block, first, last, out: Floats, x: Floats, factor: float): ...

        return kernel

    scale(8).launch(Grid(rows), out=out, x=x, factor=0.5)

On a small graph a launch costs more than its kernel. So each kernel gets a launcher of its own, printed as
straight-line Python, in which Python itself checks the names.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, NoReturn

import torch
from numba import types
from torch import Tensor

from sparsegnn.kernels.cpu.runtime import compiler, threads
from sparsegnn.kernels.cpu.runtime.abi import ARGUMENTS, KERNEL, Address, Parameter, Pointer, parameters_of
from sparsegnn.kernels.storage import in_memory

Factory = Callable[..., Callable[..., None]]

# After a graph break Dynamo may trace a launcher, and would free a copy that is no longer named. `del` names it.
_LAUNCHER = """
def launch(_grid, /, {keywords}):
{pointers}
    _key = ({key})
    _code = _addresses.get(_key) or _specialize(_key)
    _rows, _blocks, _work, _starts, _first_block = _grid
    _frame = _Frame()
    try:
        _pack(_frame, {offset}, {entry}, _rows, _blocks, _first_block, _starts, {words})
    except _PackError:
        _refuse_numbers(locals())
    _run(_frame, _blocks, _work)
    del _frame{kept}
"""
# The frame is filled once, and a call copies it and stores the addresses that change.
_BOUND = """
def launch({names}):
{pointers}
    _frame = _copy(_filled)
    {stores}
    _run(_frame, _blocks, _work)
    del _frame{kept}
    return {result}
"""
# The address of a tensor without memory is only its offset.
_POINTER = """
    if {x} is None:
        _address_{x}, _dtype_{x} = 0, None
    elif _type({x}) is _Address:
        _address_{x}, _dtype_{x} = {x}
    elif _isinstance({x}, _Tensor):
        if not {x}.is_contiguous():
            {x} = {x}.contiguous()
        _address_{x}, _dtype_{x} = {x}.data_ptr(), {x}.dtype
        if _address_{x} == {x}.storage_offset() * _dtype_{x}.itemsize or _dtype_{x} is _float16 or {x}.is_neg():
            {x} = _readable({x})
            _address_{x}, _dtype_{x} = {x}.data_ptr(), {x}.dtype
    else:
        _refuse("{x}", "a tensor", {x})
"""


class Launchable:
    """What has named, typed `parameters`, and is compiled on first use for each set of dtypes.

    `launch(grid, **arguments)` runs it to the end. Tensors that it writes must be contiguous, and not float16.
    With a `driver`, that kernel is called, and gets what `specialize` returns as its first word.
    """

    def __init__(self, parameters: Sequence[Parameter], driver: int | None = None) -> None:
        self.parameters = tuple(parameters)
        self._addresses: dict[tuple[Any, ...], int] = {}
        codes = "q" * (driver is not None) + "".join("d" if p.kind is float else "q" for p in parameters)
        namespace: dict[str, Any] = {
            "_Address": Address,
            "_Frame": ctypes.c_int64 * (ARGUMENTS + len(codes)),
            "_PackError": (struct.error, TypeError),
            "_Tensor": Tensor,
            "_addresses": self._addresses,
            "_driver": driver,
            "_float16": torch.float16,
            "_isinstance": isinstance,
            "_pack": struct.Struct(f"={ARGUMENTS - KERNEL}q{codes}").pack_into,
            "_readable": _readable,
            "_refuse": _refuse,
            "_refuse_numbers": self._refuse_numbers,
            "_run": threads.run,
            "_specialize": self._remember,
            "_type": type,
        }
        self._namespace, self._is_driven = namespace, driver is not None
        self.launch: Callable[..., None] = self._defined(_compiled_launcher(self.parameters, self._is_driven))

    def _defined(self, code: Any, **names: Any) -> Callable[..., Any]:
        namespace = self._namespace | names
        exec(code, namespace)
        return namespace.pop("launch")  # so that no cycle keeps `names` alive

    def bound(
        self, grid: Sequence[int], free: Mapping[str, torch.dtype | None], fixed: Mapping[str, Any]
    ) -> Callable[..., Tensor]:
        """A launch that takes only the tensors named in `free`, by position, and returns the first.

        They must have those dtypes, or be None. The memory that `fixed` points to must outlive it.
        """
        fixed = {name: _readable(x.contiguous()) if isinstance(x, Tensor) else x for name, x in fixed.items()}
        filled: list[Any] = []
        fill = self._defined(
            _compiled_launcher(self.parameters, self._is_driven), _run=lambda *run: filled.extend(run)
        )
        fill(grid, **fixed, **{name: dtype and Address(0, dtype) for name, dtype in free.items()})
        frame, blocks, work = filled
        names = [parameter.name for parameter in self.parameters]
        places = tuple((name, ARGUMENTS + self._is_driven + names.index(name)) for name in free)
        copy = type(frame).from_buffer_copy
        return self._defined(
            _compiled_bound(places), _copy=copy, _filled=frame, _blocks=blocks, _work=work, _kept=fixed
        )

    def specialize(self, given: Mapping[str, Any]) -> int:
        """Compile, and return an address. `given` has each pointer's dtype, and None for what is left out."""
        raise NotImplementedError

    def _remember(self, key: tuple[Any, ...]) -> int:
        """`key` has an item for each parameter whose type can vary."""
        items = iter(key)
        given = {p.name: next(items) if _varies(p) else True for p in self.parameters}
        return self._addresses.setdefault(key, self.specialize(given))

    def _refuse_numbers(self, arguments: dict[str, Any]) -> NoReturn:
        for name, kind, is_optional in self.parameters:
            value = arguments[name]
            if kind in (int, float) and not (is_optional and value is None):
                try:
                    struct.pack("=d" if kind is float else "=q", value)
                except (struct.error, TypeError):
                    _refuse(name, "a float" if kind is float else "a 64-bit integer", value)
        _refuse("grid", "integers", arguments["_grid"])


class Kernel(Launchable):
    """The function that `factory(*constants)` returns.

    The constants' `repr` is part of the cache key, so generated source is cached by passing it as a constant.
    """

    def __init__(self, factory: Factory, *constants: Any) -> None:
        self._factory = factory
        self._constants = constants
        super().__init__(parameters_of(factory(*constants)))

    def specialize(self, given: Mapping[str, Any]) -> int:
        arguments = [p.numba_type(given[p.name]) for p in self.parameters]
        signature = types.void(types.int64, types.int64, types.int64, *arguments)
        return compiler.build(self._factory, self._constants, signature, from_frame=True)


def kernel_factory(factory: Factory) -> Callable[..., Kernel]:
    """Turn a function from constants to a kernel's body into one that returns the `Kernel`, made once."""

    @cache
    @wraps(factory)
    def make(*constants: Any) -> Kernel:
        return Kernel(factory, *constants)

    return make


def _varies(parameter: Parameter) -> bool:
    return parameter.is_optional or issubclass(parameter.kind, Pointer)


@cache
def _compiled_launcher(parameters: tuple[Parameter, ...], is_driven: bool) -> Any:
    keywords, pointers, key, words = [], [], [], ["_code"] * is_driven
    for name, kind, is_optional in parameters:
        keywords.append(f"{name}=None" if is_optional else name)
        if issubclass(kind, Pointer):
            pointers.append(_POINTER.format(x=name))
            key.append(f"_dtype_{name}, ")
            words.append(f"_address_{name}")
        elif is_optional:
            key.append(f"None if {name} is None else True, ")
            words.append(f"0 if {name} is None else {name}")
        else:
            words.append(name)
    source = _LAUNCHER.format(
        keywords=", ".join(["*", *keywords]) if keywords else "",
        pointers="".join(pointers),
        kept="".join(f", {name}" for name, kind, _ in parameters if issubclass(kind, Pointer)),
        key="".join(key),
        offset=8 * KERNEL,
        entry="_driver" if is_driven else "_code",
        words=", ".join(words),
    )
    return compile(source, "<kernel launcher>", "exec")


@cache
def _compiled_bound(places: tuple[tuple[str, int], ...]) -> Any:
    (result, _), *operands = places
    source = _BOUND.format(
        names=", ".join(name for name, _ in places),
        pointers=f"    _address_{result} = {result}.data_ptr()"
        + "".join(_POINTER.format(x=x) for x, _ in operands),
        stores="; ".join(f"_frame[{place}] = _address_{name}" for name, place in places),
        kept="".join(f", {name}" for name, _ in operands),
        result=result,
    )
    return compile(source, "<bound kernel launcher>", "exec")


def _readable(x: Tensor) -> Tensor:
    x = in_memory(x)
    return x.float() if x.dtype is torch.float16 else x


def _refuse(name: str, expected: str, value: Any) -> NoReturn:
    raise TypeError(f"the kernel's {name!r} takes {expected}, got {value!r}")
