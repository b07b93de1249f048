"""An accelerator for machines that have none. Importing this module makes it the process's for good.

Its tensors live in host memory and torch's CPU kernels compute on them, but it has a GPU's hazards: NumPy cannot
read it, operators refuse to mix it with the CPU, scattered sums add up in any order, and the host has to wait
for its numbers. It has no streams, graphs, sparse layouts or forward AD, and says nothing about speed.
"""

import ctypes
import random
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten

is_like_mps = False  # which has no float64, no int64 `scatter_reduce`, and none of `_NOT_ON_MPS`
may_wait = True

_DLPACK_EXTENSION = 12
_NOT_ON_MPS = set(Path(__file__).with_name("not_on_mps.txt").read_text().partition("\n\n")[2].split())
_INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}
_WAITING = {
    aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2,
    aten.unique_dim, aten.unique_consecutive, aten.repeat_interleave,
}  # fmt: skip
_ATOMIC = {aten.index_add, aten.scatter_add, aten.scatter_reduce}
_METADATA_ONLY = [
    aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default,
    aten.is_set_to.default, aten.set_.source_Tensor, aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
]  # fmt: skip
_race = random.Random(0)  # not torch's generator, so that a repeat with the same seed gets another order


class _Module(_DummyBackendModule):
    manual_seed = staticmethod(lambda seed: None)  # it draws from the CPU's generator
    get_rng_state = staticmethod(lambda device: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device: torch.set_rng_state(state))


_setup_privateuseone_for_python_backend("simulated", _Module())
DEVICE = torch.device("simulated", 0)

_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(x):
    """The same memory, relabelled on its way through DLPack."""
    if not isinstance(x, torch.Tensor):
        return x
    if x.dtype is torch.float64 and is_like_mps:
        raise TypeError("this device has no float64")
    capsule = torch.utils.dlpack.to_dlpack(x)
    ctypes.c_int.from_address(_address_in(capsule, b"dltensor") + 8).value = _DLPACK_EXTENSION
    return torch.from_dlpack(capsule)


def _on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not isinstance(x, torch.Tensor) or x.is_cpu:
        return x
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)  # which an operator may resize
    host, memory = torch.empty(0, dtype=x.dtype), x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), host.device, memory.nbytes())
    return host.set_(memory, x.storage_offset(), x.shape, x.stride())


def _check(name, args):
    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    if is_like_mps and (
        name.__name__ in _NOT_ON_MPS
        or (name in (aten.scatter_reduce, aten.scatter_reduce_) and tensors[0].dtype is torch.int64)
    ):
        raise NotImplementedError(f"MPS lacks {name} for {tensors[0].dtype}")
    if name is aten.copy_:
        waits = tensors[0].device != tensors[1].device
    elif name in _INDEXING and not tensors[0].is_cpu:
        waits = any(x.is_cpu or x.dtype is torch.bool for x in args[1] if x is not None)
    elif any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{name} expected all tensors to be on the same device")
    else:
        waits = name in _WAITING
    if waits and not may_wait:
        raise RuntimeError(f"{name} waits for the device")


def _shuffled(name, x, dim, index, terms, *rest):
    order = torch.randperm(
        index.shape[0 if name is aten.index_add else dim],
        generator=torch.Generator().manual_seed(_race.getrandbits(32)),
    )
    index = index[order] if name is aten.index_add else index.index_select(dim, order)
    return x, dim, index, terms.index_select(dim, order), *rest


def _run(operator, *args, **kwargs):
    name, given = operator.overloadpacket, tree_leaves((args, kwargs))
    _check(name, args)
    args, kwargs = tree_map(_on_host, (args, kwargs))
    originals = dict(zip(map(id, tree_leaves((args, kwargs))), given, strict=True))

    def returned(result):
        original = originals.get(id(result)) if isinstance(result, torch.Tensor) else None
        if original is None:
            return _on_device(result)
        return original if original.shape == result.shape else original.set_(_on_device(result))

    args = _shuffled(name, *args) if name in _ATOMIC else args
    # By name, not by overload: a scalar that was given as a tensor arrives as a number.
    return tree_map(returned, name(*args, **kwargs))


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    """torch expects an accelerator to have this kernel."""
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    given, held = from_input.chunk(3, 1), from_state.chunk(3, 1)
    reset, update = ((given[i] + held[i]).sigmoid() for i in range(2))
    return (given[2] + reset * held[2]).tanh().lerp(state, update), state


def _clone(memory, clone=torch.UntypedStorage.clone):
    """deepcopy would ask for an allocator, which Python cannot give a device."""
    if memory.device != DEVICE:
        return clone(memory)
    return torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(memory).clone().untyped_storage()


_library, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_library.impl(aten.copy_.default, lambda *args: _run(aten.copy_.default, *args), "PrivateUse1")
_library.impl(aten._thnn_fused_gru_cell.default, _gru_cell, "AutogradPrivateUse1")
_HOST_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
for _operator in _METADATA_ONLY:
    _library.impl(_operator, lambda *args, op=_operator: op.redispatch(_HOST_KERNEL, *args), "PrivateUse1")
torch.UntypedStorage.clone = _clone

if find_spec("triton"):  # Its interpreter stands in for the GPU, and like one it takes no CPU tensors.
    from triton.runtime.interpreter import GridExecutor

    from sparsegnn.kernels.cuda import BACKEND

    def _interpret(executor, *args, interpret=GridExecutor.__call__, **options):
        assert all(x.device == DEVICE for x in args if isinstance(x, torch.Tensor))
        return interpret(executor, *map(_on_host, args), **options)

    GridExecutor.__call__ = _interpret
    BACKEND.accepts = lambda device: device == DEVICE
