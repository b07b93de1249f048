"""Linear maps of dense or sparse features, and their place before or after an aggregation."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn import ops
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.pyg import has_hooks
from sparsegnn.ops import dense as dense_ops
from sparsegnn.sparse import SparseMatrix, from_torch_sparse

Features = Tensor | SparseMatrix  # a tensor may be sparse too


def is_dense(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.layout is torch.strided


def dense(x: Features) -> Tensor:
    return x if is_dense(x) else x.to_dense()


def affine(x: Features, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. The bias may have a row for each of x."""
    if is_dense(x):
        return dense_ops.linear(x, weight, bias)
    matrix = x if isinstance(x, SparseMatrix) else from_torch_sparse(x)
    if matrix.shape[1] != weight.shape[1]:
        raise ValueError(f"x has {matrix.shape[1]} features but the layer expects {weight.shape[1]}")
    out = ops.spmm(matrix.pattern, matrix.val, dense_ops.transpose(weight))
    return out if bias is None else out + bias


class Linear(torch.nn.Linear):
    """torch's `Linear` that also takes sparse features: a `SparseMatrix` or a torch sparse tensor."""

    def forward(self, input: Features) -> Tensor:
        return affine(input, self.weight, self.bias)


_PLAIN = (torch_geometric.nn.Linear, torch.nn.Linear, Linear)


def is_plain(module: torch.nn.Module) -> bool:
    """Whether calling `module` is `affine` and nothing else. A lazy module has a hook until its first call."""
    return (
        type(module) in _PLAIN
        and not has_hooks(module)
        and "forward" not in module.__dict__
        and type(module.weight) in (torch.nn.Parameter, Tensor)
    )


def linear(module: Any, x: Features, addend: Tensor | None = None) -> Tensor:
    """module(x) + addend, where x may be sparse."""
    if not is_dense(x) and isinstance(getattr(module, "weight", None), torch.nn.UninitializedParameter):
        module(torch.empty(0, x.shape[1], dtype=x.dtype, device=x.device))
    if not is_plain(module):
        out = module(dense(x))
    elif addend is not None and module.bias is None:
        return affine(x, module.weight, addend)
    else:
        out = affine(x, module.weight, module.bias)
    return out if addend is None else out + addend


def network(module: Any, x: Tensor) -> Tensor:
    """module(x), with the linear maps of a plain `Sequential` on our kernels."""
    if type(module) is not torch.nn.Sequential or has_hooks(module) or "forward" in module.__dict__:
        return affine(x, module.weight, module.bias) if is_plain(module) else module(x)
    for step in module:
        x = network(step, x)
    return x


def maps_first(adjacency: Adjacency, x: Features, module: Any, otherwise: bool) -> bool:
    """Whether to apply `module` before aggregating. Where the order is free, the narrower side is aggregated."""
    if not (
        adjacency.is_linear and is_plain(module) and adjacency.node_dim % len(x.shape) < len(x.shape) - 1
    ):
        return otherwise
    if not is_dense(x):
        return True
    width_out, width_in = module.weight.shape
    if torch.compiler.is_compiling():
        return bool(width_out < width_in)
    # Features that need no gradient are aggregated in one direction only.
    passes = 2 if torch.is_grad_enabled() and not x.requires_grad else 1
    (rows, cols), nnz = adjacency.structure.shape, adjacency.structure.nnz
    gathers = nnz * (passes * width_out - width_in) * 8  # a gathered number costs about 8 multiply-adds
    cost = gathers + (cols - rows) * width_in * width_out
    return otherwise if cost == 0 else cost < 0


def all_map_first(adjacency: Adjacency, x: Features, modules: Iterable[Any]) -> bool:
    """Whether whole calls of `modules`, and so any bias too, may and should precede the aggregation."""
    return all(
        maps_first(adjacency, x, module, otherwise=False) and module.bias is None for module in modules
    )


def neighbours_and_root(
    adjacency: Adjacency, source: Features, module: Any, target: Features | None, root: Any
) -> Tensor:
    """module(A source) + root(target), in the cheaper order. Either of the last two may be None."""
    if not maps_first(adjacency, source, module, otherwise=False):
        out = linear(module, adjacency.apply(dense(source)))
        return out if target is None or root is None else linear(root, target, out)
    addend = module.bias if target is None or root is None else linear(root, target, module.bias)
    return adjacency.apply(affine(source, module.weight), addend)
