"""What depends on the release of PyG. It imports neither PyG nor torch."""

import sys
import typing
import warnings
from functools import cache
from typing import Any

_TESTED = ("2.7.", "2.8.")


@cache
def is_tested(version: str) -> bool:
    """Whether our copies of PyG's formulas and batching have been checked against it. If not, it warns once."""
    if not version.startswith(_TESTED):
        message = (
            f"sparsegnn has not been tested with PyG {version}, so it runs PyG's own layers and batching"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return version.startswith(_TESTED)


def _evaluated(hint: Any, namespace: dict[str, Any]) -> Any:
    def holder() -> None: ...

    holder.__annotations__ = {"hint": hint}
    return hint and typing.get_type_hints(holder, namespace, include_extras=True)["hint"]


def mend_type_hints() -> None:
    """Give the PyG that has been imported a reader of type hints that works, unless its own does.

    That of PyG 2.8 makes a private call which Python 3.15 refuses, so that no layer can be built.
    """
    try:
        sys.modules["torch_geometric.inspector"].eval_type("int", {})
    except (KeyError, AttributeError):  # a later PyG, which reads them otherwise
        return
    except TypeError:
        for name in ("inspector", "nn.sequential"):
            vars(sys.modules[f"torch_geometric.{name}"])["eval_type"] = _evaluated
