"""A small exact t-SNE (van der Maaten and Hinton, 2008), with equal affinity among nearest neighbours."""

import torch
from torch import Tensor

NEIGHBOURS, STEPS, EARLY_STEPS = 15, 300, 60


def tsne(x: Tensor) -> Tensor:
    """Points [N, 2] that keep the neighbours of x [N, F]. It starts from the principal components."""
    count, x = len(x), x - x.mean(0)
    nearest = (
        torch.cdist(x, x).fill_diagonal_(torch.inf).topk(min(NEIGHBOURS, count - 1), largest=False).indices
    )
    affinity = x.new_zeros(count, count).scatter_(1, nearest, 1.0)
    affinity = (affinity + affinity.T) / (2 * nearest.numel())
    left, spread, _ = torch.linalg.svd(torch.nn.functional.pad(x, (0, 1)), full_matrices=False)
    points = left[:, :2] * spread[:2]
    points, velocity = points * 0.01 / points.std().clamp(min=1e-12), x.new_zeros(count, 2)
    for step in range(STEPS):
        exaggeration, norms, ones = (
            8 if step < EARLY_STEPS else 1,
            points.square().sum(1, True),
            x.new_ones(count, 1),
        )
        # 1 / (1 + squared distance), as one product
        kernel = torch.cat([points, norms + 1, ones], 1) @ torch.cat([-2 * points, ones, norms], 1).T
        kernel.reciprocal_().fill_diagonal_(0)
        pull = torch.add(affinity, kernel, alpha=-1 / (exaggeration * float(kernel.sum()))).mul_(kernel)
        velocity = 0.85 * velocity + count / 2 * (pull @ points - pull.sum(1, True) * points)
        points = points + velocity
    return points
