"""The code generator: any `Program` as kernels.

`passes` divides a program into walks over the edges. `kernel` writes the LLVM IR of one, from the `values` of its
nodes, which lie in the registers of `loops` and are read from `buffers`. `launch` runs them.
"""

from sparsegnn.kernels.cpu.generated.launch import evaluate
from sparsegnn.kernels.cpu.generated.passes import is_worthwhile

__all__ = ["evaluate", "is_worthwhile"]
