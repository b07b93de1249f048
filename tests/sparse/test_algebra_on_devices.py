"""The algebra off the CPU: on this machine's accelerator, or else on a simulated one."""

import pytest
import torch
from device_checks import assert_as_on_the_cpu, simulated_run, with_gradients
from device_checks import like_mps as like_mps

from sparsegnn import sparse as sp

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")
test_on_a_simulated_device = simulated_run(__file__)

ALGEBRA = {
    "A @ x": lambda A, B, x: A @ x,
    "x @ A": lambda A, B, x: x.T @ A,
    "A @ B": lambda A, B, x: A @ B,
    "diagonal": lambda A, B, x: sp.diag(x[:, 0]) @ A,
    "A + B": lambda A, B, x: A + B,
    "A * B": lambda A, B, x: A * B,
    "A / B": lambda A, B, x: A / sp.val_like(A, B.val.exp()),
    "sddmm": lambda A, B, x: sp.sddmm(A, x, x.T),
    "masked_matmul": lambda A, B, x: sp.masked_matmul(x, x.T, A.indices()),
    "broadcast": lambda A, B, x: sp.sp_mul_v(A, x[:, 0]),
    "softmax": lambda A, B, x: A.softmax(0),
    "coalesce": lambda A, B, x: A.coalesce(),
    "to_dense": lambda A, B, x: A.to_dense(),
    "index_select": lambda A, B, x: A.index_select(0, [2, 0, 2, 2, 2, 2]),
    "range_select": lambda A, B, x: A.range_select(1, slice(1, 4)),
    "sample": lambda A, B, x: A.sample(0, 1000).to_dense(),
    "compact": lambda A, B, x: A.compact(0, [3])[0],
    **{how: lambda A, B, x, how=how: A.reduce(1, how) for how in ("sum", "smean", "smax", "smin", "sprod")},
}


@pytest.mark.parametrize("name", ALGEBRA)
def test_algebra(accelerator, name):
    indices, numbers = torch.randint(5, (2, 2, 60)), (torch.randn(60), torch.randn(60), torch.randn(5, 3))

    def compute(device):
        a, b, x = inputs = [x.to(device, copy=True).requires_grad_() for x in numbers]
        A, B = (sp.spmatrix(at.to(device), val, (5, 5)) for at, val in zip(indices, (a, b), strict=True))
        return with_gradients(ALGEBRA[name](A, B, x), inputs)

    assert_as_on_the_cpu(accelerator, compute, repeatable=name != "sprod")


@pytest.mark.parametrize("replace", [False, True])
def test_sampling_follows_the_weights(accelerator, replace):
    rows, device = 2000, accelerator.device
    places = torch.arange(3 * rows, device=device)
    A = sp.from_coo(places // 3, places % 3, torch.tensor([0.0, 1.0, 3.0], device=device).repeat(rows))
    drawn = A.sample(0, 1, replace=replace, bias=True)
    assert drawn.device == device and drawn.row.tolist() == list(range(rows))
    assert (drawn.col.bincount() / rows).tolist() == pytest.approx([0, 0.25, 0.75], abs=0.04)
