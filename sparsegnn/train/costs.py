"""What a recipe will take in memory and time, estimated from sizes alone."""

import math
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch_geometric.data import Data

from sparsegnn.train.features import is_sparse, sample_rows
from sparsegnn.train.recipes import ATTENTION, STACKED, Recipe, TrainError

SAMPLING_HINT = "train in mini-batches, as with --batch-size 1024 --fanout 10,10"
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Sizes(NamedTuple):
    nodes: int
    edges: int
    features: int  # the width of the first layer
    stored: float  # numbers per node in its input: the non-zeros, if it is sparse
    dense: int  # the width of the dense input, or 0 if there is none
    classes: int

    @staticmethod
    def of(data: Data, classes: int) -> "Sizes":
        if data.x is None:
            return Sizes(data.num_nodes, data.num_edges, data.num_nodes, 2, 0, classes)
        sample, width = sample_rows(data.x), data.x.shape[1]
        stored = int(sample.count_nonzero()) / len(sample) if is_sparse(sample) else width
        return Sizes(data.num_nodes, data.num_edges, width, stored, width, classes)


def full_batch_bytes(recipe: Recipe, sizes: Sizes) -> int:
    """Peak memory beyond the data itself. It errs low, so that no job that fits is refused."""
    narrow = recipe.model in ("sgc", "appnp")  # they propagate logits, and backward keeps none of the steps
    kept_per_layer = (4 if recipe.residual else 2) + {"transformer": 3, "gatv2": 2, "gat": 1}.get(
        recipe.model, 0
    )
    layers = 1 if narrow else recipe.layers - (not recipe.residual)
    hidden = 0 if recipe.model == "sgc" else recipe.hidden
    per_node = (
        sizes.dense
        + sizes.stored * bool(recipe.dropout)
        + hidden * (kept_per_layer * layers + 1)
        + 3 * sizes.classes
    )
    per_edge = 4 + 14 * recipe.learn_edges
    parameters = (
        5 * sizes.features * (hidden or sizes.classes)
    )  # with gradients, Adam's state and the best copy
    return int(4 * (sizes.nodes * per_node + sizes.edges * per_edge + parameters))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"  # a container's
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit) - psutil.Process().memory_info().rss)


def that_fit(recipes: list[Recipe], sizes: Sizes, device: torch.device) -> list[Recipe]:
    """The recipes that can be trained full-batch. It is an error if none can."""
    free = free_bytes(device)
    if fitting := [recipe for recipe in recipes if full_batch_bytes(recipe, sizes) <= free]:
        return fitting
    needed = min(full_batch_bytes(recipe, sizes) for recipe in recipes)
    raise TrainError(
        f"full-batch training needs at least {needed / 1e9:,.1f} GB, "
        f"but {device} has {free / 1e9:,.1f} GB free; {SAMPLING_HINT}"
    )


def epoch_seconds(
    recipe: Recipe, sizes: Sizes, train_nodes: int, fanout: list[int], device: torch.device
) -> float:
    """An epoch's time on a nominal two-core machine or GPU. It is a count of work: no clock goes into it."""
    width = max(sizes.classes, 16) if recipe.model in ("sgc", "appnp") else recipe.hidden
    wide_layers = recipe.layers - (recipe.model in (*STACKED, "mlp") and not recipe.residual)
    per_node = sizes.stored * recipe.hidden * 1e-10 + wide_layers * width * (5e-9 + width * 8e-11)
    per_edge = recipe.hops * width * (6e-10 if recipe.model in ATTENTION else 1e-10)
    seconds = sizes.nodes * per_node + sizes.edges * per_edge
    if fanout:
        degree = sizes.edges / sizes.nodes
        reach = math.prod(1 + (degree if count < 0 else min(count, degree)) for count in fanout)
        seconds += (train_nodes * reach + sizes.edges * recipe.hops) * (sizes.stored + width) * 1e-9
    return seconds / (1 if device.type == "cpu" or fanout else 30) + 5e-4 * recipe.layers
