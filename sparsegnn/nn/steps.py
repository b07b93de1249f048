"""The calls of torch that a `Scope` hands to our kernels. Each step returns None to leave its call to torch."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor
from torch.nn import functional

from sparsegnn.ops import dense, indexed
from sparsegnn.ops.checks import FLOATS, PLAIN_TYPES, WIDE_FLOATS
from sparsegnn.ops.nonzeros import Nonzeros, Unwritten, nonzeros_of

# Numbers, below which torch's own operator takes less time than our call.
_LEAST_DROPPED = 1 << 13
_LEAST_COMPARED = 1 << 14
_LEAST_MOVED = 1 << 20
_LEAST_SELECTED = 1 << 12


class Caller(Protocol):
    """What a step needs of its scope."""

    torch_masks: bool
    steps: Counter[str]
    unwritten: list[ref[Tensor]]


Step = Callable[[Caller, Any, dict[str, Any]], Tensor | None]
STEPS: dict[Any, Step] = {}


def _step(*functions: Any) -> Callable[[Any], Any]:
    """Register a function of the scope and torch's own arguments. Calls with other arguments go to torch."""

    def register(function: Any) -> Any:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        names = [parameter.name for parameter in parameters]
        required = sum(parameter.default is parameter.empty for parameter in parameters)

        def step(scope: Caller, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
            if not required <= len(args) + len(kwargs) <= len(names):
                return None
            if kwargs and not set(names[len(args) : required]) <= kwargs.keys() <= set(names[len(args) :]):
                return None
            try:
                return function(scope, *args, **kwargs)
            except IndexError:  # torch counts a negative index from the end, or says what is wrong
                return None

        STEPS.update(dict.fromkeys(functions, step))
        return function

    return register


def _is_plain(x: Any) -> bool:
    return type(x) in PLAIN_TYPES and x.is_cpu and x.layout is torch.strided and not x.is_nested


def _is_floating(x: Any) -> bool:
    return _is_plain(x) and x.dtype in FLOATS


def _is_index(x: Any) -> bool:
    return _is_plain(x) and x.dtype is torch.int64


@_step(functional.dropout)
def _dropout(
    scope: Caller, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    if scope.torch_masks or not training or type(p) is not float or not 0 < p < 1:
        return None
    if not inplace and (nonzeros := nonzeros_of(input)) is not None:
        scope.steps["dropout on non-zeros"] += 1
        return Unwritten.of(dense.dropout(nonzeros, p), scope.unwritten)
    if not (_is_floating(input) and input.numel() >= _LEAST_DROPPED):
        return None
    scope.steps["dropout"] += 1
    out = dense.dropout(input, p)
    if inplace:
        return input.copy_(out)
    return out if input.is_contiguous() else torch.empty_like(input).copy_(out)


@_step(functional.linear)
def _linear(scope: Caller, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not (_is_floating(weight) and weight.dim() == 2):
        return None
    if not (bias is None or (_is_floating(bias) and bias.dim() == 1)):
        return None
    x = nonzeros_of(input) or input
    out = dense.linear_on_kernel(x, weight, bias) if type(x) is Nonzeros or _is_floating(x) else None
    if out is not None:
        scope.steps["linear map of non-zeros" if type(x) is Nonzeros else "linear map"] += 1
    return out


@_step(torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
def _matmul(scope: Caller, input: Any, other: Any) -> Tensor | None:
    return _linear(scope, input, other.T) if _is_floating(other) and other.dim() == 2 else None


def _scatter(
    scope: Caller, input: Any, dim: Any, index: Any, src: Any, reduce: str, include_self: bool = True
) -> Tensor | None:
    """It applies if `index` is a vector that has been expanded over the features, as in PyG's `scatter`."""
    is_sum = reduce == "sum" and include_self
    if not (is_sum or (reduce in ("amax", "amin") and not include_self)):
        return None
    if not (
        _is_floating(src) and src.dim() > 1 and src.numel() >= (_LEAST_MOVED if is_sum else _LEAST_COMPARED)
    ):
        return None
    if not (_is_floating(input) and _is_index(index) and dim in (0, -src.dim()) and input.dtype is src.dtype):
        return None
    if src.dtype not in WIDE_FLOATS or not len(input) or (input.requires_grad and not is_sum):
        return None
    if index.shape != src.shape or input.shape[1:] != src.shape[1:]:
        return None
    if any(stride and size > 1 for size, stride in zip(index.shape[1:], index.stride()[1:], strict=True)):
        return None
    vector, rows = index.as_strided(index.shape[:1], index.stride()[:1]), src.flatten(1)
    if is_sum:
        out = input.add_(indexed.sum_groups(rows, vector, len(input)).view(input.shape))
    else:
        out = input.copy_(indexed.group_extrema(rows, vector, input.flatten(1), reduce[1:]).view(input.shape))
    scope.steps[f"{reduce.lstrip('a')} pooling"] += 1
    return out


_step(Tensor.scatter_reduce_)(_scatter)


@_step(Tensor.scatter_add_)
def _scatter_add(scope: Caller, input: Any, dim: Any, index: Any, src: Any) -> Tensor | None:
    return _scatter(scope, input, dim, index, src, "sum")


def as_gather(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The tensor and the vector, if the call picks rows of the one by the other."""
    if func is Tensor.__getitem__:
        x, index = args
    elif func in (Tensor.index_select, torch.index_select) and len(args) == 3 and args[1] == 0:
        x, _, index = args
    elif func is functional.embedding and len(args) == 2 and args[1].dim() == 2:
        index, x = args
        if any(
            value is not None and value is not False for name, value in kwargs.items() if name != "norm_type"
        ):
            return None
    else:
        return None
    fits = _is_index(index) and index.dim() == 1 and _is_plain(x) and x.dim() and x.shape[0]
    return (x, index) if fits else None


def _gather(func: Any, scope: Caller, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`index_select` and its derivative are several times as fast as those of indexing and of an embedding."""
    gather = as_gather(func, args, kwargs)
    if gather is None:
        return None
    x, index = gather
    numbers = index.numel() * (x.numel() // x.shape[0])
    if numbers < _LEAST_SELECTED or (x.dim() > 1 and not x.is_contiguous()):
        return None
    is_ours = numbers >= _LEAST_MOVED and x.dim() == 2 and x.dtype in WIDE_FLOATS
    try:
        out = indexed.gather_rows(x, index) if is_ours else x.index_select(0, index)
    except (IndexError, RuntimeError):  # torch counts a negative index from the end, or says what is wrong
        return None
    scope.steps["gather"] += is_ours
    return out


for _func in Tensor.__getitem__, Tensor.index_select, torch.index_select, functional.embedding:
    STEPS[_func] = partial(_gather, _func)
