"""Whole training steps, written as PyG's users write them, on data of real shape. None of them knows of sparsegnn."""

from benchmarks.scripts import citation, graph_level, heterogeneous, links, propagation, sampled  # noqa: F401
from benchmarks.scripts.registry import SCRIPTS, Script, stepper

__all__ = ["SCRIPTS", "Script", "stepper"]
