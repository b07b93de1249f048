"""A layer of the user's own is compiled by the copy of sparsegnn in the folder that is named."""

import sys

import torch
from torch_geometric.nn import MessagePassing

import sparsegnn


class Gated(MessagePassing):
    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: torch.Tensor, x_j: torch.Tensor) -> torch.Tensor:
        return (x_i - x_j).sigmoid() * x_j


assert sparsegnn.__file__.startswith(sys.argv[1]), sparsegnn.__file__
layer, inputs = Gated("mean"), (torch.randn(100, 32), torch.randint(100, (2, 20_000)))
expected = layer(*inputs)
torch.testing.assert_close(sparsegnn.accelerate(layer)(*inputs), expected)
assert sparsegnn.report(layer)[0].fused == "a kernel"
