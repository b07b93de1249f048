"""A layer written for PyG, timed before and after `accelerate`, with the memory that backward keeps."""

import statistics
import time

import torch
from torch_geometric.nn import MessagePassing

import sparsegnn

NODES, EDGES, WIDTH, EDGE_WIDTH = 5_000, 150_000, 64, 4


class GatedConv(MessagePassing):
    """x'_i = x_i + the mean over j of sigmoid(W [x_i, x_j, e_ij]) * x_j."""

    def __init__(self) -> None:
        super().__init__(aggr="mean")
        self.gate = torch.nn.Linear(2 * WIDTH + EDGE_WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor, edge_attr: torch.Tensor) -> torch.Tensor:
        """From x [N, WIDTH] and `edge_attr` [E, EDGE_WIDTH] to [N, WIDTH]."""
        return x + self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_i: torch.Tensor, x_j: torch.Tensor, edge_attr: torch.Tensor) -> torch.Tensor:
        """Each source's features, through a gate."""
        return self.gate(torch.cat([x_i, x_j, edge_attr], dim=-1)).sigmoid() * x_j


torch.manual_seed(0)
x = torch.randn(NODES, WIDTH, requires_grad=True)
inputs = x, torch.randint(NODES, (2, EDGES)), torch.randn(EDGES, EDGE_WIDTH)


def measure(layer: torch.nn.Module) -> tuple[torch.Tensor, float, float]:
    """The result, the median seconds of forward and backward, and the megabytes saved for backward."""
    seconds, saved = [], {}
    for _ in range(5):
        start = time.perf_counter()
        layer(*inputs).sum().backward()
        seconds.append(time.perf_counter() - start)

    def count(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        out = layer(*inputs)
    return out, statistics.median(seconds), sum(saved.values()) / 1e6


layer = GatedConv()
expected, before, memory_before = measure(layer)
out, after, memory_after = measure(sparsegnn.accelerate(layer))
torch.testing.assert_close(out, expected)

print(sparsegnn.report(layer))
print(f"PyG        {before * 1e3:6.1f} ms, {memory_before:5.1f} MB saved for backward")
print(f"sparsegnn  {after * 1e3:6.1f} ms, {memory_after:5.1f} MB saved for backward")
print(f"{before / after:.1f}x as fast, in {memory_before / memory_after:.0f}x less memory")
