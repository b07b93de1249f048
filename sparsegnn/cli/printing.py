"""Lines for people. Progress goes to stderr; so does everything else when stdout is for JSON or a table."""

import os
import time
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from sparsegnn.train import Result, Trial

_STOPS = {"time": ", out of time", "diverged": ", then the loss diverged"}


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


class Printer:
    def __init__(self, stderr: bool) -> None:
        self.console = Console(stderr=stderr, quiet=not is_first_rank(), soft_wrap=True, highlight=False)

    def line(self, title: str, text: str, style: str = "") -> None:
        printable = "".join(
            letter if letter.isprintable() else " " for letter in text
        )  # it may come from a file
        self.console.print(Text.assemble((f"{title:<10}", "dim"), (printable, style)))

    def graph(self, sizes: dict[str, Any]) -> None:
        features = f"{sizes['features']:,} features" if sizes["features"] else "no features"
        classes = f"{sizes['classes']:,} classes" if sizes["classes"] else "no labels"
        if 0 < sizes["labelled"] < sizes["nodes"]:
            classes += f" ({sizes['labelled']:,} nodes labelled)"
        self.line(
            "Graph",
            "{data}: {nodes:,} nodes, {edges:,} directed edges, ".format(**sizes) + f"{features}, {classes}",
        )
        for note in sizes["notes"]:
            self.line("", note)

    def result(self, result: "Result") -> None:
        def shown(score: float) -> str:
            return f"{score:.1%}" if result.metric == "accuracy" else f"{score:.3f}"

        runs, names = len(result.runs), [trial.recipe.name for trial in result.runs]
        if result.settings.model == "auto":
            counts = [
                name + f" ({names.count(name)} runs)" * (names.count(name) > 1)
                for name in dict.fromkeys(names)
            ]
            self.line("Chosen", f"{', '.join(counts)}, on validation")
        each = f"{result.epoch_ms:,.1f} ms" if result.epoch_ms < 2000 else f"{result.epoch_ms / 1000:,.1f} s"
        self.line("Speed", f"{each} per epoch, with the {result.backend} backend")
        spread = f" ± {shown(result.test_std)} over {runs} runs" if runs > 1 else ""
        metric = "accuracy" if result.metric == "accuracy" else "ROC AUC"
        self.line("Baseline", f"{shown(result.majority)} from always answering the commonest class")
        self.line(
            "Result", f"test {metric} {shown(result.test)}{spread} (validation {shown(result.val)})", "bold"
        )


class Progress:
    """A bar on a terminal, or else a line now and then, and one line for each trial that ends."""

    def __init__(self, runs: int) -> None:
        self.printer, self.runs = Printer(stderr=True), runs
        console = self.printer.console
        self.live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self.interval = 0.1 if console.is_terminal else 10.0  # seconds; drawing costs more than a small epoch
        self.due = 0.0 if console.is_terminal else time.monotonic() + self.interval

    def __enter__(self) -> "Progress":
        if self.printer.console.is_terminal:
            self.live.start()
            self.live.update(
                Text(f"{'':<10}starting (the first run on a machine compiles its kernels)", "dim"),
                refresh=True,
            )
        return self

    def __exit__(self, *error: object) -> None:
        self.live.stop()

    def __call__(self, trial: "Trial", epochs: float) -> None:
        if not trial.stop and time.monotonic() < self.due:
            return
        self.due, name = time.monotonic() + self.interval, trial.recipe.name
        title = f"Run {trial.run + 1}/{self.runs}" if self.runs > 1 else "Training"
        if trial.stop:
            best = (
                f"validation {trial.val:.3f} at epoch {trial.best_epoch}"
                if trial.best_epoch
                else "no good epoch"
            )
            self.printer.line(title, f"{name}: {best} of {len(trial.history)}{_STOPS.get(trial.stop, '')}")
            return
        status = f"epoch {epochs:.{0 if epochs == int(epochs) else 2}f}/{trial.recipe.epochs}"
        if trial.history:
            status += f", loss {trial.history[-1].train_loss:.3f}, val {trial.history[-1].val_score:.3f}"
        if not self.live.is_started:
            self.printer.line(title, f"{name}: {status}")
            return
        row = Table.grid(padding=(0, 1))
        row.add_row(
            Text(f"{title:<9}", "dim"),
            name,
            ProgressBar(trial.recipe.epochs, epochs, width=12),
            Text(status, no_wrap=True),
        )
        self.live.update(row, refresh=True)
