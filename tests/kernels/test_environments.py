"""Installations where the native kernels need another thread runtime, or cannot run at all."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from sparsegnn.kernels import selection


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


ONE_TEAM = """
import os, torch
from sparsegnn import Pattern, ops
torch.set_num_threads(1)
pattern, x = Pattern(*torch.randint(3000, (2, 50_000)), (3000, 3000)), torch.randn(3000, 64)
expected = ops.spmm(pattern, None, x)
torch.set_num_threads(3)
torch.ones(1 << 20).exp()
team = set(os.listdir("/proc/self/task"))
assert len(team) >= 3 and torch.equal(ops.spmm(pattern, None, x), expected)
assert set(os.listdir("/proc/self/task")) <= team
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_preloaded_openmp_runtime_gets_no_second_team(tmp_path):
    loaded = re.search(r"/\S*/libgomp\S*", Path("/proc/self/maps").read_text())
    if loaded is None:
        pytest.skip("this build of torch does not use GNU OpenMP")
    # Under another name it is a second runtime with the same entry points, as Intel's and LLVM's are.
    other = tmp_path / "libxomp.so"
    other.write_bytes(Path(loaded[0]).read_bytes().replace(b"libgomp", b"libxomp"))
    run(ONE_TEAM, LD_PRELOAD=str(other))


WITHOUT_JIT = """
import warnings, torch
from torch_geometric.data import Data
from sparsegnn import Pattern, nn, ops, sparse, use_backend
from sparsegnn.data import NeighborLoader
from sparsegnn.ops import dense
close = torch.testing.assert_close

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    edges, x = torch.randint(40, (2, 200)), torch.randn(40, 8, requires_grad=True)
    A = sparse.spmatrix(edges, torch.rand(200), (40, 40))
    close(A @ x, A.to_dense() @ x)
    close((A @ A).to_dense(), A.to_dense() @ A.to_dense())
    close((A * A.T + A).to_dense(), A.to_dense() * A.to_dense().T + A.to_dense())
    with use_backend("cpu"):
        close(ops.spmm(A.pattern, A.val, x), A.to_dense() @ x)
    nn.GATConv(8, 4, heads=2)(x, edges).sum().backward()

    tall, linear = torch.randn(20_000, 64), torch.nn.Linear(64, 64)
    close(dense.linear(tall, linear.weight, linear.bias), linear(tall))
    close(nn.SparseLinear.from_linear(linear)(tall[:9]), linear(tall[:9]))
    close(dense.add(tall, tall), 2 * tall)
    close(dense.transpose(tall), tall.T)
    assert nn.Dropout(0.5)(torch.ones(99)).unique().tolist() == [0, 2]

    batch = next(iter(NeighborLoader(Data(edge_index=edges, num_nodes=40), [3, 2], batch_size=5)))
    assert batch.num_edges and torch.equal(batch.n_id[batch.edge_index], edges[:, batch.e_id])
(warning,) = [str(w.message) for w in caught if "sparsegnn" in str(w.message)]
assert "NUMBA_DISABLE_JIT" in warning
"""


def test_with_numba_disabled_everything_runs_in_plain_torch_after_one_warning():
    run(WITHOUT_JIT, NUMBA_DISABLE_JIT="1")


@pytest.fixture
def probe(monkeypatch):
    """Triton's probe, on a machine where all is well."""
    module = pytest.importorskip("sparsegnn.kernels.cuda.probe", exc_type=ImportError)
    monkeypatch.setattr(type(sys.modules["sparsegnn.kernels.cuda"].BACKEND), "accepts", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(module, "_trial", lambda device: None)
    monkeypatch.setenv("CC", sys.executable)
    selection._fall_back.cache_clear()
    return module


def fail(*_):
    raise ImportError("libcuda.so cannot be found")


@pytest.mark.parametrize("fault", [None, "no C compiler", "too old", "trial kernel", "cannot be imported"])
def test_triton_that_cannot_run_gives_plain_torch_and_one_warning(probe, monkeypatch, tmp_path, fault):
    if fault == "no C compiler":
        monkeypatch.setattr(sys, "platform", "linux")
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "too old":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    elif fault == "trial kernel":
        monkeypatch.setattr(probe, "_trial", fail)
    elif fault == "cannot be imported":
        monkeypatch.setattr(selection, "import_module", fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = {
            selection.backend_named.__wrapped__("", torch.device("cuda", index)).name for index in (0, 1)
        }
    assert names == {"reference" if fault else "triton"}
    assert [fault in str(warning.message) for warning in caught] == ([True] if fault else [])
