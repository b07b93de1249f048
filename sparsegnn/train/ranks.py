"""This process's place among those that torchrun started."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, unless there is none or the caller has joined it already."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        dist.init_process_group("nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def from_first(value: Value) -> Value:
    """Rank 0's `value`, on every rank. Whatever decides the next step goes through here."""
    if world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def total(value: torch.Tensor) -> torch.Tensor:
    """The sum over ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(value)
    return value


def averaging(network: torch.nn.Module) -> torch.nn.Module:
    """`network`, with gradients averaged over the ranks."""
    if world_size() == 1:
        return network
    # No buffer changes in training, and one may be the whole edge list. torch 2.13 renamed the option.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(network, **options)
