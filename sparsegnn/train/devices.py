"""The device that a job runs on, its free memory, and the memory and time that a recipe would take there."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch_geometric.data import Data

from sparsegnn.data import Dataset
from sparsegnn.data.errors import Wording, is_out_of_memory, option, phrase
from sparsegnn.train.features import DEGREE_BUCKETS, is_sparse, sample_rows
from sparsegnn.train.recipes import ATTENTION, STACKED, Recipe, TrainError

SAMPLING_HINT = phrase(
    "train in mini-batches, as with ",
    option("batch_size", 1024),
    Wording(", ", " "),
    option("fanout", [10, 10]),
)
SMALLER_BATCHES_HINT = phrase("lower ", option("batch_size"), " or ", option("fanout"))
_KEPT_FOR_ATTENTION = {"transformer": 3, "gatv2": 2, "gat": 1}  # further [N, hidden] tensors per layer
_DENSE_PRODUCTS = {"transformer": 5, "gatv2": 3, "gat": 2.5, "sage": 2}  # a layer's work, beside GCN's
PROC_SELF = Path("/proc/self")


def resolve_device(name: str | torch.device) -> torch.device:
    """The device called `name`, if torch finds it. Under torchrun, "cuda" is the GPU of the local rank."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise TrainError(f"unknown device {name!r}; try cpu, cuda, cuda:1 or mps") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise TrainError(
            f"torch {torch.__version__} finds no {device.type} device here; use ", option("device", "cpu")
        )
    default = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    device = torch.device(device.type, default if device.index is None else device.index)
    if device.index >= (count := torch.accelerator.device_count()):
        raise TrainError(f"there is no {device}: torch finds {count}, numbered from 0")
    return device


def on_host(dataset: Dataset) -> Dataset:
    """`dataset` on the CPU, where splits, sampling and reports work. A `Data` may come from a GPU."""
    splits = None if dataset.splits is None else dataset.splits.cpu()
    return replace(dataset, data=copy.copy(dataset.data).cpu(), splits=splits)


@contextmanager
def working_on(name: str | torch.device, memory_hint: str | Wording) -> Iterator[torch.device]:
    """Make the device the current one, and afterwards leave it and torch's generators as they were.

    A failed allocation becomes a `TrainError` that ends in `memory_hint`.
    """
    device = resolve_device(name)
    forked = {"devices": []} if device.index is None else {"devices": [device], "device_type": device.type}
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, torch.random.fork_rng(**forked):
        try:
            yield device
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
                raise
            in_ram = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
            raise TrainError(f"{'cpu' if in_ram else device} ran out of memory; ", memory_hint) from error


class Sizes(NamedTuple):
    """The sizes of a graph that decide what training on it costs."""

    nodes: int
    edges: int
    features: int  # the width of the first layer
    stored: float  # numbers per node in its input: the non-zeros, if it is sparse
    dense: int  # the width of the dense input, or 0 if there is none
    classes: int

    @staticmethod
    def of(data: Data, classes: int) -> "Sizes":
        """The sizes of `data`. Its sparsity is judged from a sample of the rows."""
        if data.x is None:
            return Sizes(data.num_nodes, data.num_edges, data.num_nodes, 2, 0, classes)
        sample = sample_rows(data.x)
        width = data.x.shape[1]
        stored = int(sample.count_nonzero()) / len(sample) if is_sparse(sample) else width
        return Sizes(data.num_nodes, data.num_edges, width, stored, width, classes)


def full_batch_bytes(recipe: Recipe, sizes: Sizes) -> int:
    """Peak memory beyond the data itself. It errs low, so that no job that fits is refused."""
    narrow = recipe.model in ("sgc", "appnp")  # they propagate logits, and backward keeps none of the steps
    first_width = sizes.features if sizes.dense or not recipe.has_context else DEGREE_BUCKETS
    kept_per_layer = (4 if recipe.residual else 2) + _KEPT_FOR_ATTENTION.get(recipe.model, 0)
    if narrow:
        wide_layers = 1
    elif recipe.residual:
        wide_layers = recipe.layers
    else:
        wide_layers = recipe.layers - 1  # the last one gives the logits
    hidden = 0 if recipe.model == "sgc" else recipe.hidden
    per_node = sizes.dense + hidden * (kept_per_layer * wide_layers + 1) + 3 * sizes.classes
    input_after_dropout = sizes.stored if recipe.dropout else 0
    per_edge = 18 if recipe.learn_edges else 4
    # The first layer's weights, with their gradients, Adam's state and the best copy.
    parameters = 5 * first_width * (hidden or sizes.classes)
    return int(4 * (sizes.nodes * (per_node + input_after_dropout) + sizes.edges * per_edge + parameters))


