"""Whole training steps after `accelerate`, against the script as written."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

import sparsegnn
from benchmarks.registry import OURS, Case, Run, Settings, suite
from benchmarks.scripts import SCRIPTS, Script, stepper

GROUP = "Whole training steps, against the script as written"


def first_losses(given: Script, swap: bool, steps: int) -> list[float]:
    """Of a copy of the model, from a fixed seed and with torch's dropout masks."""
    model = copy.deepcopy(given.model)
    step = stepper(given, sparsegnn.accelerate(model, strict=True, torch_masks=True) if swap else model)
    torch.manual_seed(0)
    return [step() for _ in range(steps)]


def _run(given: Script, swap: bool) -> Run:
    """What it returns, for the check that both sides agree, is the losses of two steps under the same masks."""
    losses, model = torch.tensor(first_losses(given, swap, 2)), copy.deepcopy(given.model)
    step = stepper(given, sparsegnn.accelerate(model) if swap else model)

    def run() -> torch.Tensor:
        step()
        return losses

    run()  # a graph's second step still derives what later ones reuse
    return run


@suite
def scripts(settings: Settings) -> Iterator[Case]:
    for name, (family, build) in SCRIPTS.items() if settings.device.type == "cpu" else ():
        torch.manual_seed(0)
        run = partial(_run, build())
        yield Case(GROUP, f"{family}: {name}", {OURS: partial(run, True), "PyG": partial(run, False)})
