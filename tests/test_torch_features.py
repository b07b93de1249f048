"""Operators, matrices and modules under the rest of PyTorch. The oracle is the eager result."""

import copy
import io
import pickle

import pytest
import torch
from oracles import random_entries
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparsegnn.sparse as sp
from sparsegnn import Pattern, ops
from sparsegnn.nn.sparse_linear import SparseLinear
from sparsegnn.nn.trainable_matrix import TrainableSparseMatrix

close = torch.testing.assert_close


def heads(x):
    return x.unflatten(1, (2, 2))


def normalized(A):
    A = A**2 + sp.identity(A.shape, dtype=A.dtype)
    D = sp.diag(A.sum(0)) ** -0.5
    return D @ A @ D


# Each takes a square matrix and features [N, 4].
OPERATORS = {
    "spmm": lambda A, x: ops.spmm(A.pattern, A.val, x) + ops.spmm(A.pattern.T, None, x, "mean"),
    "spmm max": lambda A, x: ops.spmm(A.pattern, A.val, x, "max"),
    "sddmm": lambda A, x: ops.edge_softmax(A.pattern, ops.sddmm(A.pattern, x, x.cos()) * A.val),
    "dot": lambda A, x: ops.dot_attention(A.pattern, x, x.cos(), x, edge_bias=A.val),
    "gat": lambda A, x: ops.gat_attention(A.pattern, x[:, :2], x[:, 2:], heads(x), edge_bias=A.val),
    "gatv2": lambda A, x: ops.gatv2_attention(
        A.pattern, heads(x), heads(x.cos()), heads(x)[0], edge_bias=A.val
    ),
    "gatv2 scores": lambda A, x: (
        ops.gatv2_scores(A.pattern, heads(x), heads(x.cos()), heads(x)[0]) * A.val[:, None]
    ),
}
ALGEBRA = {
    "products": lambda A, x: sp.sddmm(A, x, x.T).softmax() @ x + (x.T @ A).T,
    "heads": lambda A, x: sp.bsddmm(A, heads(x), heads(x).transpose(0, 1)) @ heads(x),
    "reductions": lambda A, x: (A.sum(0) + A.smean(1) + A.smax(1) + A.sprod(0) + A.smin())[:, None] * x,
    "broadcast": lambda A, x: sp.sp_mul_v(x.sum() * -A / x.norm(), x[:, :1]).to_dense(),
    "masked": lambda A, x: sp.masked_matmul(x, x.T, A.indices()).val * A.val,
    "gcn": lambda A, x: normalized(A) @ x,
    "two matrices": lambda A, x: (A @ A - A * A.T + A / sp.val_like(A, A.val.exp())) @ x,
    "selection": lambda A, x: A.index_select(0, torch.tensor([2, 0, 2])).compact(0, [1])[0] @ x,
    "csr": lambda A, x: sp.from_csr(*A.csr()[:2], A.val, A.shape) @ x,
}
PROGRAMS = OPERATORS | ALGEBRA
each_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def inputs(nodes=7, nnz=20, dtype=torch.float64):
    indices = torch.stack(random_entries(nodes, nodes, nnz, seed=nnz))
    return (
        indices,
        torch.randn(nnz, dtype=dtype, requires_grad=True),
        torch.randn(nodes, 4, dtype=dtype, requires_grad=True),
    )


def on_tensors(program):
    return lambda indices, val, x: program(sp.spmatrix(indices, val, (x.shape[0], x.shape[0])), x)


def on_values(program, indices, nodes=7):
    return lambda val, x: program(sp.spmatrix(indices, val, (nodes, nodes)), x)


def same_with_gradients(out, expected, leaves):
    close(out, expected)
    grad = torch.randn_like(expected)
    close(torch.autograd.grad(out, leaves, grad), torch.autograd.grad(expected, leaves, grad))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


# torch.compile


@each_program
def test_compile_serves_every_graph(program):
    function = on_tensors(program)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, size in enumerate([(7, 20), (9, 31), (12, 17)]):
        args = inputs(*size)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            same_with_gradients(compiled(*args), function(*args), args[1:])


