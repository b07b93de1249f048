"""The promise of `accelerate`, on random calls: what PyG accepts is accepted, with PyG's result and gradients.

SPARSEGNN_TRIALS sets how many calls there are of each kind.
"""

import copy
import os
import random
from importlib.util import find_spec

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import ATTENTION, BIPARTITE, FLIP, LAYERS, WIDTH, build, takes
from torch.utils._pytree import tree_leaves
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import set_masks

from sparsegnn import accelerate, report

pytestmark = pytest.mark.filterwarnings("ignore")  # PyG's, about sparse layouts
TRIALS = int(os.environ.get("SPARSEGNN_TRIALS", 200))
EDGE_LISTS = ["int64", "int32", "int16", "EdgeIndex", "sorted EdgeIndex"]
MATRICES = ["COO", "uncoalesced COO", "CSR", "CSC"]
if find_spec("torch_sparse"):
    MATRICES += ["SparseTensor", "SparseTensor without values"]
QUIRKS = {
    "GCNConv": [{"improved": True}],
    "GCN2Conv": [{"cached": True}],
    "APPNP": [{"cached": True}],
    "SGConv": [{"cached": True}],
    "SSGConv": [{"cached": True}],
    "ClusterGCNConv": [{"add_self_loops": False}],
    "GATConv": [{"bias": False}],
}
SETTINGS = ["alpha", "beta", "negative_slope", "diag_lambda", "fill_value", "dropout", "K", "num_layers"]


def as_form(form, edges, values, sources, targets):
    if form.startswith("int"):
        return edges.to(getattr(torch, form))
    if form == "EdgeIndex":
        return EdgeIndex(edges, sparse_size=(sources, targets))
    if form == "sorted EdgeIndex":
        return EdgeIndex(edges, sparse_size=(sources, targets)).sort_by("col", stable=True)[0]
    if form.startswith("SparseTensor"):
        from torch_sparse import SparseTensor

        values = values if form == "SparseTensor" else None
        return SparseTensor(row=edges[1], col=edges[0], value=values, sparse_sizes=(targets, sources))
    # Flipped edges may not fit the shape, and torch writes out of bounds when it compresses such a tensor.
    shape = (targets, sources, *values.shape[1:])
    coo = torch.sparse_coo_tensor(edges.flip(0), values, shape, check_invariants=True)
    if form == "uncoalesced COO":
        return coo
    return coo.coalesce() if form == "COO" else coo.to_sparse(layout=getattr(torch, f"sparse_{form.lower()}"))


