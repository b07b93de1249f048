"""Each private name of torch that we use, looked up and tried once, with what stands in for it where it has gone.

Some have a public equivalent that is only slower. The others each serve one part of the library, which then gives
way to plain torch, with one warning. Nothing outside this file reads a private name that was not found here.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

KERNELS = "kernels"  # which may read a tensor's memory only if no mode of torch gives it another meaning
RECORDING = "fused messages"
MODULES = "hand-written layers"  # which may skip a module's call only if it has no hooks

looked_up: list[str] = []
gone: dict[str, str] = {}  # each with the part that it serves


def _find(path: str, instead: Any, serves: str | None = None, trial: tuple[Any, ...] | None = None) -> Any:
    """What is at "module:attribute", unless it is missing or refuses the arguments `trial`."""
    looked_up.append(path)
    try:
        found = resolve_name(path)
        if trial is not None:
            found(*trial)
    except Exception:
        if serves is not None:
            gone[path] = serves
        return instead
    return found


def _has(path: str, serves: str) -> bool:
    _find(path, None, serves)
    return path not in gone


def _always(result: Any) -> Callable[..., Any]:
    return lambda *arguments: result


def _same(x: Any) -> Any:
    return x


_X = (torch.empty(0, device="meta"),)

# Modes
is_jit_tracing = _find("torch:_C._is_tracing", torch.jit.is_tracing, trial=())
any_autocast = _find("torch:_C._is_any_autocast_enabled", _always(True), trial=())
graph_task = _find("torch:_C._current_graph_task_id", _always(-1), trial=())
dispatch_depth = _find("torch:_C._len_torch_dispatch_stack", _always(0), KERNELS, ())
transforms_active = _find("torch:_C._are_functorch_transforms_active", _always(False), KERNELS, ())
disable_functorch = _find("torch:_C._DisableFuncTorch", nullcontext, KERNELS)
_has("torch.autograd.forward_ad:_current_level", KERNELS)
frame_callback = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback", _always(None), RECORDING, ())
disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)

# Tensors
is_zero_tensor = _find("torch:Tensor._is_zerotensor", _always(False), KERNELS, _X)
is_legacy_batched = _find("torch:_C._functorch.is_legacy_batchedtensor", _always(False), KERNELS, _X)
is_wrapped = _find("torch:_C._functorch.is_functorch_wrapped_tensor", _always(False), KERNELS, _X)
is_batched = _find("torch:_C._functorch.is_batchedtensor", _always(False), KERNELS, _X)
unwrap = _find("torch:_C._functorch.get_unwrapped", None, KERNELS)
if unwrap is None:
    is_wrapped = _always(False)
version = attrgetter("_version") if _has("torch:Tensor._version", KERNELS) else lambda x: object()
base = attrgetter("_base") if _has("torch:Tensor._base", KERNELS) else _always(None)
# The public forms refuse an uncoalesced tensor, and say so.
indices = _find("torch:Tensor._indices", Tensor.indices)
values = _find("torch:Tensor._values", lambda x: x.values().detach())
count = _find("torch:Tensor._nnz", lambda x: (values(x) if x.is_sparse else x.values()).shape[0])

# Devices
stream_handle = _find(
    "torch:_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
current_gpu = _find("torch:_C._cuda_getDevice", torch.cuda.current_device)
assert_async = _find("torch:_assert_async", None)

# Subclasses, function modes and autograd
ignoring_overrides = _find("torch:_C.DisableTorchFunctionSubclass", nullcontext, RECORDING)
ignoring_modes = _find("torch:_C.DisableTorchFunction", nullcontext, RECORDING)
wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass", None, RECORDING)
swap_tensors = _find("torch:_C._swap_tensor_impl", None, RECORDING)
mode_depth = _find("torch:_C._len_torch_function_stack", _always(0), RECORDING, ())
mode_at = _find("torch:_C._get_function_stack_at", _always(None), RECORDING)
pop_mode = _find("torch:_C._pop_torch_function_stack", None, RECORDING)
push_mode = _find("torch:_C._push_on_torch_function_stack", None, RECORDING)
is_forward_grad_on = _find("torch:_C._is_fwd_grad_enabled", _always(True), RECORDING, ())
saved_tensor_hooks = _find(
    "torch:_C._autograd._top_saved_tensors_default_hooks", _always(None), RECORDING, (True,)
)
function_base = _find("torch:_C._FunctionBase", None)

# Trees
tree_leaves = _find("torch.utils._pytree:tree_leaves", lambda tree: [tree], RECORDING)
tree_map_only = _find("torch.utils._pytree:tree_map_only", None, RECORDING)
register_node = _find("torch.utils._pytree:register_pytree_node", None, RECORDING)
attribute_key = _find("torch.utils._pytree:GetAttrKey", _same, RECORDING)

# Library operators. torch 2.8 has only the private way to call an operator's own derivative.
get_kernel = getattr(torch.library, "get_kernel", None)
autograd_impl = _find("torch._library.autograd:make_autograd_impl", None, None if get_kernel else KERNELS)

# Modules
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
for _name in _HOOKS:
    _has(f"torch.nn.modules.module:_global_{_name}", MODULES)
for _name in {"modules", "parameters", *_HOOKS} - {name[1:] for name in vars(torch.nn.Module())}:
    gone[f"torch.nn:Module._{_name}"] = MODULES

HAS_KERNELS = KERNELS not in gone.values()
HAS_MODULES = MODULES not in gone.values()
CAN_RECORD = HAS_KERNELS and RECORDING not in gone.values()

if gone:
    warnings.warn(
        f"sparsegnn uses slower plain torch in place of its {' and '.join(dict.fromkeys(gone.values()))}, since "
        f"torch {torch.__version__} has changed {', '.join(path.replace(':', '.') for path in gone)}",
        RuntimeWarning,
        stacklevel=1,
    )
