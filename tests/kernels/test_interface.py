"""The helpers that the `kernels` package offers to the rest."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from sparsegnn.kernels import like_entries, like_rows, matches_copy


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float64, torch.bfloat16, torch.complex128, torch.int64, torch.bool],
    ids=str,
)
def test_a_copy_matches_until_one_number_changes(backend, dtype):
    x = torch.randint(2, (7, 6), device=backend.device).to(dtype).T[::2]
    copy = x.clone()
    assert matches_copy(copy, x) and matches_copy(copy[:0], x[:0]) and matches_copy(copy[1, 2], x[1, 2])
    assert not matches_copy(copy, x.T) and not matches_copy(copy, x.real.half())
    x[-1, -1] = not x[-1, -1]
    assert not matches_copy(copy, x)


def test_floats_match_by_their_bits_and_indices_by_their_values(backend):
    x = torch.tensor([torch.nan, 0.0], device=backend.device, requires_grad=True)
    assert matches_copy(x.detach().clone(), x) and not matches_copy(x[1:], torch._neg_view(x[1:]))
    index = torch.tensor([3, 5], device=backend.device)
    assert matches_copy(index.int(), index) and not matches_copy(index.int(), index + 2**32)


def test_room_for_results_is_fake_while_tracing():
    entries = SimpleNamespace(shape=(1 << 20, 5), nnz=9)
    with FakeTensorMode() as mode:
        x = torch.empty(5, 3, 4, dtype=torch.float16)
        rows, per_entry = like_rows(entries, x), like_entries(entries, x)
    assert (rows.shape, rows.dtype, rows.fake_mode) == ((1 << 20, 3, 4), torch.float16, mode)
    assert (per_entry.shape, per_entry.dtype, per_entry.fake_mode) == ((9, 3), torch.float32, mode)
