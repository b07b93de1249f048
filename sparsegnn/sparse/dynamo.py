"""Lets `torch.compile` follow `A @ x`.

Dynamo does not call a Python class's `__matmul__`, nor any of its operators beside a tensor, and offers no
public way to make it: `__torch_function__` misses `A @ B`, and makes torch mistake a matrix for a tensor.
So this private hook redirects those operators, for operands of one class only. Without it they are graph
breaks, nothing worse.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

_OPERATORS = (operator.matmul, operator.mul, operator.truediv, operator.pow)


def follow_operators(kind: type) -> None:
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
