"""Moving registers to and from memory, by the `Lanes` that they hold."""

import numpy as np
from llvmlite import ir

from sparsegnn.kernels.cpu.generated.loops import Lanes, Scope, used
from sparsegnn.kernels.cpu.simd import registers as simd


def shuffled(builder: ir.IRBuilder, source: simd.Registers, places: Lanes) -> ir.Value:
    """A register with the given lanes of `source`, in which each register counts as long as the longest."""
    size = max(register.type.count for register in source)
    padded = list(source)
    for number in set((places[places >= 0] // size).tolist()):
        count = source[number].type.count
        if count < size:
            (padded[number],) = simd.pick(builder, [source[number]], range(count), size)
    padded = [x if x.type.count == size else ir.VectorType(x.type.element, size)(None) for x in padded]
    return simd.pick(
        builder, padded, [None if place < 0 else place for place in places.tolist()], len(places)
    )[0]


def read(scope: Scope, pointer: ir.Value, lanes: Lanes) -> ir.Value:
    """The numbers `lanes` from `pointer` on. Nothing before the first or after the last of them is touched."""
    builder, element, size = scope.builder, pointer.type.pointee, lanes.shape[-1]
    is_used = used(lanes)
    first = lanes[..., is_used].min(-1)
    patterns = np.where(is_used, lanes - first[..., None], -1).reshape(-1, size)
    pattern = patterns[0]

    def load(start: Lanes, count: int) -> ir.Value:
        address = builder.gep(pointer, [scope.number(np.asarray(start))])
        if count > 1:
            return simd.load(builder, address, element, count, size)[0]
        (single,) = simd.load(builder, address, element, 1, 1)
        return simd.splat(builder, builder.extract_element(single, simd.I32(0)), size)

    if (patterns != pattern).any():  # the lanes move at different rates
        singles = [load(lanes[..., lane], 1) for lane in np.flatnonzero(is_used)]
        return shuffled(builder, singles, np.where(is_used, (is_used.cumsum() - 1) * size, -1))

    windows: simd.Registers = []
    places, missing = np.full(size, -1), is_used
    while missing.any():
        start = pattern[missing].min()
        inside = missing & (pattern < start + size)
        places[inside] = len(windows) * size + pattern[inside] - start
        windows.append(load(first + start, int(pattern[inside].max() - start) + 1))
        missing = missing & ~inside
    is_in_place = not places[is_used].any() or (places == np.arange(size))[is_used].all()
    return windows[0] if is_in_place else shuffled(builder, windows, places)


def write(scope: Scope, pointer: ir.Value, lanes: Lanes, x: ir.Value) -> None:
    """Store a register whose `lanes` are consecutive."""
    address = scope.builder.gep(pointer, [scope.number(lanes[..., 0])])
    simd.store(scope.builder, address, pointer.type.pointee, int(used(lanes).sum()), [x])
