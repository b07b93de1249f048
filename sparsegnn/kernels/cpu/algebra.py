"""`HostAlgebra` on the CPU."""

from sparsegnn.kernels.cpu.handwritten import gustavson, runs
from sparsegnn.kernels.host_algebra import HostAlgebra


class CpuAlgebra(HostAlgebra):
    """A part of `Cpu`."""

    run_length = staticmethod(runs.run_length)
    align_runs = staticmethod(runs.align_runs)
    run_union = staticmethod(runs.run_union)
    union_slots = staticmethod(runs.union_slots)
    union_sum = staticmethod(runs.union_sum)
    run_intersection = staticmethod(runs.run_intersection)
    product = staticmethod(gustavson.product)
    product_values = staticmethod(gustavson.product_values)
    product_left_gradient = staticmethod(gustavson.product_left_gradient)
