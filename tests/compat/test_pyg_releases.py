"""Building PyG's layers where its own reader of type hints fails, as on Python 3.15."""

from typing import Optional

import torch
import torch_geometric.nn as pyg
from torch_geometric import inspector
from torch_geometric.nn import sequential

from sparsegnn import pyg_releases


def test_layers_can_be_built_and_hints_mean_the_same(monkeypatch):
    hints = ["Optional[torch.Tensor]", torch.Tensor, None, list["int"], inspector.inspect.Parameter.empty]
    namespace = {"Optional": Optional, "torch": torch}
    expected = [inspector.eval_type(hint, namespace) for hint in hints]

    def refusing(hint, namespace):
        raise TypeError("_eval_type() missing 1 required positional argument: 'type_params'")

    for module in inspector, sequential:
        monkeypatch.setattr(module, "eval_type", refusing)
    pyg_releases.mend_type_hints()
    assert [inspector.eval_type(hint, namespace) for hint in hints] == expected
    model = pyg.Sequential("x: Tensor, edges: Tensor -> Tensor", [(pyg.GCNConv(3, 2), "x, edges -> x")])
    assert model(torch.ones(2, 3), torch.tensor([[0], [1]])).shape == (2, 2)


def test_a_reader_that_works_is_left_alone():
    before = inspector.eval_type
    pyg_releases.mend_type_hints()
    assert inspector.eval_type is before
