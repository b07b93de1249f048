"""Which programs run in generated kernels."""

from functools import lru_cache

from sparsegnn.formula import Program, derivative
from sparsegnn.kernels.cuda.generated.body import LARGEST_BLOCK, Body
from sparsegnn.kernels.cuda.generated.indices import lanes
from sparsegnn.kernels.cuda.generated.passes import not_empty, ordered_sums, passes_of

_MOST_PRODUCTS = 4096  # multiply-adds for one entry: the weights and their gradients stay in registers
_MOST_ORDERED_TERMS = 32  # each is printed on its own


@lru_cache(maxsize=1024)
def fits(origin: Program) -> bool:
    """Whether the blocks of a program and of its derivatives fit in registers.

    The first derivative turns every broadcast into a sum and every slice into a `cat`. Later ones turn them
    back, so they are not measured.
    """
    if origin.products > _MOST_PRODUCTS:
        return False
    origin = Program(list(not_empty(origin).values()))
    if sum(node.args[0].size // node.size for node in ordered_sums(origin, False)) > _MOST_ORDERED_TERMS:
        return False
    needs = (True,) * (max(origin.slots, default=-1) + 1)
    backward, _ = derivative.gradients(origin, needs, (True,) * len(origin.outputs))
    bodies = (Body(walk) for program in (origin, backward) for walk in passes_of(program, False))
    return all(lanes(block) <= LARGEST_BLOCK for body in bodies for block in body.blocks)
