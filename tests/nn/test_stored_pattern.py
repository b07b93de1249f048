"""Modules that store a pattern, under the rest of PyTorch. The oracle is the eager result."""

import io

import pytest
import torch
from programs import (
    close,
    same_with_gradients,
)

from sparsegnn.nn.sparse_linear import SparseLinear
from sparsegnn.nn.trainable_matrix import TrainableSparseMatrix


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def network(seed=0):
    torch.manual_seed(seed)
    weight = torch.randn(35).masked_fill(torch.randperm(35) < 20, 0).view(7, 5)
    return torch.nn.Sequential(
        SparseLinear(weight, torch.randn(7)),
        TrainableSparseMatrix(torch.stack([torch.arange(6), torch.randint(6, (6,))]), torch.randn(6), 6),
    )


@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
def test_compiled_module_follows_a_loaded_pattern(backend_name):
    model, other, x = network(), network(1), torch.randn(6, 5, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend=backend_name)
    same_with_gradients(compiled(x), model(x), (x, *model.parameters()))
    model.load_state_dict(other.state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        close(compiled(x), other(x))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_module_survives_a_file(strict):
    model, file, x = network()[0], io.BytesIO(), torch.randn(300, 5)
    torch.export.save(
        torch.export.export(model, (x[:4],), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict),
        file,
    )
    close(torch.export.load(file).module()(x), model(x))


def test_functional_call_and_ensembles():
    models, x = [network(seed) for seed in range(3)], torch.randn(6, 5)
    expected = torch.stack([model(x) for model in models])
    close(torch.func.functional_call(models[0], models[1].state_dict(), x), expected[1])
    close(models[0](x), expected[0])
    state = torch.func.stack_module_state(models)
    close(torch.func.vmap(lambda state: torch.func.functional_call(models[0], state, x))(state), expected)

    parameters = dict(models[0].named_parameters())
    grads = torch.func.grad(lambda parameters: torch.func.functional_call(models[0], parameters, x).sum())(
        parameters
    )
    close(tuple(grads.values()), torch.autograd.grad(models[0](x).sum(), list(parameters.values())))
