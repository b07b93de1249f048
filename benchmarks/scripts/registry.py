"""What a script is, and the training step around it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module


class Script(NamedTuple):
    model: Module
    loss: Callable[[Any, Any], Tensor]  # of the model and a batch
    batches: Sequence[Any]  # one is a whole graph; of several, each step gets a copy, as from a loader


# By name: the family, and the function that builds the script.
SCRIPTS: dict[str, tuple[str, Callable[[], Script]]] = {}


def script(family: str, name: str) -> Callable[[Callable[[], Script]], Callable[[], Script]]:
    def register(build: Callable[[], Script]) -> Callable[[], Script]:
        SCRIPTS[name] = family, build
        return build

    return register


def stepper(given: Script, model: Module) -> Callable[[], float]:
    """A function that takes one step of Adam and returns the loss. A model without parameters is only run."""
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, lr=0.001, weight_decay=5e-4) if parameters else None
    batches = itertools.cycle(given.batches)

    def step() -> float:
        batch = next(batches)
        if len(given.batches) > 1:
            batch = batch.__copy__().apply(lambda x: x if x.is_floating_point() else x.clone())
        if optimizer is None:
            return float(given.loss(model, batch))
        optimizer.zero_grad()
        loss = given.loss(model, batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
