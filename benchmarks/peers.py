"""A graph in the form that suits each peer best."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from benchmarks.graphs import Graph
from benchmarks.registry import Run

_PER_EDGE_BYTES = {"cpu": 1.6e9, "cuda": 12e9}


def fits(graph: Graph, width: int, compiled: bool = False) -> bool:
    """Whether there is memory for PyG's several tensors of [E, width].

    Compiling may fuse them away. A GPU that runs out only raises an error, so there it is always worth a try.
    """
    device = graph.edge_index.device.type
    return (compiled and device == "cuda") or graph.edges * width * 4 < _PER_EDGE_BYTES[device]


def row_order(graph: Graph) -> Tensor:
    """The edges sorted by target and source. Peers are given their values in this order, outside the timing."""
    source, target = graph.edge_index
    return (target * graph.nodes + source).argsort(stable=True)


def csr(graph: Graph, values: Tensor, index_dtype: torch.dtype = torch.int32) -> Tensor:
    """torch's CSR `adj_t` for values in edge order."""
    order, (source, target) = row_order(graph), graph.edge_index
    indptr = torch.nn.functional.pad(target.bincount(minlength=graph.nodes).cumsum(0), (1, 0))
    size = (graph.nodes, graph.nodes)
    return torch.sparse_csr_tensor(indptr.to(index_dtype), source[order].to(index_dtype), values[order], size)


def pyg_csr(graph: Graph, dtype: torch.dtype, normalized: bool) -> Tensor:
    """The CSR `adj_t` for PyG's layers: of ones, or with GCN's self-loops and normalisation."""
    values = torch.ones(graph.edges, dtype=dtype, device=graph.edge_index.device)
    if not normalized:
        return csr(graph, values, torch.int64)
    edge_index, values = gcn_norm(graph.edge_index, values, graph.nodes)
    return csr(graph._replace(edge_index=edge_index), values)


def sparse_tensor(graph: Graph, values: Tensor | None = None) -> Any:
    """torch_sparse's `adj_t` with all its caches filled."""
    from torch_sparse import SparseTensor

    source, target = graph.edge_index
    return SparseTensor(
        row=target, col=source, value=values, sparse_sizes=(graph.nodes, graph.nodes)
    ).fill_cache_()


def dgl_graph(graph: Graph, loops: bool = False) -> Any:
    """An int32 DGL graph with all its formats built."""
    import dgl

    result = dgl.graph(tuple(graph.edge_index.int()), num_nodes=graph.nodes)
    result = result.add_self_loop() if loops else result
    result.create_formats_()
    return result


def training(forward: Run, inputs: list[Tensor], grad: Tensor, compared: int | None = None) -> Run:
    """Forward and backward. The result holds the output and the first `compared` gradients."""

    def run() -> list[Tensor]:
        out = forward()
        return [out, *torch.autograd.grad(out, inputs, grad.view_as(out), allow_unused=True)[:compared]]

    return run


def checked_in_order(run: Run, reorder: Callable[[Any], Any]) -> Run:
    """`run`, whose first result, the one that is compared and not timed, goes through `reorder`."""
    pending = [reorder]
    return lambda: pending.pop()(run()) if pending else run()
