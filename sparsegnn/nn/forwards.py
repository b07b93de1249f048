"""Replacements for the `forward` of compiled layers whose time goes into PyG's handling of node features."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn import pyg


@wraps(torch_geometric.nn.PNAConv.forward)
def _pna(self: Any, x: Tensor, edge_index: Any, edge_attr: Tensor | None = None) -> Tensor:
    # Picking each tower by an index would fill a gradient as large as all of them for every one.
    towers = x.view(-1, self.towers if self.divide_input else 1, self.F_in)
    towers = towers if self.divide_input else towers.expand(-1, self.towers, -1).clone()
    aggregates = self.propagate(edge_index, x=towers, edge_attr=edge_attr)
    parts = zip(self.post_nns, towers.unbind(1), aggregates.unbind(1), strict=True)
    return self.lin(torch.cat([network(torch.cat(pair, 1)) for network, *pair in parts], 1))


_REPLACEMENTS = {torch_geometric.nn.PNAConv.forward: _pna}


def replacement_for(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Ours for that method of PyG's, if there is one."""
    return None if pyg.AGAINST_HAND_WRITTEN else _REPLACEMENTS.get(forward)
