"""The counter-based hash behind attention dropout. Every backend draws these same bits.

With 32-bit wrapping arithmetic, and `low` and `high` the halves of the seed, entry e and head h are kept when

    mix(mix(e ^ low) + high + h * HEAD_STEP) >> 8  >=  threshold(p)

so backward recomputes the mask and nothing is stored.
"""

import torch
from torch import Tensor

HEAD_STEP = 0x9E3779B9
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # of Wellons' lowbias32
_WORD = 0xFFFFFFFF


def threshold(p: float) -> int:
    """The least 24-bit draw that is kept."""
    return round(p * (1 << 24))


def rescale(p: float) -> float:
    """The factor for what is kept."""
    return 1 / (1 - p) if p < 1 else 0.0


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * MULTIPLIERS[0]) & _WORD
    x = ((x ^ (x >> 15)) * MULTIPLIERS[1]) & _WORD
    return x ^ (x >> 16)


def keep_mask(seed: Tensor, p: float, entries: Tensor, heads: int) -> Tensor:
    """Whether each head of the `entries` [E] is kept: [E, heads]."""
    keys = _mix(entries ^ (seed & _WORD)) + (seed >> 32)
    steps = torch.arange(heads, device=seed.device) * HEAD_STEP
    return _mix((keys[:, None] + steps) & _WORD) >> 8 >= threshold(p)


def factors(seed: Tensor, p: float, like: Tensor) -> Tensor:
    """0 for a dropped weight and 1 / (1 - p) for a kept one, in the shape [E, H] and the dtype of `like`."""
    entries = torch.arange(like.shape[0], device=like.device)
    return keep_mask(seed, p, entries, like.shape[1]).to(like.dtype) * rescale(p)
