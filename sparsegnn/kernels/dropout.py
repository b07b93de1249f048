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


def factors(seed: Tensor, p: float, like: Tensor) -> Tensor:
    """0 for a dropped weight and 1 / (1 - p) for a kept one, in the shape [E, H] and the dtype of `like`."""
    entries, heads = (torch.arange(size, device=like.device) for size in like.shape)
    keys = _mix(entries ^ (seed & _WORD)) + (seed >> 32)
    draws = _mix((keys[:, None] + heads * HEAD_STEP) & _WORD) >> 8
    return (draws >= threshold(p)).to(like.dtype) * rescale(p)
