"""`TrainableSparseMatrix`, and the stored pattern that it shares with `SparseLinear`."""

import copy
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from oracles import random_entries

from sparsegnn.kernels import backend_for
from sparsegnn.nn import SparseLinear, TrainableSparseMatrix
from sparsegnn.pattern import cache, checking

close = torch.testing.assert_close


def trainable(nnz=12, seed=0):
    places = torch.randperm(30, generator=torch.Generator().manual_seed(seed))[:nnz]
    return TrainableSparseMatrix(torch.stack([places // 5, places % 5]), torch.randn(nnz), (6, 5))


def linear(nnz=12, seed=0):
    return SparseLinear(trainable(nnz, seed).matrix().to_dense())


each_module = pytest.mark.parametrize("make", [trainable, linear])
X = torch.arange(5.0)


def test_matches_torch(native):
    indices, values = torch.stack(random_entries(6, 5, 16)), torch.randn(16)
    module = TrainableSparseMatrix(indices, values, (6, 5)).to(native.device)
    expected = (
        torch.sparse_coo_tensor(indices, values, (6, 5), check_invariants=True).coalesce().to(native.device)
    )
    close((module.indices, module.values.data), (expected.indices(), expected.values()))
    assert module.shape == (6, 5) and module.dtype == torch.float32 and len(list(module.parameters())) == 1

    dense, x = (
        expected.to_dense().requires_grad_(),
        torch.randn(5, 3, device=native.device, requires_grad=True),
    )
    close(module.mm(x), dense @ x)
    d_values, d_x = torch.autograd.grad(module(x).square().sum(), (module.values, x))
    d_dense, expected_d_x = torch.autograd.grad((dense @ x).square().sum(), (dense, x))
    close((d_values, d_x), (d_dense[tuple(module.indices)], expected_d_x))


def test_arguments():
    indices, values = torch.tensor([[0, 1], [2, 0]]), torch.tensor([1.0, 2])
    assert TrainableSparseMatrix(indices, values).shape == (2, 3)
    assert TrainableSparseMatrix(indices, values.long()).dtype == torch.float32
    module = TrainableSparseMatrix(indices, values, 4)
    indices.zero_(), values.zero_()
    assert module(torch.arange(1.0, 5)).tolist() == [3, 2, 0, 0] and module.matrix().val is module.values
    assert repr(module) == "TrainableSparseMatrix(shape=(4, 4), nnz=2)"
    with pytest.raises(IndexError, match="2, outside"):
        TrainableSparseMatrix(torch.tensor([[0], [2]]), torch.ones(1), 2)


def test_gradient_is_never_dense():
    n = 200_000
    module = TrainableSparseMatrix(torch.stack([torch.arange(n), torch.randperm(n)]), torch.ones(n), n)
    module(torch.arange(n).float()).sum().backward()
    assert torch.equal(module.values.grad, module.indices[1].float())


@each_module
@pytest.mark.parametrize("nnz", [0, 5, 12, 20])
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_carries_the_pattern(make, nnz, assign):
    model, source = torch.nn.Sequential(make()), torch.nn.Sequential(make(nnz, seed=1))
    values, earlier_loss = model[0].values, model(X).sum()
    earlier_loss.backward()
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())), assign=assign)
    close(model(X), source(X))
    model.zero_grad()
    model(X).sum().backward()
    close(model[0].values.grad, X[source[0].indices[1]])
    assert assign or model[0].values is values


@each_module
@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("indices", lambda x: x + 6, "outside the range"),
        ("indices", lambda x: x.float(), "float32"),
        ("indices", lambda x: x.T, r"\[2, E\]"),
        ("values", lambda x: x[1:], r"values must have shape \[7\]"),
        ("pattern_shape", lambda x: x + 1, r"its shape is \[7, 6\]"),
    ],
)
def test_bad_state_dict_changes_nothing(make, key, change, message):
    module, state = make(), make(7).state_dict()
    before, state[key] = module(X), change(state[key])
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state)
    assert torch.equal(module(X), before)


@each_module
def test_a_pattern_cannot_be_loaded_without_its_values(make):
    module, state = make(), make(seed=1).state_dict()
    with pytest.raises(RuntimeError, match="values is missing"):
        module.load_state_dict({"indices": state["indices"]}, strict=False)


@each_module
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_independent(make, duplicate):
    module = make()
    before, twin = module(X), duplicate(module)
    close(twin.double()(X.double()).float(), before)
    twin.load_state_dict(make(seed=1).state_dict())
    assert torch.equal(module(X), before)


@each_module
def test_inference_mode_and_the_meta_device(make):
    module, source = make().to("meta"), make(7)
    module.to_empty(device="cpu")
    with torch.inference_mode():
        module.load_state_dict(source.state_dict())
        close(copy.deepcopy(source)(X), module(X))
    module(X).sum().backward()
    assert module.values.grad.shape == (7,)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "alias", [lambda x: x, lambda x: x.data, torch.Tensor.numpy], ids=["plain", "data", "numpy"]
)
def test_every_write_to_the_indices_is_seen(compiled, alias):
    module = trainable()
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    indices, sums = alias(module.indices), run(torch.ones(5))
    assert module.pattern.structure.memo is module.pattern.structure.memo  # unchanged, it is not sorted again
    indices[1] = 4
    close(run(X), sums * 4)
    indices[0, 0] = 6
    with pytest.raises(IndexError, match="6, outside"):
        run(X)


@pytest.mark.parametrize("compiled", [False, True])
def test_capture_takes_the_pattern_that_was_last_checked(monkeypatch, compiled):
    module = copy.deepcopy(trainable())
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    before = run(X)
    for module_that_asks in cache, checking:
        monkeypatch.setattr(module_that_asks, "capturing", lambda _: True)
    monkeypatch.setattr(backend_for(X.device), "same_indices", None)  # which would wait for the device
    close(run(X), before)
    module.indices[1] = 4
    with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
        run(X)


DDP = """
import sys, torch
from sparsegnn.nn.sparse_linear import SparseLinear

rank, x = int(sys.argv[1]), torch.tensor([1.0, 10.0])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
layer = SparseLinear(torch.eye(2).roll(rank, 0))
layer(x)
model = torch.nn.parallel.DistributedDataParallel(layer)
for _ in range(2):
    out = model(x)
    (out.sum() * (rank + 1)).backward()
print(out.tolist(), layer.values.grad.tolist())
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_ddp_gives_every_rank_the_first_pattern(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = [[sys.executable, "-c", DDP, str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    ranks = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath)
        for command in commands
    ]
    try:
        for rank in ranks:
            assert rank.communicate(timeout=120)[0].strip().endswith("[1.0, 10.0] [3.0, 30.0]")
    finally:
        for rank in ranks:
            rank.kill()
