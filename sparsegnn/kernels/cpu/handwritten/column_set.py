"""A set of columns inside a kernel, which gives them back in order without sorting.

It is a bitmap with two levels of summary, each with a byte for 64 places of the level below. Bytes are stored without
being read, so that adding a column neither branches nor waits for the last one.

A set is a tuple of pointers into its caller's memory: to the three levels, and to a list of places for each.
"""

from typing import Any, no_type_check

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing import signature
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, register_jitable

from sparsegnn.kernels.cpu.simd.vector import count_bits, no_unroll

_SPARE = 16  # places after each list, for what is written past its end


@register_jitable
@no_type_check
def _sizes(cols: int) -> tuple[int, int]:
    """The bytes of the top summary, and those of the lower one, which are the bitmap's words. Multiples of 64."""
    return ((cols >> 18) + 1) * 64, ((cols >> 12) + 1) * 64


@register_jitable
@no_type_check
def words_for(cols: int) -> int:
    """The int64 words of memory that a set of columns below `cols` needs, in whole cache lines."""
    top, words = _sizes(cols)
    return words + (words + top) // 8 + ((top + words + cols + 3 * _SPARE) // 16 + 1) * 8


@intrinsic
def _pointer(typing: Any, memory: Any, word: Any, element: Any) -> Any:
    """The address of `memory[word]`, as a pointer to the NumPy type `element`."""
    kind = types.CPointer(element.instance_type)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return builder.bitcast(builder.gep(args[0], [args[1]]), context.get_value_type(kind))

    return signature(kind, memory, types.int64, element), emit


@intrinsic
def _take_marks(typing: Any, marks: Any, group: Any) -> Any:
    """A bit for each of the 64 bytes of a group that is marked. They are cleared."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        kind = ir.VectorType(ir.IntType(8), 64)
        address = builder.gep(builder.bitcast(args[0], kind.as_pointer()), [args[1]], source_etype=kind)
        marked = builder.icmp_signed("<", builder.load(address, align=1, typ=kind), kind(None))
        builder.store(kind(None), address, align=1)
        return builder.bitcast(marked, ir.IntType(64))

    return signature(types.int64, marks, types.int64), emit


# fmt: off
@register_jitable
@no_type_check
def new_set(memory: Any, start: int, cols: int) -> Any:
    """An empty set in the `words_for(cols)` words from `memory[start]` on."""
    top, words = _sizes(cols)
    lists = start + words + (words + top) // 8
    for word in range(start, lists):
        memory[word] = 0
    return (
        _pointer(memory, start, np.int64), _pointer(memory, start + words, np.uint8),
        _pointer(memory, start + words + words // 8, np.uint8), top >> 6,
        _pointer(memory, lists, np.int32), _pointer(memory, lists + (top + _SPARE) // 2, np.int32),
        _pointer(memory, lists + (top + words + 2 * _SPARE) // 2, np.int32),
    )


@register_jitable
@no_type_check
def add(columns: Any, column: int) -> None:
    """Put an int64 column in the set."""
    bits, lower, top = columns[:3]
    bits[column >> 6] |= 1 << (column & 63)
    lower[column >> 6] = 255
    top[column >> 12] = 255


@register_jitable
@no_type_check
def _list_two(bits: int, base: int, out: Any, at: int) -> int:
    """Write the places of the two lowest set bits, or else nonsense, and return the other bits."""
    rest = bits & bits - 1
    out[at], out[at + 1] = base + trailing_zeros(bits), base + trailing_zeros(rest)
    return rest & rest - 1


@register_jitable
@no_type_check
def _list_bits(bits: int, group: int, out: Any, count: int, is_summary: bool) -> int:
    """Append the places of a group's bits to `out[:count]`, and return the new count.

    It writes two places at a time, or four of a summary, so that the loop mostly ends after one round.
    """
    end = count + count_bits(bits)
    while True:
        no_unroll()
        bits = _list_two(bits, group * 64, out, count)
        count += 2
        if is_summary:
            bits = _list_two(bits, group * 64, out, count)
            count += 2
        if not bits:
            return end


@register_jitable
@no_type_check
def drain(columns: Any) -> Any:
    """Empty the set, and return a pointer to its columns in ascending order."""
    bits, lower, top, top_groups, groups, words, listed = columns
    group_count = word_count = count = 0
    for t in range(top_groups):
        group_count = _list_bits(_take_marks(top, t), t, groups, group_count, True)
    for g in range(group_count):
        word_count = _list_bits(_take_marks(lower, groups[g]), groups[g], words, word_count, True)
    for w in range(word_count):
        word = words[w]
        count = _list_bits(bits[word], word, listed, count, False)
        bits[word] = 0
    return listed
