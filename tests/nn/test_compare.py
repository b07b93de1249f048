import copy
import dataclasses
import random

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor

import sparsegnn


def inputs():
    return torch.randn(300, 16, requires_grad=True), torch.randint(300, (2, 6000))


@pytest.mark.parametrize("accelerated", [False, True])
def test_it_reports_and_leaves_everything_as_it_was(accelerated, capsys):
    model, (x, graph) = pyg.GAT(16, 32, 2, heads=2, dropout=0.5, norm="batch_norm"), inputs()
    model = sparsegnn.accelerate(model) if accelerated else model
    kind, state, random_state = type(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = sparsegnn.compare(model, x, edge_index=graph)

    assert 0 < found.outputs.relative < 1e-5 and 0 < found.gradients.relative < 1e-4
    assert found.peak_bytes[0] > 6000 * 32 * 4 > found.peak_bytes[1] > 300 * 32 * 4
    assert min(found.seconds) > 0 and 0 < sum(found.remaining.values()) <= 1
    assert [row.path for row in found.report] == ["fast", "fast"]
    assert capsys.readouterr().out == f"{found!r}\n" and "peak memory" in repr(found)

    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert type(model) is kind and torch.equal(torch.get_rng_state(), random_state)
    assert x.grad is None and all(parameter.grad is None for parameter in model.parameters())


def test_it_sees_a_difference(monkeypatch):
    monkeypatch.setattr(sparsegnn.nn.GCNConv, "forward", lambda self, x, _: self.lin(x) * torch.nan)
    found = sparsegnn.compare(pyg.GCNConv(16, 4), *inputs())
    assert found.outputs[::2] == (torch.inf, "output") and found.gradients.absolute == torch.inf


def test_lazy_weights_a_batch_that_is_changed_and_a_stored_result():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.kept = pyg.SAGEConv(-1, 4), torch.ones(1, requires_grad=True) * 2

        def forward(self, data):
            data.x = self.conv(data.x, data.edge_index)
            return {"logits": data.x, "classes": data.x.argmax(1)}

    model, data = Model(), Data(*inputs())
    found = sparsegnn.compare(model, data)
    assert found.outputs.relative < 1e-5 and data.x.shape[1] == 16
    assert torch.nn.parameter.is_lazy(model.conv.lin_l.weight)


def test_without_gradients():
    _, graph = inputs()
    found = sparsegnn.compare(pyg.LabelPropagation(2, 0.9), torch.randint(3, (300,)), graph)
    assert found.gradients is None and found.outputs.relative < 1e-5


def test_python_s_random_state_a_matrix_writes_to_inputs_and_a_dataclass():
    @dataclasses.dataclass
    class Result:
        rows: torch.Tensor

    class Model(pyg.SAGEConv):
        def forward(self, features, adj_t):
            features["x"] = super().forward(features["x"].relu_(), adj_t)
            return Result(features["x"][random.sample(range(300), 20)])

    (x, graph), state = inputs(), random.getstate()
    found = sparsegnn.compare(Model(16, 4), {"x": x * 2}, adj_t=to_torch_csr_tensor(graph, size=(300, 300)))
    assert max(found.outputs.relative, found.gradients.relative) < 1e-5 and random.getstate() == state
