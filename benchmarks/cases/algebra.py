"""The sparse algebra, `TrainableSparseMatrix` and `SparseLinear`."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import sparsegnn.sparse as sp
from benchmarks import peers
from benchmarks.cases.products import Inputs, trainable_contenders
from benchmarks.graphs import Graph
from benchmarks.registry import OURS, Case, Run, Settings, SetUp, suite
from sparsegnn import Pattern
from sparsegnn.nn import SparseLinear, TrainableSparseMatrix


def _summary(result: Any) -> Tensor:
    """A result of any library as a dense tensor. A sparse one is multiplied by a fixed vector."""
    if isinstance(result, np.ndarray):
        return torch.from_numpy(result)
    if isinstance(result, Tensor) and result.layout is torch.strided:
        return result.cpu()
    A = sp.from_scipy(result) if scipy.sparse.issparse(result) else result
    return sp.spmm(A, torch.arange(A.shape[1], device=A.device).cos().to(A.dtype)).cpu()


def _csr(A: sp.SparseMatrix) -> Tensor:
    """torch's CSR with int32 indices, its fastest."""
    x = sp.to_torch_sparse_csr(sp.val_like(A, A.val.detach()))
    return torch.sparse_csr_tensor(x.crow_indices().int(), x.col_indices().int(), x.values(), x.shape)


def _coo(A: sp.SparseMatrix) -> Tensor:
    return sp.to_torch_sparse_coo(A).coalesce()


def _unseen(A: sp.SparseMatrix) -> sp.SparseMatrix:
    """A with nothing cached on its pattern."""
    return sp.SparseMatrix(Pattern(A.pattern.structure.row, A.pattern.structure.col, A.shape), A.val)


def _timed(function: Callable[..., Any], convert: Callable[..., Any], *matrices: sp.SparseMatrix) -> SetUp:
    return lambda: peers.checked_in_order(partial(function, *map(convert, matrices)), _summary)


def _same(A: sp.SparseMatrix) -> sp.SparseMatrix:
    return A


@suite
def algebra(settings: Settings) -> Iterator[Case]:
    """Each operation on a fixed pattern, as in training; those that make a pattern also on a new one."""
    for graph in settings.graphs("pubmed", "skewed-100k-500k"):
        values = torch.rand(graph.edges, device=settings.device, dtype=settings.dtype)
        A = sp.from_edge_index(graph.edge_index, values, graph.nodes).coalesce()
        near = sp.from_coo(
            A.row, (A.col + A.row % 2) % graph.nodes, values, A.shape
        ).coalesce()  # half overlap
        x = torch.randn(graph.nodes, 64, device=settings.device, dtype=settings.dtype)

        def case(
            group: str, name: str, ours: Any, theirs: Any, on_scipy: Any, *matrices: sp.SparseMatrix
        ) -> Case:
            contenders = {
                OURS: _timed(ours, _same, *matrices),
                "torch CSR": _timed(theirs, _csr, *matrices),
                "torch COO": _timed(theirs, _coo, *matrices),
            }
            if on_scipy is not None and settings.has("scipy") and settings.dtype.itemsize > 2:
                contenders["SciPy"] = _timed(on_scipy, partial(sp.to_scipy, format="csr"), *matrices)
            return Case(group, name, contenders)

        fixed, name = "Algebra, fixed pattern", graph.name
        yield case(
            fixed,
            f"{name}, A @ x",
            lambda A, x=x: A @ x,
            lambda A, x=x: A @ x,
            lambda A, x=x: A @ x.numpy(),
            A,
        )
        yield case(
            fixed,
            f"{name}, row sums",
            lambda A: A.sum(1),
            lambda A: A.sum(1, keepdim=True).to_dense()[:, 0],
            lambda A: A.sum(1),
            A,
        )
        yield case(fixed, f"{name}, softmax", sp.softmax, partial(torch.sparse.softmax, dim=1), None, A)
        for symbol, function in ("+", operator.add), ("*", operator.mul), ("@", operator.matmul):
            yield case(fixed, f"{name}, A {symbol} B", function, function, function, A, near)
            ours = lambda A, B, function=function: function(_unseen(A), _unseen(B))  # noqa: E731
            yield case("Algebra, unseen pattern", f"{name}, A {symbol} B", ours, function, function, A, near)


