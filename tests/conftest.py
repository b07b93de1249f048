import multiprocessing
import os
from collections import Counter
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

import sparsegnn
from sparsegnn.kernels import backend_named

# From Python 3.14 a loader's workers come from a fork server. Without this, each would import torch and PyG anew.
multiprocessing.set_forkserver_preload(["sparsegnn.data.loader"])

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
SIMULATED = "SIMULATE_DEVICE" in os.environ
if SIMULATED:
    import simulated_device  # noqa: F401
ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)

if torch.__version__ < "2.9":  # from which `fullgraph=True` implies these
    import torch._dynamo

    torch._dynamo.config.capture_dynamic_output_shape_ops = torch._dynamo.config.capture_scalar_outputs = True

KERNELS = [
    "spmm",
    "sddmm",
    "spmm_backward",
    "convolve",
    "convolve_backward",
    "extremum",
    "edge_softmax",
    "head_dots",
    "head_dots_backward",
    "attention",
    "attention_backward",
    "evaluate",
    "typed_spmm",
    "typed_outer",
]


class Target(NamedTuple):
    name: str
    device: torch.device
    calls: Counter  # of the backend's kernels, by name

    @property
    def interpreted(self):
        """Triton's interpreter is slow: tests give it small inputs."""
        return self.name == "triton" and not HAS_GPU


def target(name, monkeypatch, on_accelerator=False):
    if name == "triton" and not find_spec("triton"):
        pytest.skip("Triton is not installed")
    on_accelerator = on_accelerator or (name == "triton" and (HAS_GPU or SIMULATED))
    device = torch.device(ACCELERATOR.type, 0) if on_accelerator else torch.device("cpu")
    kernels, calls = backend_named(name, device), Counter()

    def count(kernel):
        original = getattr(kernels, kernel)
        monkeypatch.setattr(kernels, kernel, lambda *args: (calls.update([kernel]), original(*args))[1])

    for kernel in KERNELS:
        count(kernel)
    with sparsegnn.use_backend(name):
        yield Target(name, device, calls)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request, monkeypatch):
    """Each backend in turn. Without a GPU, Triton runs in its interpreter."""
    yield from target(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "triton"] if HAS_GPU else ["cpu"])
def native(request, monkeypatch):
    """Each backend that runs at full speed on this machine."""
    yield from target(request.param, monkeypatch)


@pytest.fixture(params=["reference", "triton"])
def accelerator(request, monkeypatch):
    """Each backend for a device other than the CPU: a real one, or with SIMULATE_DEVICE set a simulated one."""
    if ACCELERATOR is None:
        pytest.skip("needs an accelerator")
    yield from target(request.param, monkeypatch, on_accelerator=True)


# Before torch 2.10, Dynamo cannot follow `-A` or a formula as one graph, nor export a matrix strictly.
_NEED_LATER_DYNAMO = (
    "test_compile_serves_every_graph[broadcast]",
    "test_compiled_program_checks_indices_on_every_call[broadcast]",
    "test_export_takes_and_returns_matrices[True]",
    "test_formulas.py::test_compile_export_and_transforms",
)


def pytest_collection_modifyitems(items):
    """Triton's interpreter takes minutes over what other tests cover: numerical gradients, and each layer option."""
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        if "triton" in (given.get("backend"), given.get("accelerator")) and not HAS_GPU:
            name = item.originalname
            if name == "test_gradcheck" or (name == "test_layers" and given.get("options")):
                item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if torch.__version__ < "2.10" and item.nodeid.endswith(_NEED_LATER_DYNAMO):
        pytest.skip("needs torch 2.10")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fuse_small_calls(request, monkeypatch):
    """Most tests use small graphs, and are about the kernels."""
    if request.path.parent.name == "nn" and not request.node.get_closest_marker("real_thresholds"):
        monkeypatch.setattr("sparsegnn.nn.compiled._LEAST_FUSED", 0)
        monkeypatch.setattr("sparsegnn.nn.conv.gin_conv._MOST_AS_GIVEN", 0)


@pytest.fixture
def float64():
    """Make float64 the default, which PyG uses for some degrees whatever the features' dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
