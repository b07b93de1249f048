"""GAT's scores of a node, as stages of a chain: each head of its features v [N, H, F] times two vectors [H, F]."""

from collections.abc import Callable
from typing import no_type_check

from sparsegnn.kernels.cpu.runtime.abi import Floats
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.simd.vector import fma, head_sums, load, load_or, store, zeros


# fmt: off
@kernel_factory
@no_type_check
def forward(heads: int, tile_heads: int, width: int) -> Callable[..., None]:
    """`dots` [N, H] for one `vector`."""

    def kernel(block: int, first: int, last: int, dots: Floats, v: Floats, vector: Floats) -> None:
        tile = zeros(v, tile_heads, width)
        for head in range(0, heads, tile_heads):
            factors = load(vector, head * width, tile)
            for row in range(first, last):
                store(dots, row * heads + head, head_sums(load(v, (row * heads + head) * width, tile) * factors))

    return kernel


@kernel_factory
@no_type_check
def backward(heads: int, tile_heads: int, width: int) -> Callable[..., None]:
    """total = d_v + what `d_dots` adds to it, and d_vector[block] += their products with v."""

    def kernel(
        block: int, first: int, last: int, total: Floats, d_v: Floats | None, d_vector: Floats, d_dots: Floats,
        v: Floats, vector: Floats,
    ) -> None:
        tile, per_head = zeros(v, tile_heads, width), zeros(v, tile_heads, 1)
        for head in range(0, heads, tile_heads):
            sums = tile
            for row in range(first, last):
                place, d_dot = (row * heads + head) * width, load(d_dots, row * heads + head, per_head)
                store(total, place, fma(d_dot, load(vector, head * width, tile), load_or(d_v, place, tile, tile)))
                sums = fma(d_dot, load(v, place, tile), sums)
            place = (block * heads + head) * width
            store(d_vector, place, load(d_vector, place, tile) + sums)

    return kernel
