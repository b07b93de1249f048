"""A structure as `torch.compile` and `torch.export` see it."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor

from sparsegnn.compat import portable, smaller, tracing
from sparsegnn.compat.library import OpaqueOperator
from sparsegnn.pattern.cache import resolve
from sparsegnn.pattern.structure import Structure

Result = TypeVar("Result")


class Traced:
    """Unchecked index tensors, and the steps that lead from them to a structure.

    Library operators carry these fields through the recorded program and call `resolve` when it runs, so the
    program does not depend on any one graph. Steps: "T" transposes, "L" adds loops, "I" takes the incidence,
    and "D" drops loops, which leaves `kept` entries.
    """

    may_have_loops = True

    def __init__(
        self, base_row: Tensor, base_col: Tensor, rows: int, cols: int, steps: str = "", kept: int = 0
    ) -> None:
        self.base_row = base_row
        self.base_col = base_col
        self.rows = rows
        self.cols = cols
        self.steps = steps
        self.kept = kept
        nnz = base_row.shape[0]
        for step in steps:
            if step == "T":
                rows, cols = cols, rows
            elif step == "L":
                nnz = nnz + smaller(rows, cols)
            elif step == "D":
                nnz = kept
            else:
                cols = nnz
        self.shape = (rows, cols)
        self.nnz = nnz

    @property
    def fields(self) -> tuple[Tensor, Tensor, int, int, str, int]:
        """The arguments that stand for this structure in a library operator."""
        return self.base_row, self.base_col, self.rows, self.cols, self.steps, self.kept

    def _then(self, step: str) -> "Traced":
        after = Traced(self.base_row, self.base_col, self.rows, self.cols, self.steps + step, self.kept)
        return after.spelled_out() if portable() else after

    def spelled_out(self) -> "Traced":
        """The same structure with no steps left to take, for a program that cannot call `resolve`."""
        return Traced(self._index(True), self._index(False), *self.shape)

    def _index(self, of_rows: bool) -> Tensor:
        if not self.steps:
            return self.base_row if of_rows else self.base_col
        before = Traced(self.base_row, self.base_col, self.rows, self.cols, self.steps[:-1], self.kept)
        step = self.steps[-1]
        index = before._index(of_rows != (step == "T"))
        if step == "D":
            return index.index_select(0, before.off_diagonal())
        if step == "L":
            diagonal = torch.arange(smaller(*self.shape), dtype=index.dtype, device=index.device)
            return torch.cat([index, diagonal])
        if step == "I" and not of_rows:
            return torch.arange(self.nnz, dtype=index.dtype, device=index.device)
        return index

    @property
    def row(self) -> Tensor:
        """Each entry's row: [E]. A program checks it first: a compiled kernel's own check would end the process."""
        return _ROWS.apply(*self.fields) if tracing() and not portable() else self._index(True)

    @property
    def col(self) -> Tensor:
        """Each entry's column: [E]."""
        return self.T.row

    @property
    def device(self) -> torch.device:
        """Where the indices are."""
        return self.base_row.device

    @property
    def T(self) -> "Traced":
        """The same entries in the same order, with rows and columns swapped."""
        return self._then("T")

    @property
    def incidence(self) -> "Traced":
        """The N x E structure with an entry at (row[e], e)."""
        return self._then("I")

    def with_loops(self) -> "Traced":
        """These entries, then the diagonal."""
        return self._then("L")

    def off_diagonal(self) -> Tensor:
        """The numbers of the entries that are not on the diagonal."""
        return (self._index(True) != self._index(False)).nonzero()[:, 0]

    def without_loops(self, kept: Tensor | None = None) -> "Traced":
        """`kept` is `off_diagonal()`. Leave it out if no per-entry tensor meets the result."""
        if kept is not None and portable():
            return Traced(self.row.index_select(0, kept), self.col.index_select(0, kept), *self.shape)
        count = 0 if kept is None else kept.shape[0]
        return Traced(self.base_row, self.base_col, self.rows, self.cols, self.steps + "D", count)

    def derived(self, key: Hashable, build: Callable[[], Result]) -> Result:
        """`build()`, on every call: a program caches nothing."""
        return build()


AnyStructure = Structure | Traced


_ROWS = OpaqueOperator(
    "rows",
    "(Tensor row, Tensor col, SymInt rows, SymInt cols, str steps, SymInt kept) -> Tensor",
    run=lambda *fields: resolve(*fields[:-1]).row.to(torch.int64, copy=True),
    fake=lambda row, *rest: row.new_empty(Traced(row, *rest).nnz, dtype=torch.int64),
    plain=lambda *fields: Traced(*fields).row.to(torch.int64, copy=True),
)
