"""Fast graph neural network layers for PyTorch."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparsegnn import data, nn, ops, sparse, train
    from sparsegnn.data import load
    from sparsegnn.kernels import use_backend
    from sparsegnn.nn import accelerate, compare, report, restore
    from sparsegnn.pattern import Pattern, clear_cache
    from sparsegnn.train import fit, predict

__version__ = "0.1.0"
__all__ = [
    "Pattern",
    "accelerate",
    "clear_cache",
    "compare",
    "data",
    "fit",
    "load",
    "nn",
    "ops",
    "predict",
    "report",
    "restore",
    "sparse",
    "train",
    "use_backend",
]

_HOMES = {
    "Pattern": "pattern",
    "accelerate": "nn",
    "clear_cache": "pattern",
    "compare": "nn",
    "fit": "train",
    "load": "data",
    "predict": "train",
    "report": "nn",
    "restore": "nn",
    "use_backend": "kernels",
}

if sys.version_info >= (3, 15):
    from sparsegnn import imports, pyg_releases

    imports.after_import("torch_geometric", pyg_releases.mend_type_hints)


def __getattr__(name: str) -> Any:
    """Load each part on first use: torch and PyG take seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module 'sparsegnn' has no attribute {name!r}")
    module = import_module(f"sparsegnn.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
