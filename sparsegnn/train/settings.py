"""What a job is asked to do, checked before torch is imported."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sparsegnn.train.recipes import Recipe, TrainError, candidates

AUTO_SECONDS = 240.0
DEFAULT_FANOUT = 10


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `fit` that decide its result. A job can be resumed only with the same ones."""

    model: str
    runs: int = 1
    seed: int = 0
    batch_size: int | None = None
    fanout: Sequence[int] | None = None
    time_budget: float | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("runs", "batch_size", "time_budget"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise TrainError(f"{name} must be above 0, not {value}")
        if not 0 <= self.seed < 2**32:
            raise TrainError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.fanout is not None:
            if self.batch_size is None:
                raise TrainError("--fanout needs --batch-size")
            if not self.fanout or not all(count == -1 or 0 < count < 2**31 for count in self.fanout):
                raise TrainError(
                    f"a fanout is a count per layer, or -1 for all neighbours, not {list(self.fanout)}"
                )
            if self.overrides.get("layers") not in (None, len(self.fanout)):
                raise TrainError(
                    f"--fanout needs one count for each of the {self.overrides['layers']} layers"
                )
        self.recipes()

    @property
    def neighbours(self) -> list[int]:
        """How many neighbours each hop samples. Empty in full-batch training."""
        if self.batch_size is None:
            return []
        return list(self.fanout or [DEFAULT_FANOUT] * (self.overrides.get("layers") or 2))

    @property
    def seconds(self) -> float | None:
        """The time that a run may spend on epochs."""
        return self.time_budget or (AUTO_SECONDS if self.model == "auto" else None)

    def recipes(self, dataset: str = "") -> list[Recipe]:
        depth = {"layers": len(self.neighbours)} if self.neighbours else {}
        return candidates(self.model, dataset, **self.overrides | depth)

    def flat(self) -> dict[str, Any]:
        """The options by name, as `fit` takes them."""
        return {name: value for name, value in vars(self).items() if name != "overrides"} | self.overrides
