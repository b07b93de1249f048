import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import (
    all_linear_before_aggregation,
    linear,
    unhooked_maps_reason,
)
from sparsegnn.ops.checks import as_tensor_like
from sparsegnn.ops.spmm import row_sums


class ChebConv(Layer, torch_geometric.nn.ChebConv):
    """X' = sum_k T_k(2 L / lambda_max - I) X W_k + b, for the Chebyshev polynomials T_k and the Laplacian L."""

    _swap_reason = staticmethod(unhooked_maps_reason)

    @with_fallback
    def forward(
        self,
        x: Features,
        edge_index: Graph,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: Tensor | float | None = None,
    ) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, out_channels].

        `lambda_max` is L's largest eigenvalue: a number, or one for each graph that `batch` [N] numbers.
        """
        laplacian = self._laplacian(self._adjacency(edge_index, x, edge_weight), batch, lambda_max)
        lins = list(self.lins)
        if all_linear_before_aggregation(laplacian, x, lins):  # Clenshaw's recurrence
            out, before = linear(lins[-1], x), None
            for k in reversed(range(len(lins) - 1)):
                term = linear(lins[k], x) if before is None else linear(lins[k], x) - before
                out, before = laplacian.apply(2 * out if k else out, term), out
        else:
            hop, before, out = dense(x), None, linear(lins[0], x)
            for lin in lins[1:]:
                after = laplacian.apply(hop) if before is None else 2 * laplacian.apply(hop) - before
                before, hop = hop, after
                out = linear(lin, hop, out)
        return out if self.bias is None else out + self.bias

    def _laplacian(
        self, adjacency: Adjacency, batch: Tensor | None, lambda_max: Tensor | float | None
    ) -> Adjacency:
        """2 L / lambda_max - I. Degrees are those of edge_index[0], whatever the flow."""
        adjacency = adjacency.with_own_values().without_loops(exact=True)
        structure = adjacency.as_given.T
        outgoing, nodes = adjacency.replace(structure=structure), structure.shape[0]

        def build() -> Tensor:
            if self.normalization is None:
                off, diagonal = outgoing, row_sums(structure, outgoing.values, outgoing.dtype)
            else:
                symmetric = self.normalization == "sym"
                scale = outgoing.degree_power(-0.5 if symmetric else -1.0)
                off, diagonal = outgoing.scaled(scale, scale if symmetric else None), outgoing.full(nodes, 1)
            values = torch.cat([-off.weights(), diagonal])
            largest = 2 * values.max() if lambda_max is None else as_tensor_like(values, lambda_max)
            if batch is not None and largest.numel() > 1:
                largest = largest[batch][structure.with_loops().row.long()]
            identity = torch.cat([outgoing.full(structure.nnz, 0), outgoing.full(nodes, 1)])
            return 2 * values / largest.masked_fill(largest == 0, torch.inf) - identity

        if lambda_max is None and adjacency.values is None:
            values = structure.derived(("laplacian", self.normalization, adjacency.dtype), build)
        else:
            values = build()
        return adjacency.replace(values=None).plus_loops().replace(values=values)
