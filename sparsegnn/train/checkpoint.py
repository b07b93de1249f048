"""All that an unfinished job has done, as one safetensors file with JSON in its header."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sparsegnn.train.files import atomic
from sparsegnn.train.recipes import Recipe, TrainError
from sparsegnn.train.results import Trial
from sparsegnn.train.trainer import Epoch

VERSION = 1
Weights = dict[str, Tensor]


@dataclass
class State:
    trials: list[Trial] = field(default_factory=list)
    kept: Weights = field(default_factory=dict)  # of the best finished trial
    best: Weights = field(default_factory=dict)  # of the last trial's best epoch
    current: Weights = field(default_factory=dict)  # of its last epoch
    adam: dict[int, Weights] = field(default_factory=dict)  # by parameter number

    def scored(self) -> list[Trial]:
        return [trial for trial in self.trials if not math.isnan(trial.test)]


def write(path: Path, job: dict[str, Any], state: State) -> None:
    """`job` says what was asked for."""
    groups = [("kept", state.kept), ("best", state.best), ("current", state.current), *state.adam.items()]
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for group, weights in groups
        for name, tensor in weights.items()
    }
    trials = [vars(trial) | {"recipe": asdict(trial.recipe)} for trial in state.trials]
    with atomic(path) as draft:
        save_file(
            tensors, draft, {"sparsegnn": json.dumps({"version": VERSION, "job": job, "trials": trials})}
        )


def read(path: Path, job: dict[str, Any]) -> State:
    """The state in `path`, which must be of the same `job`."""
    state = State()
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["sparsegnn"])
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/")
                weights = state.adam.setdefault(int(group), {}) if group.isdigit() else getattr(state, group)
                weights[name] = file.get_tensor(key).clone()
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise TrainError(f"{path} is not a sparsegnn checkpoint: {error}") from error
    if header["version"] > VERSION:
        raise TrainError(f"{path} needs a newer sparsegnn")
    for name in sorted(job.keys() | header["job"].keys()):
        if (now := job.get(name)) != (then := header["job"].get(name)):
            change = "the data has changed" if name == "data" else f"{name} was {then}, and is now {now}"
            raise TrainError(f"cannot resume from {path}: {change}")
    for trial in header["trials"]:
        parts = {
            "recipe": Recipe(**trial["recipe"]),
            "history": [Epoch(*epoch) for epoch in trial["history"]],
        }
        state.trials.append(Trial(**trial | parts))
    return state
