"""SpMM and SDDMM. Our side looks its graph up from `edge_index` on every call, with values in edge order."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch_geometric.nn import SimpleConv

from benchmarks import peers
from benchmarks.graphs import STANDARD, Graph
from benchmarks.registry import OURS, Case, Run, Settings, SetUp, suite
from sparsegnn import Pattern, ops

WIDTHS = (7, 40, 64, 100)


class Inputs:
    """One graph and width, with a set-up method for each contender."""

    def __init__(self, settings: Settings, graph: Graph, width: int) -> None:
        self.settings, self.graph, self.width = settings, graph, width
        self.name = f"{graph.name}, width {width}"
        options = {"device": settings.device, "dtype": settings.dtype}
        self.x, self.other = (torch.randn(graph.nodes, width, **options) for _ in range(2))
        self.values = torch.rand(graph.edges, **options)
        # On a GPU the look-up would wait for the device, which no peer does: there a Pattern is passed.
        self.fixed = Pattern.from_edge_index(graph.edge_index, graph.nodes) if self.x.is_cuda else None

    def pattern(self) -> Pattern:
        return self.fixed or Pattern.from_edge_index(self.graph.edge_index, self.graph.nodes)

    def cases(self, group: str, contenders: dict[str, SetUp]) -> Iterator[Case]:
        """With the look-up, and then without it."""
        yield Case(group, self.name, contenders)
        if self.fixed is None:
            self.fixed = self.pattern()
            yield Case(f"{group}, given a Pattern", self.name, contenders)

    def contenders(self, ours: SetUp, **others: SetUp) -> dict[str, SetUp]:
        usable = {
            "torch": True,
            "pyg": peers.fits(self.graph, self.width),
            "compiled": self.settings.compiled and peers.fits(self.graph, self.width, compiled=True),
            "dgl": self.settings.has("dgl"),
            "torch_sparse": self.settings.has("torch_sparse"),
        }
        names = {"torch": "torch.sparse", "pyg": "PyG", "compiled": "PyG compiled", "dgl": "DGL"}
        return {OURS: ours} | {names.get(key, key): set_up for key, set_up in others.items() if usable[key]}


def _all(settings: Settings) -> Iterator[Inputs]:
    for graph, widths in settings.sizes(STANDARD, WIDTHS):
        for width in widths:
            yield Inputs(settings, graph, width)


def _ours(given: Inputs) -> Run:
    return lambda: ops.spmm(given.pattern(), given.values, given.x)


def _pyg(given: Inputs, compiled: bool = False) -> Run:
    layer = torch.compile(SimpleConv(), dynamic=False) if compiled else SimpleConv()
    torch.compiler.reset()
    return partial(layer, given.x, given.graph.edge_index, given.values)


def _dgl(given: Inputs) -> Run:
    import dgl.ops

    return partial(dgl.ops.u_mul_e_sum, peers.dgl_graph(given.graph), given.x, given.values)


@suite
def spmm(settings: Settings) -> Iterator[Case]:
    for given in _all(settings):
        graph, x, values = given.graph, given.x, given.values
        contenders = given.contenders(
            partial(_ours, given),
            torch=lambda graph=graph, x=x, values=values: partial(torch.mm, peers.csr(graph, values), x),
            dgl=partial(_dgl, given),
            torch_sparse=lambda graph=graph, x=x, values=values: partial(
                peers.sparse_tensor(graph, values).matmul, x
            ),
        )
        yield from given.cases("SpMM forward", contenders)


def _sampled_addmm(given: Inputs) -> Run:
    mask, back = peers.csr(given.graph, given.values), peers.row_order(given.graph).argsort()

    def run() -> Tensor:
        return torch.sparse.sampled_addmm(mask, given.other, given.x.T, beta=0).values()

    return peers.checked_in_order(run, lambda values: values[back])


def _dgl_sddmm(given: Inputs) -> Run:
    import dgl.ops

    return partial(dgl.ops.u_dot_v, peers.dgl_graph(given.graph), given.x, given.other)


@suite
def sddmm(settings: Settings) -> Iterator[Case]:
    for given in _all(settings):
        contenders = given.contenders(
            lambda given=given: lambda: ops.sddmm(given.pattern(), given.other, given.x),
            torch=partial(_sampled_addmm, given),
            dgl=partial(_dgl_sddmm, given),
        )
        yield from given.cases("SDDMM forward", contenders)


def _trained(set_up: SetUp, given: Inputs) -> Run:
    return peers.training(set_up(given), [given.x, given.values], given.other)


def _trained_in_row_order(given: Inputs, use_torch_sparse: bool) -> Run:
    graph, x, back = given.graph, given.x, peers.row_order(given.graph).argsort()
    if use_torch_sparse:
        matrix = peers.sparse_tensor(graph, given.values.detach())
        leaf = matrix.storage.value().requires_grad_()
        forward = partial(matrix.matmul, x)
    else:  # with `reduce`, the CPU's value gradient stays on the pattern
        leaf = peers.csr(graph, given.values.detach(), torch.int64).requires_grad_()
        forward = partial(torch.sparse.mm, leaf, x, *(["sum"] if x.is_cpu else []))
    run = peers.training(forward, [x, leaf], given.other)
    return peers.checked_in_order(
        run, lambda r: [*r[:2], (r[2] if use_torch_sparse else r[2].values())[back]]
    )


def trainable_contenders(given: Inputs, ours: SetUp) -> dict[str, SetUp]:
    """`ours`, and each peer's product with the gradients of `given.x` and `given.values`."""
    given.x.requires_grad_()
    given.values.requires_grad_()
    return given.contenders(
        ours,
        torch=partial(_trained_in_row_order, given, False),
        pyg=partial(_trained, _pyg, given),
        compiled=partial(_trained, partial(_pyg, compiled=True), given),
        dgl=partial(_trained, _dgl, given),
        torch_sparse=partial(_trained_in_row_order, given, True),
    )


@suite
def trainable_spmm(settings: Settings) -> Iterator[Case]:
    for given in _all(settings):
        contenders = trainable_contenders(given, partial(_trained, _ours, given))
        yield Case("Trainable SpMM, forward + backward", given.name, contenders, memory=given.width == 64)
