"""Adding values by group."""

from torch import Tensor

from sparsegnn.kernels import sum_dtype


def add_into(slots: Tensor, size: int, val: Tensor) -> Tensor:
    """out[slots[e]] += val[e], for any dtype. The same input gives the same bits, and halves sum in float32."""
    wide = val.to(sum_dtype(val.dtype)) if val.is_floating_point() else val
    zeros = wide.new_zeros((size, *val.shape[1:]))
    # Each is the repeatable one on its device: the other uses atomics there.
    sums = zeros.index_add(0, slots, wide) if val.is_cpu else zeros.index_put((slots,), wide, accumulate=True)
    return sums.to(val.dtype)
