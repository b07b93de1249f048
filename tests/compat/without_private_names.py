"""Import sparsegnn without each private name that it uses, one forked process at a time, and check its answers.

A name of torch's is put back once sparsegnn has looked for it, since torch itself goes on needing it.
"""

import ast
import copy
import importlib
import os
import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import numba.core.ccallback
import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch_geometric.datasets import FakeDataset

SOURCE = Path(importlib.util.find_spec("sparsegnn").origin).with_name("compat") / "private.py"
HOOKS = [f"torch.nn.modules.module:_global_{kind}_hooks" for kind in ("forward", "backward_pre")]
TORCH = HOOKS + [
    call.args[0].value
    for call in ast.walk(ast.parse(SOURCE.read_text()))
    if isinstance(call, ast.Call)
    and getattr(call.func, "id", "") in ("_find", "_has")
    and isinstance(call.args[0], ast.Constant)
]
NUMBA = [
    "numba.core.ccallback:CFunc._compile_uncached",
    "numba.core.codegen:JITCPUCodegen.magic_tuple",
    "numba.core.compiler_lock:global_compiler_lock",
    "llvmlite.binding:create_mcjit_compiler",
]
PYG = [f"torch_geometric.nn:MessagePassing.{name}" for name in ("_collect", "_set_jittable_templates")]


class Absent:
    """Hides what a class inherits."""

    def __get__(self, instance, owner):
        raise AttributeError("gone")


@contextmanager
def without(path):
    parent, _, name = path.replace(":", ":." if "." not in path.split(":")[1] else ":").rpartition(".")
    owner = resolve_name(parent)
    own = vars(owner).get(name)
    if isinstance(owner, type):
        setattr(owner, name, Absent())
    elif own is not None:
        delattr(owner, name)
    yield
    if own is not None:
        setattr(owner, name, own)
    elif isinstance(owner, type):
        delattr(owner, name)


class Gated(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_i - x_j).sigmoid() * x_j


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([pyg.GCNConv(16, 16), Gated("mean"), pyg.GATConv(16, 4, 2)])

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index)
        return x


THEIRS, X, EDGES = Model(), torch.randn(1024, 16, requires_grad=True), torch.randint(1024, (2, 1 << 14))


def results(model):
    out = model(X, EDGES)
    small = X[:9].detach()
    tangent = torch.func.jvp(lambda x: model(x, EDGES[:, :40] % 9), (small,), (small,))[1]
    return out, tangent, torch.autograd.grad(out.square().mean(), [X, *model.parameters()])


EXPECTED = results(THEIRS)


def check():
    """The swapped model gives PyG's results. It returns the paths of the layers."""
    import sparsegnn

    mine = sparsegnn.accelerate(copy.deepcopy(THEIRS))
    torch.testing.assert_close(results(mine), EXPECTED)
    A = sparsegnn.sparse.from_torch_sparse(torch.eye(1024).to_sparse())
    torch.testing.assert_close((A + A) @ X, 2 * X)
    return [row.path for row in sparsegnn.report(mine)]


def without_torch_s(path):
    with without(path):
        from sparsegnn.compat import private
    assert set(private.gone) <= {path} and path in private.looked_up
    check()
    return len(private.gone)


def without_a_module_s_hooks():
    with mock.patch("builtins.vars", lambda module: {}):
        importlib.import_module("sparsegnn.compat.private")
    assert check() == ["fallback", "compiled", "fallback"]
    return 1


def without_numba_s(path):
    with without(path), mock.patch.object(numba, "__version__", "99.0"):  # for which nothing is cached
        check()
    return 1


def without_pyg_s(path):
    with without(path):
        importlib.import_module("sparsegnn.nn")
    assert check() == ["left"] * 3
    return 1


def on_a_later_pyg():
    torch_geometric.__version__ = "2.99.0"
    from sparsegnn import data, nn, report

    assert check() == ["compiled"] * 3
    layer = nn.GCNConv(16, 16)
    layer.load_state_dict(THEIRS.layers[0].state_dict())
    torch.testing.assert_close(layer(X, EDGES), THEIRS.layers[0](X, EDGES))
    assert report(layer)[0].path == "fallback"
    with mock.patch("sparsegnn.data.batches.Gatherer", None):
        assert next(iter(data.DataLoader(FakeDataset(4, avg_num_nodes=5), 3))).num_graphs == 3
    return 1


def passes(case, *arguments):
    """In a process of its own, `case` succeeds and gives as many warnings as it returns."""
    if process := os.fork():
        return os.waitpid(process, 0)[1] == 0
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            expected = case(*arguments)
        ours = [str(warning.message) for warning in caught if str(warning.message).startswith("sparsegnn")]
        assert len(ours) == expected, ours
    except BaseException:
        print(case.__name__, *arguments, traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


CASES = {
    "torch": [*((without_torch_s, path) for path in TORCH), (without_a_module_s_hooks,)],
    "numba": [(without_numba_s, path) for path in NUMBA],
    "pyg": [*((without_pyg_s, path) for path in PYG), (on_a_later_pyg,)],
}
assert len(TORCH) > 30
sys.exit([passes(*case) for case in CASES[sys.argv[1]]].count(False))
