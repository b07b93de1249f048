"""Products with dense tensors in dgl.sparse's layout. It has heads last, where `ops` has them before the width."""

from torch import Tensor

from sparsegnn import ops
from sparsegnn.pattern import Pattern
from sparsegnn.pattern.pattern import check_dense


def spmm(pattern: Pattern, val: Tensor, X: Tensor) -> Tensor:
    """The product with X, which is [M], [M, F] or [M, F, H]. Values [E, H] need the last."""
    check_dense("X", X)
    rows, cols = pattern.shape
    heads = val.shape[1:]
    if (
        X.dim() not in ((3,) if heads else (1, 2, 3))
        or X.shape[0] != cols
        or (heads and X.shape[2:] != heads)
    ):
        valid = f"[{cols}, F, {heads[0]}]" if heads else f"[{cols}], [{cols}, F] or [{cols}, F, H]"
        raise ValueError(
            f"X must have shape {valid} for a {rows} x {cols} matrix with val of shape "
            f"{list(val.shape)}, got {list(X.shape)}"
        )
    val = factors(val, X)
    if heads:
        return ops.spmm(pattern, val, X.transpose(1, 2)).transpose(1, 2).contiguous()
    return ops.spmm(pattern, val, X[:, None]).squeeze(1) if X.dim() == 1 else ops.spmm(pattern, val, X)


def sddmm(pattern: Pattern, X1: Tensor, X2: Tensor) -> Tensor:
    """X1 @ X2 at each entry: [E], or [E, H] for X1 [N, F, H] and X2 [F, M, H]."""
    check_dense("X1", X1)
    check_dense("X2", X2)
    rows, cols = pattern.shape
    if X1.dim() == X2.dim() and X1.dim() in (1, 2, 3):
        a, b = (X1[:, None], X2[:, None]) if X1.dim() == 1 else (X1.movedim(1, -1), X2.movedim(0, -1))
        if a.shape[0] == rows and b.shape[0] == cols and a.shape[1:] == b.shape[1:]:
            return ops.sddmm(pattern, a, b)
    raise ValueError(
        f"X1 and X2 must have shapes [{rows}, F] and [F, {cols}], [{rows}] and [{cols}], or "
        f"[{rows}, F, H] and [F, {cols}, H] for a {rows} x {cols} matrix, "
        f"got {list(X1.shape)} and {list(X2.shape)}"
    )


def factors(val: Tensor, X: Tensor) -> Tensor:
    """Values as factors of X: whole numbers and booleans take its dtype."""
    return val if val.is_floating_point() or val.is_complex() else val.to(X.dtype)
