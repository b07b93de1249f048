"""This process's place among those that torchrun started."""

import inspect
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sparsegnn.train.recipes import TrainError

Value = TypeVar("Value")
POLL_SECONDS = 0.005


def rank() -> int:
    """This process's number in the process group, or 0 if there is none."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    """The number of processes in the group, or 1 if there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, unless there is none or the caller has joined it already."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ or dist.is_initialized():
        yield
        return
    store, own_rank, size = _rendezvous()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(_fresh_prefix(store, own_rank, size), store),
        rank=own_rank,
        world_size=size,
        device_id=device if device.type == "cuda" else None,
    )
    try:
        yield
    finally:
        dist.destroy_process_group()


@cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    """Kept for later calls: rank 0 may be the store's server, and the others may come back before it."""
    return next(dist.rendezvous("env://"))


def _fresh_prefix(store: dist.Store, own_rank: int, size: int) -> str:
    """A prefix for the store's keys that all the living ranks share, and that no earlier group has used.

    torchrun's store outlives a group, so it still has the addresses of dead ranks. Its count of restarts
    can differ between machines. So each rank asks under a random name, and rank 0 answers until all confirm.
    """
    name = f"sparsegnn/{uuid.uuid4()}"
    if own_rank > 0:
        store.set(f"sparsegnn/asking/{own_rank}", name)
        prefix = store.get(name).decode()
        store.set(f"{prefix}/confirmed/{own_rank}", "yes")
        return prefix
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{name}/confirmed/{other}"]):
            if time.monotonic() > deadline:
                raise TrainError(f"rank {other} did not join the job within {dist.default_pg_timeout}")
            store.set(store.get(f"sparsegnn/asking/{other}").decode(), name)
            time.sleep(POLL_SECONDS)
    return name


def run_on_rank_zero(step: Callable[[], Value]) -> Value:
    """Run `step` on rank 0 alone. Every rank gets its result, or else an error, so that none is left waiting."""
    if rank() > 0:
        outcome: Any = broadcast(None)
        if isinstance(outcome, TrainError):
            raise outcome
        return outcome
    try:
        value = step()
    except Exception as error:
        broadcast(error if isinstance(error, TrainError) else TrainError(f"rank 0 failed: {error!r}"))
        raise
    return broadcast(value)


def broadcast(value: Value) -> Value:
    """Rank 0's `value`, on every rank. Whatever decides the next step goes through here."""
    if world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def all_reduce_sum(value: torch.Tensor) -> torch.Tensor:
    """The sum over ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(value)
    return value


def data_parallel(network: torch.nn.Module) -> torch.nn.Module:
    """`network`, with gradients averaged over the ranks."""
    if world_size() == 1:
        return network
    # A buffer may be the whole edge list, and of batch norm only rank 0's statistics are kept.
    # torch 2.13 renamed the option.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(network, **options)