class Trial:
    """A random layer and call. A subclass changes one thing about them."""

    forms = ("int64",)
    dtype = torch.float64
    tolerance = None  # relative to the largest number; None for assert_close's own
    may_fall_back = False

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.seed, self.name, self.form = seed, self.pick_name(), chance.choice(self.forms)
        arguments, choices = LAYERS[self.name]
        choices = [*choices, *QUIRKS.get(self.name, []), FLIP, {"aggr": "mean"}, {"aggr": "max"}]
        self.options = {}
        for choice in chance.sample(choices, chance.randint(0, 3)):
            self.options |= choice
        if arguments[:2] == (WIDTH, 3):
            arguments = (WIDTH, chance.choice([1, 3, WIDTH, 15]), *arguments[2:])
        self.layer = build(pyg, self.name, arguments, **self.options)
        with torch.no_grad():
            for parameter in self.layer.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.2)
        self.layer.to(self.dtype)
        self.sources = self.targets = chance.choice([9, 40])
        self.is_pair = self.name in BIPARTITE and chance.random() < 0.3
        if self.is_pair:
            self.targets = chance.choice([self.sources, 5, 50])
        self.weighted = chance.random() < 0.5
        self.returns = self.name in ATTENTION and chance.choice([None, None, True, False])
        self.x_dtype = self.weight_dtype = self.dtype
        self.constant = chance.choice(["", "", "x", "weights"])

    def pick_name(self):
        return self.chance.choice(list(LAYERS))

    def edges(self):
        """With repeats, self-loops and isolated nodes; but no repeated loop, which PyG misdifferentiates."""
        sizes = torch.tensor([[self.sources], [self.targets]])
        edges = (torch.rand(2, 3 * self.sources) * (sizes - 1)).long()
        if self.options.get("aggr") in ("max", "min"):  # which of two tied edges wins depends on rounding
            edges = edges.unique(dim=1)
        edges = torch.cat([edges[:, edges[0] != edges[1]], torch.tensor([[2, 0], [2, 0]])], 1)
        edges = edges[:, torch.randperm(edges.shape[1])]
        return edges.flip(0) if "flow" in self.options and self.seed % 2 else edges

    def inputs(self):
        """The keyword arguments of a call, and the leaves among them."""
        edges, leaves = self.edges(), []

        def leaf(values, dtype, kind):
            leaves.append(values.to(dtype).requires_grad_(self.constant != kind and dtype.is_floating_point))
            return leaves[-1].clone()

        x = leaf(torch.randn(self.sources, WIDTH) * 3, self.x_dtype, "x")
        arguments = {
            "x": (x, leaf(torch.randn(self.targets, WIDTH), self.x_dtype, "x")) if self.is_pair else x
        }
        if self.name == "GCN2Conv":
            arguments["x_0"] = leaf(torch.randn(self.sources, WIDTH), self.x_dtype, "x")
        has_features, in_matrix = "edge_dim" in self.options, self.form in MATRICES
        shape = (edges.shape[1], 2) if has_features else (edges.shape[1],)
        values = leaf(torch.rand(shape) + 0.2, self.weight_dtype, "weights")
        arguments["edge_index"] = as_form(self.form, edges, values, self.sources, self.targets)
        if has_features and not in_matrix:
            arguments["edge_attr"] = values
        elif self.weighted and takes(self.name, "edge_weight"):
            arguments["edge_weight"] = values
        if self.name in ATTENTION:
            arguments["return_attention_weights"] = self.returns
        return arguments, leaves

    def call(self, layer, arguments):
        return layer(**arguments)

    def run(self, layer):
        """The results and gradients of two calls on different graphs, which shows what `cached=True` does."""
        torch.manual_seed(self.seed)
        results = []
        for _ in range(2 if self.options.get("cached") and self.constant == "weights" else 1):
            arguments, leaves = self.inputs()
            if self.form == "int32" and layer is self.layer:  # with which torch's scatter has wrong gradients
                arguments["edge_index"] = arguments["edge_index"].long()
            outs = [as_dense(out) for out in tree_leaves(self.call(layer, arguments))]
            wanted = [x for x in (*leaves, *layer.parameters()) if x.requires_grad]
            loss = sum((out * torch.arange(out.numel()).view(out.shape).cos()).sum().real for out in outs)
            grads = torch.autograd.grad(loss, wanted, materialize_grads=True) if loss.requires_grad else ()
            results.append((outs, grads))
        return results

    def check(self):
        """Whether PyG accepted the call."""
        ours = accelerate(copy.deepcopy(self.layer))
        try:
            expected = self.run(self.layer)
        except Exception:
            return False
        for (outs, grads), (pyg_outs, pyg_grads) in zip(self.run(ours), expected, strict=True):
            for out, pyg_out in zip(outs, pyg_outs, strict=True):
                self.compare(out.long() if "int" in str(out.dtype) else out, pyg_out, is_gradient=False)
            if all(out.isfinite().all() for out in pyg_outs):
                for grad, pyg_grad in zip(grads, pyg_grads, strict=True):
                    self.compare(grad, pyg_grad, is_gradient=True)
        assert self.may_fall_back or self.has_documented_fallback() or report(ours)[0].path == "fast"
        return True

    def has_documented_fallback(self):
        options = self.options
        is_matrix = self.form in MATRICES or (self.name, self.form) == ("GraphConv", "sorted EdgeIndex")
        return (
            ("flow" in options and self.sources != self.targets)
            or (is_matrix and (options.get("aggr") in ("max", "min") or "flow" in options))
            or (self.form == "uncoalesced COO" and "edge_dim" in options)
            or ("diag_lambda" in options and "add_self_loops" in options)
        )

    def compare(self, actual, expected, is_gradient):
        expected = expected.long() if "int" in str(expected.dtype) else expected
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        finite = expected.isfinite()
        if self.tolerance is None:
            torch.testing.assert_close(actual[finite], expected[finite])
        else:
            error = (actual[finite].double() - expected[finite].double()).norm()
            assert error <= self.tolerance * (5 if is_gradient else 1) * (
                expected[finite].double().norm() + 1
            )


def as_dense(out):
    if isinstance(out, torch.Tensor) and out.layout is torch.strided:
        return out.as_tensor() if isinstance(out, EdgeIndex) else out
    return out.detach().to_dense()


class Forms(Trial):
    forms = (*EDGE_LISTS, *MATRICES, *MATRICES)


class TensorSettings(Trial):
    """A number that the constructor takes becomes a tensor, and if it is a float one that trains."""

    may_fall_back = True

    def pick_name(self):
        names = ["APPNP", "GCN2Conv", "SSGConv", "SGConv", "ClusterGCNConv", "ARMAConv", "GatedGraphConv"]
        return self.chance.choice([*names, *ATTENTION, "TAGConv"])

    def __init__(self, seed):
        super().__init__(seed)
        numbers = [name for name in SETTINGS if type(getattr(self.layer, name, None)) in (int, float)]
        name = self.chance.choice(numbers)
        value = torch.tensor(getattr(self.layer, name))
        if value.is_floating_point() and name != "dropout":
            value = torch.nn.Parameter(value + 0.05, requires_grad=self.chance.random() < 0.7)
        setattr(self.layer, name, value)