def test_inductor_with_a_matrix_as_input_and_output():
    def function(A, x):
        y = ops.dot_attention(A.pattern, x, x, normalized(A) @ x)
        return sp.sddmm(A, y, x.T)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for count, size in enumerate([(7, 20), (9, 31), (9, 31)]):
        indices, val, x = inputs(*size, torch.float32)
        A = sp.spmatrix(indices, val, (len(x), len(x)))
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            for _ in range(2):  # the second call would show a write into a cached tensor
                same_with_gradients(compiled(A, x) @ x, function(A, x) @ x, (val, x))


def test_a_matrix_made_in_a_compiled_function_serves_outside_it():
    indices, val, x = inputs()
    make = on_tensors(lambda A, _: normalized(A).T)
    A, expected = (
        torch.compile(make, fullgraph=True, backend="aot_eager")(indices, val, x),
        make(indices, val, x),
    )
    same_with_gradients(A @ A @ x, expected @ expected @ x, (val, x))


def test_what_cannot_be_traced_falls_back():
    def function(tensor, x):
        A = sp.spmatrix(sp.from_torch_sparse(tensor).indices())
        return (
            sp.spmm(tensor, x) * A.has_duplicate()
            + A.sample(0, 9).sum()
            + sp.from_scipy(sp.to_scipy(A)).sum()
        )

    indices, val, x = inputs()
    tensor = sp.to_torch_sparse_coo(sp.spmatrix(indices, val.detach(), (7, 7)))
    same_with_gradients(torch.compile(function, backend="aot_eager")(tensor, x), function(tensor, x), (x,))


@pytest.mark.parametrize("name", ["spmm", "broadcast", "gcn"])
def test_compiled_program_checks_indices_on_every_call(name):
    function, (indices, val, x) = on_tensors(PROGRAMS[name]), inputs()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    compiled(indices, val, x)
    indices.numpy()[0, 3] = 6
    close(compiled(indices, val, x), function(indices, val, x))
    indices.numpy()[0, 3] = -1
    with pytest.raises(IndexError, match="-1"):
        compiled(indices, val, x)


def test_compiled_dropout_has_one_mask_for_forward_and_backward():
    indices, _, x = inputs()
    pattern, v = Pattern(*indices, (7, 7)), torch.eye(7, dtype=x.dtype, requires_grad=True)
    compiled = torch.compile(
        lambda v: ops.dot_attention(pattern, x, x, v, dropout=0.5), fullgraph=True, backend="aot_eager"
    )
    weights = compiled(v)
    close(torch.autograd.grad(weights, v, torch.eye(7).double())[0], weights.T)
    assert not torch.equal(weights, compiled(v))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_compile_around_a_transform(transform):
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val.detach(), (7, 7))
    compiled = torch.compile(transform(lambda x: A @ x), fullgraph=True, backend="aot_eager")
    close(compiled(x[:, 0].detach()), A.to_dense())


# torch.export


@each_program
def test_export_serves_every_graph(program):
    function, auto = on_tensors(program), torch.export.Dim.AUTO
    exported = torch.export.export(
        Module(function), inputs(), dynamic_shapes=(({1: auto}, {0: auto}, {0: auto}),)
    )
    args = inputs(9, 31)
    same_with_gradients(exported.module()(*args), function(*args), args[1:])


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_and_returns_matrices(strict):
    def function(A, x):
        return sp.sddmm(A, A @ x, x.T)

    A, B = (
        sp.spmatrix(indices.flip(flip), val.detach(), (7, 7))
        for flip, (indices, val, _) in enumerate([inputs(), inputs()])
    )
    x, file = torch.randn(7, 4).double(), io.BytesIO()
    torch.export.save(torch.export.export(Module(function), (A, x), strict=strict), file)
    close(torch.export.load(file).module()(B, x).to_dense(), function(B, x).to_dense())


class LibraryCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparsegnn":
            self.calls.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def test_opcheck_passes_for_every_library_operator():
    with LibraryCalls() as seen:
        for program in PROGRAMS.values():
            on_tensors(program)(*inputs()).sum().backward()
    assert len(seen.calls) >= 15
    for op, args in seen.calls.items():
        has_derivative = not op.name().endswith("_backward") and "gated" not in op.name()
        fresh = [
            arg.detach()
            .clone()
            .requires_grad_(has_derivative and arg.is_floating_point() and arg.requires_grad)
            if isinstance(arg, torch.Tensor)
            else arg
            for arg in args
        ]
        torch.library.opcheck(op, fresh)