def free_bytes(device: torch.device) -> int:
    """The memory that this process can still take on a CUDA device, or for any other device on the host."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_cgroup_headroom()])


def _cgroup_headroom() -> Iterator[int]:
    """The bytes left under each memory limit that a container or a scheduler has set for this process."""
    for group in _memory_cgroups():
        with suppress(OSError, ValueError, KeyError):  # this level has no limit that can be read
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            # Only anonymous memory counts as used, because the kernel gives up cached files on demand.
            if (group / "memory.max").exists():  # cgroup v2
                limit = (group / "memory.max").read_text().strip()
                used = stat["anon"]
            else:
                limit = (group / "memory.limit_in_bytes").read_text()
                used = stat["total_rss"]
                limit = min(limit, stat.get("hierarchical_memory_limit", limit), key=int)
            if limit != "max":
                yield max(0, int(limit) - int(used))


def _memory_cgroups() -> Iterator[Path]:
    """The folders of this process's memory cgroup and of those above it. There are none outside Linux."""
    try:
        memberships = [line.split(":", 2) for line in (PROC_SELF / "cgroup").read_text().splitlines()]
        mounts = (PROC_SELF / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    own = {controller: path for _, controllers, path in memberships for controller in controllers.split(",")}
    for mount in mounts:
        fields = mount.split()
        root, mount_point = fields[3:5]
        file_system = fields[fields.index("-") + 1]
        options = fields[-1].split(",")
        if file_system == "cgroup2":
            path = Path(own.get("", "/"))
        elif file_system == "cgroup" and "memory" in options:
            path = Path(own.get("memory", "/"))
        else:
            continue
        below = path.relative_to(root) if path.is_relative_to(root) else Path()
        yield from (Path(mount_point, level) for level in (below, *below.parents))


def recipes_that_fit(recipes: list[Recipe], sizes: Sizes, device: torch.device) -> list[Recipe]:
    """The recipes that can be trained full-batch. It is an error if none can."""
    free = free_bytes(device)
    if fitting := [recipe for recipe in recipes if full_batch_bytes(recipe, sizes) <= free]:
        return fitting
    needed = min(full_batch_bytes(recipe, sizes) for recipe in recipes)
    raise TrainError(
        f"full-batch training needs at least {needed / 1e9:,.1f} GB, "
        f"but {device} has {free / 1e9:,.1f} GB free; ",
        SAMPLING_HINT,
    )


def epoch_seconds(
    recipe: Recipe, sizes: Sizes, train_nodes: int, fanout: list[int], device: torch.device
) -> float:
    """An epoch's time on a nominal two-core machine or GPU. It is a count of work: no clock goes into it."""
    width = max(sizes.classes, 16) if recipe.model in ("sgc", "appnp") else recipe.hidden
    wide_layers = recipe.layers
    if recipe.model in (*STACKED, "mlp") and not recipe.residual:
        wide_layers -= 1  # the last one gives the logits
    products = _DENSE_PRODUCTS.get(recipe.model, 1) + recipe.root_weight
    per_node = sizes.stored * recipe.hidden * 8e-11 + wide_layers * width * (7e-9 + products * width * 8e-11)
    per_edge = recipe.hops * width * (6e-10 if recipe.model in ATTENTION else 1e-10)
    seconds = (sizes.nodes * per_node + sizes.edges * per_edge) * (1.7 if recipe.both_directions else 1)
    if fanout:
        degree = sizes.edges / sizes.nodes
        reach = math.prod(1 + (degree if count < 0 else min(count, degree)) for count in fanout)
        seconds += (train_nodes * reach + sizes.edges * recipe.hops) * (sizes.stored + width) * 1e-9
    return (
        seconds / (1 if device.type == "cpu" or fanout else 30)
        + (1e-3 if recipe.residual else 5e-4) * recipe.layers
    )
