"""The per-edge formula as plain data: expressions, their derivatives, rewrites, and the plan that runs them."""

from sparsegnn.formula.expression import EDGE, SHARED, Expr
from sparsegnn.formula.program import Output, Program

__all__ = ["EDGE", "SHARED", "Expr", "Output", "Program"]
