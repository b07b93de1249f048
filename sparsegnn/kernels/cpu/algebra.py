"""`HostAlgebra` on the CPU."""

from sparsegnn.kernels.cpu.handwritten import gustavson, runs
from sparsegnn.kernels.host_algebra import HostAlgebra


class CpuAlgebra(HostAlgebra):
    """A part of `Cpu`."""

    run_length = staticmethod(runs.run_length)
    run_union = staticmethod(runs.run_union)
    run_intersection = staticmethod(runs.run_intersection)
    product_entries = staticmethod(gustavson.product_entries)
    product_values = staticmethod(gustavson.product_values)
    product_left_gradient = staticmethod(gustavson.product_left_gradient)
