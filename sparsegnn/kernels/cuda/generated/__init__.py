"""The code generator: a `Program` printed as Triton kernels.

`passes` divides the outputs among kernels. `body` prints their values at the `indices` of a block, `layout`
fits the blocks to the threads, `source` puts the loops around them, and `run` compiles and launches.
"""

from sparsegnn.kernels.cuda.generated.limits import fits
from sparsegnn.kernels.cuda.generated.run import evaluate

__all__ = ["evaluate", "fits"]
