"""Node classification: models, recipes, the loop, saved runs and reports."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sparsegnn.train.recipes import RECIPES, Recipe, ResultWarning, TrainError

if TYPE_CHECKING:
    from sparsegnn.train.ensemble import Ensemble
    from sparsegnn.train.fit import fit
    from sparsegnn.train.model import NodeClassifier
    from sparsegnn.train.predict import predict
    from sparsegnn.train.results import Interrupted, Result
    from sparsegnn.train.trainer import Trainer
    from sparsegnn.train.trials import Trial

__all__ = [
    "RECIPES",
    "Ensemble",
    "Interrupted",
    "NodeClassifier",
    "Recipe",
    "Result",
    "ResultWarning",
    "TrainError",
    "Trainer",
    "Trial",
    "fit",
    "predict",
]

_HOMES = {
    "Ensemble": "ensemble",
    "Interrupted": "results",
    "NodeClassifier": "model",
    "Result": "results",
    "Trainer": "trainer",
    "Trial": "trials",
    "fit": "fit",
    "predict": "predict",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        """What needs torch loads on first use, so that the command line can check its options without it."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing fit.py or predict.py would bind the module here, and hide the function of that name."""
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *__all__})


class _MovedToModel(ModuleType):
    """Models pickled by release 0.1.0 name their classes by the two modules that model.py replaced."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `inspect` probes every module, and must not set off the import of torch
            raise AttributeError(name)
        return getattr(import_module(f"{__name__}.model"), name)


sys.modules[__name__].__class__ = _Package
for _former in (f"{__name__}.classifier", f"{__name__}.network"):
    sys.modules[_former] = _MovedToModel(_former)
