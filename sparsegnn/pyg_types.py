"""PyG 2.8 reads type hints through a private call that Python 3.15 refuses, so none of its layers can be built there."""

import sys
import typing
from typing import Any


def _evaluated(hint: Any, namespace: dict[str, Any]) -> Any:
    def holder() -> None: ...

    holder.__annotations__ = {"hint": hint}
    return hint and typing.get_type_hints(holder, namespace, include_extras=True)["hint"]


def mend() -> None:
    """Give the PyG that has been imported a reader of hints that works, unless its own does."""
    try:
        sys.modules["torch_geometric.inspector"].eval_type("int", {})
    except TypeError:
        for name in ("inspector", "nn.sequential"):
            vars(sys.modules[f"torch_geometric.{name}"])["eval_type"] = _evaluated
