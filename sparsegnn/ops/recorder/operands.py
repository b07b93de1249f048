"""The real tensors and numbers that a recording's formulas read."""

import torch
from torch import Tensor

from sparsegnn.formula import SHARED, Expr
from sparsegnn.formula import expression as e


class Operand:
    """A tensor with its rows first. It is replaced by a copy if the original is about to be written to."""

    __slots__ = ("input", "original", "tensor")

    def __init__(self, original: Tensor, tensor: Tensor, input: Expr | None) -> None:
        self.original = original  # kept alive, since it is found by its id
        self.tensor = tensor
        self.input = input

    def protect(self) -> None:
        """Keep the present numbers."""
        self.tensor = self.tensor.clone()


class Operands:
    """Slots are numbered in the order of first use, so the same code gives the same formula on every call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.slots: list[Operand] = []
        self.learning = 0  # a bit for each slot that needs a gradient
        self.scalars: list[float] = []
        self._known: dict[tuple[int, int, int], Operand] = {}

    def read(self, x: Tensor, side: int, axis: int = 0) -> Expr:
        """The input whose rows on `side` are x's dimension `axis`, where it has size 1."""
        key = id(x), side, axis
        known = self._known.get(key)
        if known is None:
            tensor, shape, slot = x, tuple(x.shape), len(self.slots)
            if axis:
                with torch.enable_grad():  # a later use may need the gradient that this one does not
                    tensor = x.movedim(axis, 0)
            if not x.is_floating_point():
                tensor = tensor.to(
                    torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32
                )
            if not shape:
                tensor = tensor.to(self.device)
            row_shape = shape if side == SHARED else e.resized(shape, axis, 1)
            known = self._known[key] = Operand(x, tensor, e.operand(slot, side, row_shape))
            self.slots.append(known)
            self.learning |= tensor.requires_grad << slot
        assert known.input is not None
        return known.input

    def scalar(self, number: float) -> Expr:
        """A number that is passed to the kernel."""
        if number not in self.scalars:
            self.scalars.append(float(number))
            return e.scalar(len(self.scalars) - 1)
        return e.scalar(self.scalars.index(number))

    def keep(self, seed: Tensor | None, p: float, shape: e.Shape) -> Expr:
        """Dropout's mask."""
        assert seed is not None
        self.slots.append(Operand(seed, seed, None))
        return Expr("keep", (), shape, (len(self.slots) - 1, self.scalar(p).data))

    def before_write(self, x: Tensor) -> None:
        """Copy the operands that share x's memory. Later reads of it get a slot of their own."""
        address = x.untyped_storage().data_ptr()
        for key, operand in list(self._known.items()):
            if operand.original.untyped_storage().data_ptr() == address:
                del self._known[key]
                operand.protect()
