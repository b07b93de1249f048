"""Lines for people. Progress goes to stderr; so does everything else when stdout is for JSON or a table."""

import os
import time
from collections import Counter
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
    """Whether this process is rank 0 under torchrun, or alone. It reads the environment, and needs no torch."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


class Printer:
    """Prints lines of a dim title and a text, on stdout or on `stderr`. Ranks other than 0 print nothing."""

    def __init__(self, stderr: bool) -> None:
        self.console = Console(stderr=stderr, quiet=not is_first_rank(), soft_wrap=True, highlight=False)

    def line(self, title: str, text: str, style: str = "") -> None:
        """Print `text` beside `title`, in a Rich `style`. Markup in the text is shown as it is."""
        # The text may come from a file, and must not steer the terminal.
        printable = "".join(letter if letter.isprintable() else " " for letter in text)
        self.console.print(Text.assemble((f"{title:<10}", "dim"), (printable, style)))

    def graph(self, sizes: dict[str, Any]) -> None:
        """Print the sizes and notes that `data.summary.describe` gives."""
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
        """Print the chosen recipe, the speed, the baseline and the test score."""

        def shown(score: float) -> str:
            return f"{score:.1%}" if result.metric == "accuracy" else f"{score:.3f}"

        runs = len(result.runs)
        if result.settings.model == "auto":
            chosen = Counter(trial.recipe.name for trial in result.runs)
            counts = [f"{name} ({count} runs)" if count > 1 else name for name, count in chosen.items()]
            self.line("Chosen", f"{', '.join(counts)}, on validation")
        duration = (
            f"{result.epoch_ms:,.1f} ms" if result.epoch_ms < 2000 else f"{result.epoch_ms / 1000:,.1f} s"
        )
        self.line("Speed", f"{duration} per epoch, with the {result.backend} backend")
        deviation = f" ± {shown(result.test_std)} over {runs} runs" if runs > 1 else ""
        metric = "accuracy" if result.metric == "accuracy" else "ROC AUC"
        self.line("Baseline", f"{shown(result.majority)} from always answering the commonest class")
        self.line(
            "Result",
            f"test {metric} {shown(result.test)}{deviation} (validation {shown(result.val)})",
            "bold",
        )


class Progress:
    """A bar on a terminal, or else a line now and then, and one line for each trial that ends."""

    def __init__(self, runs: int) -> None:
        self.printer = Printer(stderr=True)
        self.runs = runs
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
        self.due = time.monotonic() + self.interval
        name = trial.recipe.name
        title = f"Run {trial.run + 1}/{self.runs}" if self.runs > 1 else "Training"
        if trial.stop:
            best = (
                f"validation {trial.val:.3f} at epoch {trial.best_epoch}"
                if trial.best_epoch
                else "no good epoch"
            )
            self.printer.line(title, f"{name}: {best} of {len(trial.history)}{_STOPS.get(trial.stop, '')}")
            return
        decimals = 0 if epochs == int(epochs) else 2
        status = f"epoch {epochs:.{decimals}f}/{trial.recipe.epochs}"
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
