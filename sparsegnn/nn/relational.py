"""What the layers with a weight matrix for each relation share."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import autocast_dtype, inside_compiled_call, submodule, tracing, under_functorch
from sparsegnn.nn.adjacency import Form
from sparsegnn.nn.fallback import REDUCTIONS, Unsupported
from sparsegnn.nn.graphs import Graph, in_pyg_form, is_pyg_form, parse
from sparsegnn.nn.layer import Layer
from sparsegnn.ops.checks import PLAIN_TYPES
from sparsegnn.ops.nonzeros import Nonzeros
from sparsegnn.ops.typed import Typed
from sparsegnn.pattern import Structure
from sparsegnn.pattern.pattern import structure_of_entries

Relation = tuple[str, str, str]  # the type of its sources, its name, and the type of its targets


class RelationalLayer(Layer):
    """It gives PyG's results whether it is swapped or imported, and has a fast path for eager calls only."""

    def _fall_back(self, reason: str, arguments: dict[str, Any]) -> Any:
        name = self._pyg_class.__name__
        if not tracing():
            if self._strict:
                raise RuntimeError(f"{name} was accelerated with strict=True, but needs PyG's path: {reason}")
            if self._fallback_reason() is None:
                self._last_fallback = reason
        if not (self._swapped and all(map(is_pyg_form, _graphs_among(arguments)))):
            arguments = in_pyg_form(name, arguments, weights=False, size="size" in arguments)
        return self._pyg_class.forward(self, **arguments)

    @property
    def _reduce(self) -> str:
        return REDUCTIONS[type(submodule(self, "aggr_module"))]

    def _begin(self, weight: Tensor, *features: Any) -> None:
        """Require an eager call, on plain [N, F] features in the dtype of `weight`."""
        if tracing() or inside_compiled_call() or under_functorch() or weight.is_meta:
            raise Unsupported("it is being traced or transformed")
        if self.explain or self.decomposed_layers != 1:
            raise Unsupported("it is being explained, or has decomposed layers")
        if autocast_dtype(weight.device.type) is not None or weight.dtype not in (
            torch.float32,
            torch.float64,
        ):
            raise Unsupported("it runs in half precision")
        for x in features:
            is_plain = type(x) is Nonzeros or (type(x) in PLAIN_TYPES and x.layout is torch.strided)
            if not (is_plain and len(x.shape) == 2 and x.dtype is weight.dtype and x.device == weight.device):
                raise Unsupported("its features are not a dense matrix like its weights")
        self._forget_last_call()

    def _require_no_values(self, form: Form, values: Tensor | None) -> None:
        if values is not None and (self._swapped or values.requires_grad or (values != 1).any()):
            raise Unsupported(f"it was given {form.value}")

    def _typed(self, graph: Graph, edge_type: Any, sources: int, targets: int, prefers_values: bool) -> Typed:
        """The graph with its relations. Those of a `SparseTensor` may be its values."""
        if self._is_flipped and sources != targets:
            raise Unsupported("PyG reads a pair of features in its own way under flow='target_to_source'")
        try:
            form, structure, values = parse(graph, sources, targets, self._is_flipped)
            if form is Form.TORCH_SPARSE and values is not None:
                edge_type = values if prefers_values or edge_type is None else edge_type
            else:
                self._require_no_values(form, values)
            types = structure_of_entries(edge_type, edge_type, (self.num_relations, self.num_relations))
        except (TypeError, ValueError, IndexError) as error:
            raise Unsupported(str(error), error) from None
        assert isinstance(structure, Structure) and isinstance(types, Structure)
        if types.nnz != structure.nnz or types.device != structure.device:
            wrong = f"edge_type must have a relation for each of the {structure.nnz} edges, on their device"
            raise Unsupported(wrong, ValueError(wrong))
        return Typed(structure, types)


def _graphs_among(arguments: dict[str, Any]) -> list[Any]:
    return (
        [arguments["edge_index"]]
        if "edge_index" in arguments
        else list(arguments["edge_index_dict"].values())
    )


def with_pairs_as_sources(typed: Typed) -> Structure:
    """The structure whose columns are the (relation, source) pairs of `typed.T.pairs`."""

    def build() -> Structure:
        entries = typed.T.pairs.entries
        return Structure.of(typed.structure.row, entries.row, (typed.structure.shape[0], entries.shape[0]))

    return typed.derived("pairs as sources", build)
