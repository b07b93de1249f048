"""Which backend serves a device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from sparsegnn.kernels.backend import Backend
from sparsegnn.kernels.reference import DIFFERENTIABLE

_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "cuda"}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = ""  # empty: follow the device


chosen = _Choice()


@cache
def backend_named(name: str, device: torch.device) -> Backend:
    """The backend of that name, or with an empty name the device's default."""
    if name == DIFFERENTIABLE.name:
        return DIFFERENTIABLE
    if not name:
        has_triton = device.type == "cuda" and find_spec("triton") is not None
        name = "cpu" if device.type == "cpu" else "triton" if has_triton else "reference"
    backend: Backend = import_module(f"sparsegnn.kernels.{_MODULES[name]}").BACKEND
    if not backend.accepts(device):
        raise ValueError(f"the {name!r} backend cannot run on tensors on {device}")
    return backend


def backend_for(device: torch.device) -> Backend:
    """This thread's backend, or the default on a device that it cannot serve: patterns are built anywhere."""
    try:
        return backend_named(chosen.name, device)
    except ValueError:
        return backend_named("", device)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's operators on "reference" (plain torch), "cpu" (Numba) or "triton".

    Backward runs on the backend that ran forward, inside the block or not.
    """
    if name not in _MODULES:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(map(repr, _MODULES))}")
    previous, chosen.name = chosen.name, name
    try:
        yield
    finally:
        chosen.name = previous
