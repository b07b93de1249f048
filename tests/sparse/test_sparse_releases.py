"""Matrices and patterns that an earlier release saved still load."""

from pathlib import Path

import pytest
import torch

import sparsegnn.sparse as sp

SAVED = Path(__file__).parents[1] / "fixtures" / "release-0.1.0" / "matrices.pt"


@pytest.mark.parametrize("weights_only", [True, False])
def test_saved_matrices_load(weights_only):
    saved = torch.load(SAVED, weights_only=weights_only)
    A, D, pattern = saved["matrix"], saved["diagonal"], saved["pattern"]
    assert type(A) is sp.SparseMatrix and A.val.requires_grad
    assert (A.shape, A.indices().tolist(), A.val.tolist()) == ((2, 3), [[1, 0, 1], [2, 1, 2]], [1, 2, 3])
    assert D.is_diag() and (D @ A).val.tolist() == [4, 4, 12]  # scaled in order, so D is known to be diagonal
    assert (pattern.shape, pattern.row.tolist(), pattern.col.tolist()) == ((3, 2), [2, 1, 2], [1, 0, 1])
