"""Launching a kernel. Triton resolves each kind of call once, and later calls go straight to what it compiled.

The *kind* of a call is all that Triton specialises on: the device, the constants, each tensor's dtype and
alignment or its absence, and for an integer its width and whether it is 1 or a multiple of 16.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from sparsegnn.compat.devices import current_gpu, stream_handle
from sparsegnn.kernels.cuda.blocks import INTERPRETED
from sparsegnn.kernels.cuda.tiles import Tile

Launcher = Callable[..., None]
Options = Mapping[str, bool]  # of Triton's compiler
FUSED: Options = {"enable_fp_fusion": True}  # Triton 3.9 warns that this will stop being its default

# Written out for each kernel, since a loop over the arguments would take longer than the launch.
_LAUNCHER = """
def {name}(_tile, _items, /, *, {names}):
    if not _items:
        return
    _programs, _device = -(-_items // _tile.walkers) * _tile.count, {first}.get_device()
    {addresses}
    _kind = _tile, _device, {kinds}
    _found = _compiled.get(_kind)
    _hook = _runtime.launch_enter_hook  # a profiler's
    if _found is None or _device != _current_gpu() or getattr(_hook, "calls", _hook):
        return _dispatch(_kind, _programs, {names})
    _run, _function, _metadata = _found
    _run(_programs, 1, 1, _stream_handle(_device), _function, _metadata, None, None, None, {raw}, _tile)
"""


def launcher(
    function: Callable[..., None],
    *,
    sizes: Collection[str] = (),
    strides: Collection[str] = (),
    options: Options = FUSED,
) -> Launcher:
    """Make `function` a Triton kernel, and return `launch(tile, items, **arguments)`.

    That gives each item a walker, on the current stream of the GPU that holds the first argument. It takes all
    parameters by name, but for the last, which is the tile. Those without an annotation are tensors or None,
    except for the integers: `sizes`, whose values cause no compilation, and `strides`, whose values may.
    """
    kernel = triton.jit(function, do_not_specialize=list(sizes))
    compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def dispatch(kind: tuple[Any, ...], programs: int, *arguments: Any) -> None:
        tile: Tile = kind[0]
        with torch.cuda.device_of(arguments[0]):
            binary = kernel[(programs,)](*arguments, tile, num_warps=tile.warps, **options)
        if arguments[0].is_cuda and not INTERPRETED:
            compiled[kind] = binary.run, binary.function, binary.packed_metadata

    namespace = {
        "_compiled": compiled,
        "_dispatch": dispatch,
        "_runtime": triton.knobs.runtime,
        "_current_gpu": current_gpu,
        "_stream_handle": stream_handle,
    }
    name = function.__name__
    exec(compile(_source(function, sizes, strides), f"<launcher of {name}>", "exec"), namespace)
    launch: Any = namespace[name]
    return launch


def _source(function: Callable[..., None], sizes: Collection[str], strides: Collection[str]) -> str:
    parameters = list(inspect.signature(function).parameters.values())[:-1]
    addresses, kinds, raw = [], [], []
    for parameter in parameters:
        name = passed = parameter.name
        if name in sizes:
            kinds.append(f"{name} >> 31")
        elif name in strides:
            kinds.append(f"{name} >> 31, {name} == 1, not {name} & 15")
        elif parameter.annotation is tl.constexpr:
            kinds.append(name)
        elif parameter.annotation is parameter.empty:
            passed = f"_{name}_at"
            addresses.append(f"{passed} = None if {name} is None else {name}.data_ptr()")
            kinds.append(f"None if {name} is None else ({name}.dtype, not {passed} & 15)")
        raw.append(passed)
    return _LAUNCHER.format(
        name=function.__name__,
        names=", ".join(parameter.name for parameter in parameters),
        first=parameters[0].name,
        addresses="; ".join(addresses),
        kinds=", ".join(kinds),
        raw=", ".join(raw),
    )
