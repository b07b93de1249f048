"""`sparsegnn train`."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from sparsegnn.cli import options
from sparsegnn.cli.options import option
from sparsegnn.cli.printing import Printer, Progress, is_first_rank
from sparsegnn.data import TableOptions
from sparsegnn.train import RECIPES, Recipe, TrainError, folder
from sparsegnn.train.recipes import AUTO_SECONDS, Settings

RECIPE = "Recipe (each overrides the model's own)"
LARGE = "Large graphs"
MODELS = f"auto, {', '.join(RECIPES)}. Default: auto for your own files, gcn for the citation graphs."


@options.with_table_flags
def train(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help=options.DATA_HELP)] = "cora",
    model: Annotated[str | None, option(None, MODELS, metavar="M")] = None,
    runs: Annotated[int, option(None, "Repeat with N seeds, and give the mean and spread.", metavar="N")] = 1,
    seed: Annotated[int, option(None, "The first run's seed. Default: 0.", metavar="S")] = 0,
    time_budget: Annotated[
        float | None, option(None, f"Time per run. Default for auto: {AUTO_SECONDS:.0f}.", metavar="SECONDS")
    ] = None,
    device: options.Device = "cpu",
    out: Annotated[
        Path | None, option(None, "Save the model, predictions and plots here.", metavar="DIR")
    ] = None,
    overwrite: options.Overwrite = False,
    resume: Annotated[bool, option(None, "Go on from the checkpoint in --out.", "--resume")] = False,
    as_json: options.Json = False,
    *,
    tables: TableOptions,
    epochs: Annotated[int | None, option(RECIPE, "The most epochs to train.", metavar="N")] = None,
    patience: Annotated[
        int | None, option(RECIPE, "Stop after N epochs without gain; 0 never does.", metavar="N")
    ] = None,
    hidden: Annotated[int | None, option(RECIPE, "Hidden width, over all heads.", metavar="N")] = None,
    layers: Annotated[int | None, option(RECIPE, "Layers, or propagation steps.", metavar="N")] = None,
    heads: Annotated[int | None, option(RECIPE, "Attention heads.", metavar="N")] = None,
    dropout: Annotated[float | None, option(RECIPE, "Dropout of features.", metavar="P")] = None,
    edge_dropout: Annotated[
        float | None, option(RECIPE, "Dropout of attention or propagation.", metavar="P")
    ] = None,
    lr: Annotated[float | None, option(RECIPE, "Adam's learning rate.", metavar="X")] = None,
    weight_decay: Annotated[float | None, option(RECIPE, "Adam's L2 penalty.", metavar="X")] = None,
    residual: Annotated[
        bool | None, option(RECIPE, "Add skip connections and layer norm.", "--residual")
    ] = None,
    batch_norm: Annotated[
        bool | None, option(RECIPE, "With --residual: batch norm for layer norm.", "--batch-norm")
    ] = None,
    both_directions: Annotated[
        bool | None, option(RECIPE, "With --residual: aggregate outgoing edges too.", "--both-directions")
    ] = None,
    edge_statistics: Annotated[
        bool | None, option(RECIPE, "With --residual: degrees and weights as inputs.", "--edge-statistics")
    ] = None,
    label_rate: Annotated[
        float | None,
        option(RECIPE, "Share of training labels that are inputs. 0 keeps auto label-free.", metavar="P"),
    ] = None,
    learn_edges: Annotated[
        bool | None, option(RECIPE, "Learn a weight for every edge.", "--learn-edges")
    ] = None,
    batch_size: Annotated[
        int | None, option(LARGE, "Train on sampled batches of B nodes.", metavar="B")
    ] = None,
    fanout: Annotated[
        str | None, option(LARGE, "Neighbours to sample per layer; -1 is all.", metavar="10,10")
    ] = None,
) -> None:
    """Train a node classifier and print its test score."""
    recipe: dict[str, Any] = {
        field.name: context.params.get(field.name) for field in fields(Recipe) if field.name != "model"
    }
    job: dict[str, Any] = {
        "runs": runs,
        "seed": seed,
        "batch_size": batch_size,
        "fanout": _counts(fanout),
        "time_budget": time_budget,
    }
    Settings(model=model or "auto", overrides=recipe, **job)
    out = None if out is None else out.expanduser()
    # Among several ranks this is left to `fit`, which tells them all of a refusal.
    if os.environ.get("WORLD_SIZE", "1") == "1":
        folder.check(out, overwrite, resume)
    options.require_source(data)

    from sparsegnn.data import read
    from sparsegnn.data.summary import describe
    from sparsegnn.train import Interrupted, fit

    printer = Printer(stderr=as_json)
    dataset = read(data, tables, seed=seed)
    printer.graph(describe(dataset))
    split = dataset.split(0, seed)
    printer.line("Split", split.description)
    printer.line(
        "",
        "{:,} training, {:,} validation and {:,} test nodes".format(*(int(mask.sum()) for mask in split[:3])),
    )
    if resume and out is not None:
        printer.line("Resuming", _resuming_from(out, overwrite))
    saved = True
    try:
        with Progress(runs) as progress:
            result = fit(
                dataset,
                model,
                device=device,
                out=out,
                overwrite=overwrite,
                resume=resume,
                progress=progress,
                **job,
                **recipe,
            )
    except Interrupted as stop:
        result = stop.result
        saved = stop.saved
        advice = "" if out is None else ". Add --resume to go on"
        printer.line("Stopped", f"by Ctrl-C; this is the best model so far{advice}")
    printer.result(result)
    if out is None:
        printer.line("", "add --out DIR to save the model, its predictions and plots", "dim")
    elif not saved:
        printer.line("Kept", f"the finished run in {out}, until this one finishes")
    else:
        printer.line("Saved", f"{out}: {', '.join(name for name in folder.RESULTS if (out / name).exists())}")
    if as_json and is_first_rank():
        print(json.dumps(result.summary()))
    if result.interrupted:
        raise typer.Exit(130)


def _resuming_from(out: Path, overwrite: bool) -> str:
    if (out / folder.CHECKPOINT).exists():
        return f"from the checkpoint in {out}"
    if folder.holds_finished_run(out) and not overwrite:
        return f"nothing: {out} holds a finished run"
    return "from the start: there is no checkpoint"


def _counts(fanout: str | None) -> list[int] | None:
    try:
        return None if fanout is None else [int(count) for count in fanout.split(",")]
    except ValueError:
        raise TrainError(
            f"--fanout takes whole numbers with commas between, as in 10,10, not {fanout!r}"
        ) from None
