"""What the layers with `GCNConv`'s options `normalize`, `add_self_loops` and `cached` share."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sparsegnn.compat import tracing, under_functorch
from sparsegnn.nn import pyg
from sparsegnn.nn.adjacency import Adjacency, Form
from sparsegnn.nn.features import Features
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.pattern import Pattern

# From the weights in a cache of PyG's to the unweighted graph that they were computed from. Normalising that
# pattern again costs nothing per edge, whereas the cache would be compared and its weights read on every call.
_unweighted = WeakTensorKeyDictionary()


class NormalizedLayer(Layer):
    """A layer that applies D^-1/2 (A + I) D^-1/2."""

    def _normalized(
        self,
        graph: Graph,
        x: Features,
        edge_weight: Tensor | None,
        improved: bool = False,
        exact: bool = False,
    ) -> Adjacency:
        """The adjacency under this layer's options. See `Adjacency.without_loops` for `exact`."""
        if not self.normalize:
            return self._adjacency(graph, x, edge_weight)
        if self._follows_pyg_cache(graph):
            if self.cached and pyg.cached_graph(self, graph) is None:
                self._fill_cache(graph, x, edge_weight, improved)
            if (cache := pyg.cached_graph(self, graph)) is not None:
                graph, edge_weight = cache
                pattern = self._unweighted_original(edge_weight, x)
                if pattern is None:
                    return self._adjacency(graph, x, edge_weight)
                graph, edge_weight = pattern, None
        adjacency = self._adjacency(graph, x, edge_weight)
        if self._swapped and adjacency.call.form is Form.EDGES and edge_weight is None:
            improved = False  # PyG has no weights to put the 2 in
        return adjacency.normalized(self.add_self_loops, fill=2.0 if improved else 1.0, exact=exact)

    def _fill_cache(self, graph: Graph, x: Features, edge_weight: Tensor | None, improved: bool) -> None:
        adjacency = self._adjacency(graph, x, edge_weight)  # which checks them
        weights = pyg.cache_graph(self, graph, edge_weight, x, improved)
        # Without self-loops, PyG caches the caller's own edge_index, and so sees later writes to it.
        private = self.add_self_loops and not (tracing() or under_functorch())
        if private and edge_weight is None and adjacency.call.form is Form.EDGES:
            _unweighted[weights] = Pattern.wrap(adjacency.as_given)

    def _unweighted_original(self, weights: Tensor | None, x: Features) -> Pattern | None:
        if (
            weights is None
            or tracing()
            or self.explain
            or weights.dtype != x.dtype
            or not self.add_self_loops
        ):
            return None
        pattern = _unweighted.get(weights)
        return pattern if pattern is not None and pattern.shape[0] == x.shape[self.node_dim] else None