class Dtypes(Trial):
    forms = ("int64", "int64", "CSR", *MATRICES[4:5])
    tolerance, may_fall_back = 1e-5, True

    def __init__(self, seed):
        chance = random.Random(-seed)
        self.dtype = chance.choice([torch.float32, torch.float64, torch.bfloat16, torch.complex64])
        super().__init__(seed)
        others = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.complex64]
        if chance.random() < 0.6:
            self.weighted, self.weight_dtype = True, chance.choice(others)
        if chance.random() < 0.4:
            self.x_dtype = chance.choice(others)
        if {self.dtype, self.x_dtype, self.weight_dtype} & {torch.bfloat16, torch.float16}:
            self.tolerance = 0.04

    def inputs(self):
        arguments, leaves = super().inputs()
        if self.weight_dtype.is_complex and "edge_weight" in arguments:
            arguments["edge_weight"] = arguments["edge_weight"] * (1 + 0.5j)
        return arguments, leaves

    def compare(self, actual, expected, is_gradient):
        assert actual.dtype == expected.dtype
        parts = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (actual, expected))
        # In half precision, rounding decides which edge wins a maximum and on which side of 0 a sum falls.
        if not (is_gradient and self.tolerance > 1e-3):
            super().compare(*parts, is_gradient)


class Autocast(Dtypes):
    may_fall_back = False

    def __init__(self, seed):
        self.dtype, self.tolerance = torch.float32, 0.04
        Trial.__init__(self, seed)
        self.x_dtype = self.chance.choice([torch.float32, torch.bfloat16])  # as after an earlier layer

    def call(self, layer, arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(**arguments)


class InPlace(Trial):
    """Before backward, the caller overwrites one of the inputs or the result."""

    def call(self, layer, arguments):
        out = layer(**arguments)
        source = arguments["x"][0] if self.is_pair else arguments["x"]
        given = [
            source,
            source,
            tree_leaves(out)[0],
            arguments.get("edge_weight", arguments.get("edge_attr")),
        ]
        victim = given[self.seed % 4]
        (source if victim is None else victim).mul_(2)
        return out


class NotFinite(Trial):
    """One number of an input or a parameter is NaN or infinite. NaN must stand where PyG has it, and only there."""

    def __init__(self, seed):
        super().__init__(seed)
        self.value = self.chance.choice([torch.nan, torch.inf, -torch.inf])
        parameters = list(self.layer.parameters())
        self.in_input = not parameters or self.chance.random() < 0.6
        if not self.in_input:
            flat = self.chance.choice(parameters).data.view(-1)
            flat[self.chance.randrange(len(flat))] = self.value

    def call(self, layer, arguments):
        source = arguments["x"][0] if self.is_pair else arguments["x"]
        if self.in_input:
            victim = arguments.get("edge_weight", source) if self.seed % 3 == 0 else source
            victim.data.view(-1)[-1 if self.seed % 2 else 7] = self.value  # the last node has no edges
        return layer(**arguments)

    def compare(self, actual, expected, is_gradient):
        super().compare(actual, expected, is_gradient)
        if self.in_input and not is_gradient and self.value != self.value:
            assert torch.equal(actual.isnan(), expected.isnan())


class Explained(Trial):
    forms, may_fall_back = ("int64", "int64", "int64", "CSR"), True

    def call(self, layer, arguments):
        edges = arguments["edge_index"]
        edges = edges if edges.layout is torch.strided else edges.to_sparse_coo().indices()
        set_masks(layer, torch.randn(edges.shape[1]), edges)
        return layer(**arguments)


class Hooked(Trial):
    """A hook, of one module or of all, halves results or gradients."""

    may_fall_back = True

    def call(self, layer, arguments):
        hooks = torch.nn.modules.module
        inner = [module for module in layer.modules() if module is not layer]
        module = inner[self.seed % len(inner)]

        def halve(module, inputs, out):
            return out if module is layer else out / 2

        def halve_gradients(module, grads):
            return None if module is layer else tuple(grad / 2 for grad in grads)

        register = [
            lambda: module.register_forward_hook(halve),
            lambda: module.register_full_backward_pre_hook(halve_gradients),
            lambda: hooks.register_module_forward_hook(halve),
            lambda: hooks.register_module_full_backward_pre_hook(halve_gradients),
            lambda: layer.register_message_forward_hook(lambda _, __, out: out / 2),
        ][self.seed % 5]
        with register():
            return layer(**arguments)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("kind", [Forms, TensorSettings, InPlace, NotFinite, Explained, Hooked])
def test_random_calls(kind):
    check_trials(kind)


@pytest.mark.parametrize("kind", [Dtypes, Autocast])
def test_random_dtypes(kind):
    check_trials(kind)


def check_trials(kind):
    accepted, failures = 0, []
    for seed in range(TRIALS * (3 if kind is Forms else 1)):
        trial = kind(seed)
        try:
            accepted += trial.check()
        except Exception as error:
            facts = (
                seed,
                trial.name,
                trial.options,
                trial.form,
                trial.dtype,
                trial.x_dtype,
                trial.weight_dtype,
            )
            failures.append(f"{facts}: {error!r:.150}")
    assert not failures, "\n".join(failures)
    assert accepted > TRIALS // 4
