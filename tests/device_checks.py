"""Running tests off the CPU: on this machine's accelerator, or else on a simulated one."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import sparsegnn
from sparsegnn import sparse as sp

simulation = sys.modules.get("simulated_device")


def simulated_run(file, triton_marks=()):
    """A test that runs the other tests of `file` in a process with a simulated device."""

    @pytest.mark.skipif(torch.accelerator.is_available(), reason="the other tests have a device")
    @pytest.mark.parametrize("name", ["reference", pytest.param("triton", marks=triton_marks)])
    def test_on_a_simulated_device(name, pytestconfig):
        pytest.importorskip("torch", minversion="2.11")  # for a device that is written in Python
        if name == "triton":
            pytest.importorskip("triton")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file, "-k", name]
        command += ["-m", pytestconfig.getoption("markexpr")]
        done = subprocess.run(
            command, env=os.environ | {"SIMULATE_DEVICE": "1"}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert " passed" in done.stdout

    return test_on_a_simulated_device


@pytest.fixture(autouse=True)
def like_mps(monkeypatch):
    if simulation:
        monkeypatch.setattr(simulation, "is_like_mps", True)


@contextmanager
def never_waiting(accelerator):
    if accelerator.name != "triton":  # the plain-torch kernels make no such promise
        yield
        return
    if simulation:
        simulation.may_wait = False
    elif torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if simulation:
            simulation.may_wait = True
        elif torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("default")


def with_gradients(out, inputs):
    out = out.val if isinstance(out, sp.SparseMatrix) else out
    grad = torch.arange(out.numel(), device=out.device).view(out.shape).cos()
    return out.detach(), *torch.autograd.grad(out, inputs, grad, materialize_grads=True)


def assert_as_on_the_cpu(accelerator, compute, repeatable=True):
    """`compute(device)` gives the CPU's numbers and, with Triton, the same bits every time."""
    with sparsegnn.use_backend("cpu"):
        expected = compute(torch.device("cpu"))
    actual = compute(accelerator.device)
    assert all(x.device == accelerator.device for x in actual)
    for ours, theirs in zip(actual, expected, strict=True):  # float32 sums, in another order
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5 * max(1, theirs.abs().max()))
    if accelerator.name == "triton" and repeatable:
        torch.testing.assert_close(compute(accelerator.device), actual, rtol=0, atol=0)
