"""Validation, once, at the entry to an operator. Kernels trust what passes here."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import sum_dtype
from sparsegnn.pattern import AnyStructure
from sparsegnn.pattern.pattern import check_dense

WIDE_FLOATS = (torch.float32, torch.float64)
HALF_FLOATS = (torch.bfloat16, torch.float16)
FLOATS = WIDE_FLOATS + HALF_FLOATS
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def check(structure: AnyStructure, name: str, x: Tensor, *shapes: tuple[int | str, ...]) -> None:
    """Require a dense floating tensor on the pattern's device, in one of `shapes`; a letter admits any size."""
    if type(x) is not Tensor or x.layout is not torch.strided:
        check_dense(name, x)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")
    if x.device != structure.device:
        raise ValueError(f"{name} is on {x.device} but the pattern is on {structure.device}")
    actual = x.shape
    for shape in shapes:
        if len(shape) == len(actual):
            for place, want in enumerate(shape):
                if type(want) is not str and actual[place] != want:
                    break
            else:
                return
    valid = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise ValueError(
        f"{name} must have shape {valid} for a {structure.shape[0]} x {structure.shape[1]} pattern "
        f"with {structure.nnz} entries, got {list(actual)}"
    )


def are_plain(dtype: torch.dtype, device: torch.device, *tensors: Any) -> bool:
    """Whether each that is not None is a dense tensor or parameter, of no subclass, with that dtype and device."""
    for x in tensors:
        if x is not None and not (
            type(x) in PLAIN_TYPES and x.dtype is dtype and x.layout is torch.strided and x.device == device
        ):
            return False
    return True


def alike(names: str, *features: Tensor) -> tuple[Tensor, ...]:
    """Features of one dtype. Autocast leaves a mix of dtypes behind, so under it they are promoted."""
    dtype = features[0].dtype
    for x in features[1:]:
        if x.dtype != dtype:
            if not torch.is_autocast_enabled(x.device.type):
                raise TypeError(f"{names} must share a dtype, got {dtype} and {x.dtype}")
            dtype = torch.promote_types(dtype, x.dtype)
    return tuple([cast(x, dtype) for x in features])


def coefficients(name: str, values: Tensor, features: Tensor) -> Tensor:
    """`values` in the dtype in which `features` are summed. Half precision and float32 may mix."""
    dtype = sum_dtype(features.dtype)
    if values.dtype is dtype:
        return values
    if sum_dtype(values.dtype) != dtype:
        raise TypeError(f"{name} has dtype {values.dtype} but the features have {features.dtype}")
    return cast(values, dtype)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x in `dtype`, without a call into torch if it is already."""
    return x if x.dtype == dtype else x.to(dtype)


def as_tensor_like(x: Tensor, value: Tensor | float) -> Tensor:
    """`value` with the dtype and device of x. A number is not copied there, which would wait for the device."""
    if isinstance(value, (int, float)):
        return x.new_full((), value)
    return torch.as_tensor(value, dtype=x.dtype, device=x.device)
