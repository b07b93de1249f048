"""Node classification: models, recipes, the loop, saved runs and reports."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparsegnn.train.recipes import RECIPES, Recipe, TrainError

if TYPE_CHECKING:
    from sparsegnn.train.classifier import NodeClassifier
    from sparsegnn.train.fitting import fit
    from sparsegnn.train.predicting import predict
    from sparsegnn.train.results import Interrupted, Result, Trial
    from sparsegnn.train.trainer import Trainer

__all__ = [
    "RECIPES",
    "Interrupted",
    "NodeClassifier",
    "Recipe",
    "Result",
    "TrainError",
    "Trainer",
    "Trial",
    "fit",
    "predict",
]

_HOMES = {
    "Interrupted": "results",
    "NodeClassifier": "classifier",
    "Result": "results",
    "Trainer": "trainer",
    "Trial": "results",
    "fit": "fitting",
    "predict": "predicting",
}


def __getattr__(name: str) -> Any:
    """What needs torch loads on first use, so that the command line can check its options without it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
