"""From a device's name to a device that works."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from sparsegnn.data import Dataset
from sparsegnn.train.recipes import TrainError, is_out_of_memory


def usable(name: str | torch.device) -> torch.device:
    """Under torchrun, "cuda" is the GPU of this process's local rank."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise TrainError(f"unknown device {name!r}; try cpu, cuda, cuda:1 or mps") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise TrainError(f"torch {torch.__version__} finds no {device.type} device here; use --device cpu")
    default = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    device = torch.device(device.type, default if device.index is None else device.index)
    if device.index >= (count := torch.accelerator.device_count()):
        raise TrainError(f"there is no {device}: torch finds {count}, numbered from 0")
    return device


def on_host(dataset: Dataset) -> Dataset:
    """A `Data` may come from a GPU. Splits, sampling and reports work on the CPU."""
    splits = None if dataset.splits is None else dataset.splits.cpu()
    return replace(dataset, data=copy.copy(dataset.data).cpu(), splits=splits)


@contextmanager
def working_on(name: str | torch.device, memory_hint: str) -> Iterator[torch.device]:
    """Make the device the current one, and afterwards leave it and torch's generators as they were.

    A failed allocation becomes a `TrainError` that ends in `memory_hint`.
    """
    device = usable(name)
    forked = {"devices": []} if device.index is None else {"devices": [device], "device_type": device.type}
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, torch.random.fork_rng(**forked):
        try:
            yield device
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
                raise
            in_ram = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
            raise TrainError(f"{'cpu' if in_ram else device} ran out of memory; {memory_hint}") from error
