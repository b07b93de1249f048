"""Which backend serves a device."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from sparsegnn.compat import HAS_KERNELS
from sparsegnn.kernels import reference
from sparsegnn.kernels.backend import Backend
from sparsegnn.kernels.forking import loading
from sparsegnn.kernels.host import HostBackend
from sparsegnn.kernels.results import CPU

_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "cuda"}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = ""  # empty: follow the device


chosen = _Choice()


@cache
def backend_named(name: str, device: torch.device) -> Backend:
    """The backend of that name, or with an empty name the device's default.

    One that this installation cannot run gives way to the plain-torch kernels, with one warning.
    """
    if name == reference.DIFFERENTIABLE.name:
        return reference.DIFFERENTIABLE
    if not HAS_KERNELS:
        return reference.BACKEND
    with loading:
        wanted = name or _default_name(device)
        try:
            backend: Backend = import_module(f"sparsegnn.kernels.{_MODULES[wanted]}").BACKEND
        except Exception as error:  # a release that has dropped a private name raises anything
            if name:
                raise
            return _fall_back(wanted, f"they cannot be imported ({error})")
        if not backend.accepts(device):
            raise ValueError(f"the {wanted!r} backend cannot run on tensors on {device}")
        obstacle = backend.obstacle(device)
        return backend if obstacle is None else _fall_back(wanted, obstacle)


def _default_name(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    return "triton" if device.type == "cuda" and find_spec("triton") is not None else "reference"


@cache
def _fall_back(name: str, reason: str) -> Backend:
    message = f"sparsegnn uses slower plain-torch kernels in place of its {name!r} kernels, since {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reference.BACKEND


def backend_for(device: torch.device) -> Backend:
    """This thread's backend, or the default on a device that it cannot serve: patterns are built anywhere."""
    try:
        return backend_named(chosen.name, device)
    except ValueError:
        return backend_named("", device)


def has_host_backend() -> bool:
    """Whether the CPU backend can run in this installation."""
    return isinstance(backend_named("", CPU), HostBackend)


def host_backend() -> HostBackend:
    """The CPU backend, whichever backend this thread has chosen. Ask `has_host_backend` first."""
    backend = backend_named("", CPU)
    assert isinstance(backend, HostBackend)
    return backend


def matches_copy(copy: Tensor, x: Tensor) -> bool:
    """Whether x still holds what a private `copy` of it does, in the same shape and on the same device.

    int32 and int64 are compared by value. Anything else must have the copy's dtype and bits, so NaN matches NaN.
    """
    return backend_for(copy.device).matches_copy(copy, x)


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
