"""A structure as `torch.compile` and `torch.export` see it."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor

from sparsegnn.pattern.structure import Structure

Result = TypeVar("Result")


class Traced:
    """Unchecked index tensors, and the steps that lead from them to a structure.

    Library operators carry these fields through the recorded program and call `resolve` when it runs, so the
    program does not depend on any one graph. Steps: "T" transposes, "L" adds loops, "I" takes the incidence.
    """

    may_have_loops = True

    def __init__(self, base_row: Tensor, base_col: Tensor, rows: int, cols: int, steps: str = "") -> None:
        self.base_row = base_row
        self.base_col = base_col
        self.rows = rows
        self.cols = cols
        self.steps = steps
        nnz = base_row.shape[0]
        for step in steps:
            if step == "T":
                rows, cols = cols, rows
            elif step == "L":
                nnz = nnz + torch.sym_min(rows, cols)
            else:
                cols = nnz
        self.shape = (rows, cols)
        self.nnz = nnz

    def _then(self, step: str) -> "Traced":
        return Traced(self.base_row, self.base_col, self.rows, self.cols, self.steps + step)

    def _index(self, of_rows: bool) -> Tensor:
        if not self.steps:
            return self.base_row if of_rows else self.base_col
        before = Traced(self.base_row, self.base_col, self.rows, self.cols, self.steps[:-1])
        step = self.steps[-1]
        index = before._index(of_rows != (step == "T"))
        if step == "L":
            return torch.cat(
                [index, torch.arange(self.nnz - before.nnz, dtype=index.dtype, device=index.device)]
            )
        if step == "I" and not of_rows:
            return torch.arange(self.nnz, dtype=index.dtype, device=index.device)
        return index

    @property
    def row(self) -> Tensor:
        return self._index(True)

    @property
    def col(self) -> Tensor:
        return self._index(False)

    @property
    def T(self) -> "Traced":
        return self._then("T")

    @property
    def incidence(self) -> "Traced":
        return self._then("I")

    def with_loops(self) -> "Traced":
        return self._then("L")

    def derived(self, key: Hashable, build: Callable[[], Result]) -> Result:
        return build()


AnyStructure = Structure | Traced