# torch.func and forward AD


@each_program
def test_func(program):
    indices, val, x = inputs()
    function, args = on_values(program, indices), (val.detach(), x.detach())
    # The transforms go first, so that the pattern is built under them and must serve eager calls afterwards.
    jacobians = [transform(function, (0, 1))(*args) for transform in (torch.func.jacrev, torch.func.jacfwd)]
    expected = torch.autograd.functional.jacobian(function, args)
    assert all(part.any() for part in expected)
    for jacobian in *jacobians, torch.autograd.functional.jacobian(function, args, vectorize=True):
        close(jacobian, expected)
    close(
        torch.func.grad(lambda val: function(val, args[1]).sum())(args[0]), expected[0].flatten(0, -2).sum(0)
    )

    batches = [torch.stack([arg, arg.sin()]) for arg in args]
    close(
        torch.func.vmap(function)(*batches),
        torch.stack([function(*pair) for pair in zip(*batches, strict=True)]),
    )
    close(torch.func.vmap(function, (0, None))(batches[0], x)[1], function(batches[0][1], x))
    close(torch.func.vmap(function, (None, 0))(val, batches[1])[1], function(val, batches[1][1]))

    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(
            function(forward_ad.make_dual(args[0], args[0].cos()), args[1])
        ).tangent
    close(tangent, expected[0] @ args[0].cos())


def test_matrix_as_an_argument_of_a_transform():
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val, (7, 7))
    close(torch.func.vmap(sp.spmm, (None, 1), 1)(A, x), A @ x)
    close(torch.func.jacrev(sp.spmm, 1)(A, x[:, 0]), A.to_dense())
    close(torch.func.hessian(lambda v: (A @ v).square().sum())(x[:, 0]), 2 * A.to_dense().T @ A.to_dense())


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
@pytest.mark.parametrize("convert", [sp.to_torch_sparse_coo, sp.to_torch_sparse_csr, sp.to_torch_sparse_csc])
def test_torch_sparse_tensor_inside_a_transform(convert):
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val.detach(), (7, 7))
    tensor = convert(A)
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        close(jacobian(lambda x: sp.spmm(tensor, x))(x[:, 0].detach()), A.to_dense())


def test_second_derivative():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    loss = (sp.from_edge_index(torch.tensor([[0, 1], [1, 0]]), w) @ torch.tensor([1.0, 2.0])).square().sum()
    (first,) = torch.autograd.grad(loss, w, create_graph=True)
    assert first.tolist() == [2, 16] and torch.autograd.grad(first.sum(), w)[0].tolist() == [2, 8]


# Modes and copies


@each_program
def test_training_after_inference_mode(program):
    function, (indices, val, x) = on_tensors(program), inputs()
    with torch.inference_mode():
        for _ in range(2):
            out = function(indices, val, x)
        close(function(indices.clone(), val, x), out)
    close(function(indices, val, x), out)
    same_with_gradients(function(indices, val, x), function(indices.clone(), val, x), (val, x))


@each_program
def test_autocast(program):
    function, (indices, val, x) = on_tensors(program), inputs(dtype=torch.float32)
    x = x.detach().bfloat16().float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        out = function(indices, val, x @ torch.eye(4))
    expected = function(indices, val, x)
    grad = torch.randn_like(expected)
    ours, exact = ((y, *torch.autograd.grad(y, (val, x), grad.to(y.dtype))) for y in (out, expected))
    for got, want in zip(ours, exact, strict=True):
        close(got.float(), want, rtol=0, atol=0.03 * want.abs().max().item())


@each_program
def test_checkpoint(program):
    function, args = on_tensors(program), inputs()
    same_with_gradients(checkpoint(function, *args, use_reentrant=False), function(*args), args[1:])


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_copies(duplicate):
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val, (7, 7))
    B = duplicate(A)
    close(B @ x, A @ x)
    assert B.val.requires_grad and B.val.data_ptr() != val.data_ptr()
    assert torch.equal(duplicate(A.pattern.T).row, A.col) and duplicate(sp.identity((2, 2))).is_diag()


# Modules that store a pattern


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
