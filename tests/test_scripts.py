"""Each script of the benchmarks trains to PyG's losses after `accelerate`."""

import pytest
import torch

from benchmarks.cases.scripts import first_losses
from benchmarks.scripts import SCRIPTS


@pytest.mark.parametrize("name", SCRIPTS)
def test_losses_match_pyg_s(name):
    given = SCRIPTS[name][1]()
    ours, theirs = (torch.tensor(first_losses(given, swap, steps=3)) for swap in (True, False))
    # Adam turns the rounding of a gradient near 0 into a whole step.
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=0)
