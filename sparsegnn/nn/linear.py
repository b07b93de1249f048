"""Linear maps of dense or sparse features, and their place before or after an aggregation."""

from collections.abc import Iterable
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn import ops
from sparsegnn.compat import has_global_hooks, has_own_hooks, parameter, portable, saves_operands, submodule
from sparsegnn.kernels.convolution import GATHER_COST
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.features import Features, dense, is_dense
from sparsegnn.ops import dense as dense_ops
from sparsegnn.ops.nonzeros import Nonzeros
from sparsegnn.ops.spmm import count_power
from sparsegnn.sparse import SparseMatrix, from_torch_sparse


def affine(x: Features, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. The bias may have a row for each of x."""
    if is_dense(x) or isinstance(x, Nonzeros):
        return dense_ops.linear(x, weight, bias)
    matrix = x if isinstance(x, SparseMatrix) else from_torch_sparse(x)
    if matrix.shape[1] != weight.shape[1]:
        raise ValueError(f"x has {matrix.shape[1]} features but the layer expects {weight.shape[1]}")
    out = ops.spmm(matrix.pattern, matrix.val, dense_ops.transpose(weight))
    return out if bias is None else out + bias


class Linear(torch.nn.Linear):
    """torch's `Linear` that also takes sparse features: a `SparseMatrix` or a torch sparse tensor."""

    def forward(self, input: Features) -> Tensor:
        """From [..., in_features], or a sparse [N, in_features], to a dense [..., out_features]."""
        return affine(input, self.weight, self.bias)


_PLAIN = (torch_geometric.nn.Linear, torch.nn.Linear, Linear)
_PLAIN_WEIGHTS = (torch.nn.Parameter, Tensor)

Map = tuple[Tensor, Tensor | None]  # a weight [F, K] and a bias


def is_plain(module: torch.nn.Module) -> bool:
    """Whether calling `module` is `affine` and nothing else. A lazy module has a hook until its first call."""
    return plain_map(module) is not None


def plain_map(module: Any) -> Map | None:
    """The weight and the bias of a module that `is_plain`, or else None."""
    if type(module) not in _PLAIN or not _runs_forward_alone(module):
        return None
    weight = parameter(module, "weight")
    return (weight, parameter(module, "bias")) if type(weight) in _PLAIN_WEIGHTS else None


def _runs_forward_alone(module: torch.nn.Module) -> bool:
    return not (has_own_hooks(module) or has_global_hooks() or "forward" in module.__dict__)


def linear(module: Any, x: Features, addend: Tensor | None = None) -> Tensor:
    """module(x) + addend, where x may be sparse."""
    if not is_dense(x) and isinstance(getattr(module, "weight", None), torch.nn.UninitializedParameter):
        module(torch.empty(0, x.shape[1], dtype=x.dtype, device=x.device))
    found = plain_map(module)
    if found is None:
        out = module(dense(x))
    elif addend is not None and found[1] is None:
        return affine(x, found[0], addend)
    else:
        out = affine(x, *found)
    return out if addend is None else out + addend


def steps_of(module: Any) -> list[Any]:
    """The modules that a call of `module` calls in turn: those of a plain `Sequential`, or else itself."""
    if type(module) is not torch.nn.Sequential or not _runs_forward_alone(module):
        return [module]
    return [step for child in module for step in steps_of(child)]


def network(steps: Iterable[Any], x: Tensor) -> Tensor:
    """x through each module of `steps`, with the linear maps on our kernels."""
    for step in steps:
        found = plain_map(step)
        x = step(x) if found is None else affine(x, *found)
    return x


def linear_before_aggregation(
    adjacency: Adjacency, x: Features, module: Any, default: bool, copies: bool = False
) -> bool:
    """Whether to apply `module` before aggregating. Where the order is free, the narrower side is aggregated.

    `default` is PyG's order, and `copies` says that mapping first would need `read_by_edges`.
    """
    nodes_come_last = adjacency.node_dim % len(x.shape) == len(x.shape) - 1
    if not adjacency.is_linear or nodes_come_last or not is_plain(module):
        return default
    if not is_dense(x):
        return True
    width_out, width_in = module.weight.shape
    if torch.compiler.is_compiling() or portable():
        return bool(width_out < width_in)
    cost = cost_of_mapping_first(adjacency, x, width_in, width_out, copies)
    return default if cost == 0 else cost < 0


def cost_of_mapping_first(
    adjacency: Adjacency, x: Tensor, width_in: int, width_out: int, copies: bool
) -> int:
    """Beyond that of aggregating first, in multiply-adds. See `linear_before_aggregation`."""
    # Features that need no gradient are aggregated in one direction only.
    passes = 2 if torch.is_grad_enabled() and not x.requires_grad else 1
    (rows, cols), nnz = adjacency.structure.shape, adjacency.structure.nnz
    gathers = nnz * (passes * width_out - width_in)
    if copies and _needs_copy(adjacency, x):
        gathers += cols * width_in
    return gathers * GATHER_COST + (cols - rows) * width_in * width_out


def all_linear_before_aggregation(adjacency: Adjacency, x: Features, modules: Iterable[Any]) -> bool:
    """Whether whole calls of `modules`, and so any bias too, may and should precede the aggregation."""
    return all(
        linear_before_aggregation(adjacency, x, module, default=False) and module.bias is None
        for module in modules
    )


def read_by_edges(adjacency: Adjacency, x: Features) -> Features:
    """x for a linear map that a swapped layer moves ahead of the aggregation.

    PyG's backward reads a gathered copy. So this is a copy too, with zeros for sources that have no edge:
    the caller may change x in place, and a NaN in a row that no edge reads reaches no gradient.
    """
    if not _needs_copy(adjacency, x):
        return x
    has_edges = count_power(adjacency.structure.T, 1.0, adjacency.dtype) > 0
    return torch.where(has_edges[:, None], dense(x), 0)


def _needs_copy(adjacency: Adjacency, x: Features) -> bool:
    return adjacency.call.swapped and saves_operands() and is_dense(x)


def unhooked_maps_reason(layer: Any) -> str | None:
    """PyG skips the hooks of some of a multi-hop layer's `lins`, and only its own code knows which."""
    return "its linear maps have hooks" if any(map(has_own_hooks, submodule(layer, "lins"))) else None