@suite
def trainable_matrix(settings: Settings) -> Iterator[Case]:
    size = 10**4
    places = torch.randint(size**2, (1_010_000,), device=settings.device).unique()
    places = places[torch.randperm(len(places))[: 10**6]].sort().values
    indices = torch.stack([places // size, places % size])
    for width in settings.widths or [3, 64]:
        given = Inputs(settings, Graph("", indices.flip(0), size), width)
        matrix = TrainableSparseMatrix(indices, given.values, size)
        ours = partial(peers.training, partial(matrix, given.x), [given.x, matrix.values], given.other)
        contenders = trainable_contenders(given, ours)
        name = f"10k x 10k, 1M entries, width {width}"
        yield Case("TrainableSparseMatrix, forward + backward", name, contenders, memory=True)


def _without_grad(function: Callable[..., Tensor], *args: Any) -> Run:
    return torch.no_grad()(partial(function, *args))


def _csr_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias[:, None], weight, x.T).T  # left transposed, which saves it a copy


def _csr_training(layer: SparseLinear, x: Tensor, grad: Tensor) -> Run:
    """The same gradients by hand, with the transposed weight prepared outside the timing."""
    weight, transposed = _csr(layer.matrix()), _csr(layer.matrix().T)

    @torch.no_grad()
    def run() -> list[Tensor]:
        d_values = torch.sparse.sampled_addmm(
            weight, grad.T.contiguous(), x.T.contiguous().T, beta=0
        ).values()
        return [_csr_linear(x, weight, layer.bias), (transposed @ grad.T).T, grad.sum(0), d_values]

    return run


def _dense_training(layer: SparseLinear, x: Tensor, grad: Tensor) -> Run:
    weight = layer.matrix().to_dense().detach().requires_grad_()
    run = peers.training(
        partial(torch.nn.functional.linear, x, weight, layer.bias), [x, layer.bias, weight], grad
    )
    return peers.checked_in_order(run, lambda results: [*results[:3], results[3][tuple(layer.indices)]])


@suite
def sparse_linear(settings: Settings) -> Iterator[Case]:
    options = {"device": settings.device, "dtype": settings.dtype}
    shapes = [(4096, 4096, 1), (4096, 4096, 32), (4096, 4096, 256), (3072, 768, 512), (1024, 1024, 256)]
    sweep = [(zeros, 3072, 768, 512) for zeros in (0.5, 0.7, 0.8, 0.9, 0.99)]
    for zeros, rows, cols, batch in [(0.95, *shape) for shape in shapes] + sweep:
        weight = torch.randn(rows, cols, **options) * (
            torch.rand(rows, cols, device=settings.device) >= zeros
        )
        layer = SparseLinear(weight, torch.randn(rows, **options))
        x, grad = torch.randn(batch, cols, **options, requires_grad=True), torch.randn(batch, rows, **options)
        group, name = (
            "SparseLinear" + (" at 95% zeros" if zeros == 0.95 else " by sparsity"),
            f"{cols} to {rows}, batch {batch}, {zeros:.0%} zeros",
        )
        forward = {
            OURS: partial(_without_grad, layer, x),
            "dense": partial(_without_grad, torch.nn.functional.linear, x, weight, layer.bias),
            "torch CSR": partial(_without_grad, _csr_linear, x, _csr(layer.matrix()), layer.bias),
        }
        yield Case(f"{group}, forward", name, forward)
        both = {
            OURS: partial(peers.training, partial(layer, x), [x, layer.bias, layer.values], grad),
            "dense": partial(_dense_training, layer, x, grad),
            "torch CSR": partial(_csr_training, layer, x, grad),
        }
        yield Case(f"{group}, forward + backward", name, both)
