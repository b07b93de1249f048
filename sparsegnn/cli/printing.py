"""Lines for people. Progress goes to stderr; so does everything else when stdout is for JSON or a table."""

import math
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

LISTED_CLASSES = 20
_STOPS = {
    "behind": ", then stopped as too far behind",
    "time": ", out of time",
    "diverged": ", then the loss diverged",
}


def is_first_rank() -> bool:
    """Whether this process is rank 0 under torchrun, or alone. It reads the environment, and needs no torch."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


class Printer:
    """Prints lines of a dim title and a text, on stdout or on `stderr`. Ranks other than 0 print nothing."""

    def __init__(self, stderr: bool) -> None:
        self.console = Console(stderr=stderr, quiet=not is_first_rank(), soft_wrap=True, highlight=False)

    def line(self, title: str, text: str, style: str = "", title_style: str = "dim") -> None:
        """Print `text` beside `title`, in a Rich `style`. Markup in the text is shown as it is."""
        # The text may come from a file, and must not steer the terminal.
        printable = "".join(letter if letter.isprintable() else " " for letter in text)
        self.console.print(Text.assemble((f"{title:<10}", title_style), (printable, style)))

    def graph(self, sizes: dict[str, Any]) -> None:
        """Print the sizes, notes and warnings that `data.summary.describe` gives."""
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
        self.warnings(sizes["warnings"])

    def warnings(self, warnings: list[str]) -> None:
        """Print each warning on a line that stands out."""
        for warning in warnings:
            self.line("Warning", warning, "yellow", title_style="bold yellow")

    def result(self, result: "Result") -> None:
        """Print what was chosen, the speed, each class's scores, the baselines, the test score and the warnings."""
        from sparsegnn.train.baselines import TITLES as BASELINES
        from sparsegnn.train.metrics import TITLES, shown

        metric = result.metric
        runs = len(result.runs)
        of_best = ", in the best run" if runs > 1 else ""
        if result.settings.model == "auto" and result.outcome.members:
            self.line("Chosen", f"on validation{of_best}:")
            for name, weight in result.outcome.members:
                self.line("", f"{weight:4.0%}  {name}")
        duration = (
            f"{result.epoch_ms:,.1f} ms" if result.epoch_ms < 2000 else f"{result.epoch_ms / 1000:,.1f} s"
        )
        self.line("Speed", f"{duration} per epoch, with the {result.backend} backend")
        self._per_class(result, of_best)

        def both(val: float, test: float) -> str:
            validation = f"validation {shown(val, metric)}"
            return validation if math.isnan(test) else f"{shown(test, metric)} ({validation})"

        lines = [f"{both(*scores)} from {BASELINES[name]}" for name, scores in result.baselines.items()]
        if not math.isnan(result.majority):
            lines.append(f"{shown(result.majority, metric)} from always answering the commonest class")
        for place, line in enumerate(lines):
            self.line("" if place else "Baselines", line)
        if (label_free := result.outcome.label_free) is not None:
            self.line(
                "New ids", f"{both(*label_free)} from the label-free model, which answers for other graphs"
            )
        validation = shown(result.val, metric)
        if math.isnan(result.test):
            cause = (
                "the test nodes are all of one class"
                if result.split.test.any()
                else "no test node has a label"
            )
            self.line(
                "Result", f"validation {TITLES[metric]} {validation}, and no test score: {cause}", "bold"
            )
            self.line("", "the model was chosen on the validation nodes, so expect a little less on others")
        else:
            scored = sum(not math.isnan(score) for score in result.scores)
            over = f"{runs} runs" if scored == runs else f"the {scored} of {runs} runs that have one"
            deviation = f" ± {shown(result.test_std, metric)} over {over}" if runs > 1 else ""
            score = f"test {TITLES[metric]} {shown(result.test, metric)}{deviation} (validation {validation})"
            self.line("Result", score, "bold")
        self.warnings(result.warnings)

    def _per_class(self, result: "Result", of_best: str) -> None:
        table = result.per_class
        self.line("Classes", f"precision  recall     F1    nodes  (on the {result.scored_on} nodes{of_best})")
        listed = table.index.isin(table["nodes"].nlargest(LISTED_CLASSES).index)
        for name, *ratios, nodes in table[listed].itertuples():
            precision, recall, f1 = ("-" if math.isnan(ratio) else f"{ratio:.3f}" for ratio in ratios)
            self.line("", f"{precision:>9}{recall:>8}{f1:>7}{nodes:>9,}  {name}")
        if len(table) > LISTED_CLASSES:
            self.line("", f"and {len(table) - LISTED_CLASSES:,} smaller ones, which --json lists")
        rarer = result.rarer_class
        if not math.isnan(result.average_precision):
            self.line("", f"average precision {result.average_precision:.3f} for class {rarer}")
        weights = result.class_weights
        if max(weights.values()) > 1:
            if rarer is None:
                rule = f"rare classes count up to {max(weights.values()):.3g} times their probability"
            else:
                rule = f"class {rarer} is predicted from a probability of {1 / (1 + weights[rarer]):.3g}"
            self.line("", f"{rule}, as chosen on validation")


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
