"""Working with Dynamo without importing it, which takes seconds.

Dynamo does not call a Python class's `__matmul__`, nor any of its operators beside a tensor, and offers no
public way to make it: `__torch_function__` misses `A @ B`, and makes torch mistake a matrix for a tensor.
So a private hook redirects those operators, for operands of one class only. Without it they are graph
breaks, nothing worse.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sparsegnn.compat import private
from sparsegnn.imports import after_import

Function = TypeVar("Function", bound=Callable[..., Any])

_OPERATORS = (operator.matmul, operator.mul, operator.truediv, operator.pow)


def without_dynamo(function: Function) -> Function:
    """`torch.compiler.disable`, which here imports Dynamo only when the result is called."""
    return private.disable_dynamo(function)


def operator_hook(kind: type) -> Callable[[], bool]:
    """A function for the constructors of `kind` to call, after which Dynamo follows `@`, `*`, `/` and `**` on it.

    So a process that makes no such object keeps Dynamo as it is.
    """
    is_installed = False

    def install_operator_hook() -> bool:
        nonlocal is_installed
        if not is_installed:
            is_installed = True
            after_import("torch._dynamo", partial(_redirect_operators, kind))
        return True

    # As `torch.compiler.assume_constant_result` does: Dynamo calls the function, and does not trace it.
    install_operator_hook._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return install_operator_hook


def _redirect_operators(kind: type) -> None:
    try:
        from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable
    except ImportError:
        return

    make_handler = getattr(BuiltinVariable, "_make_handler", None)
    if make_handler is None:
        return

    def make_ours(function: Any, operand_types: list[type], *rest: Any) -> Callable[..., Any]:
        theirs = make_handler(function, operand_types, *rest)
        if function not in _OPERATORS or UserDefinedObjectVariable not in operand_types:
            return theirs

        def handle(tx: Any, operands: list[Any], keywords: dict[str, Any]) -> Any:
            for side, prefix in enumerate(["", "r"]):
                own, method = operands[side], f"__{prefix}{function.__name__}__"
                if (
                    type(own) is UserDefinedObjectVariable
                    and isinstance(own.value, kind)
                    and hasattr(kind, method)
                ):
                    return own.call_method(tx, method, [operands[1 - side]], {})
            return theirs(tx, operands, keywords)

        return handle

    BuiltinVariable._make_handler = staticmethod(make_ours)  # type: ignore[method-assign, assignment]
    getattr(BuiltinVariable, "call_function_handler_cache", {}).clear()  # of handlers made without the hook
