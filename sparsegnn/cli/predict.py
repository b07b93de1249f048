"""`sparsegnn predict`."""

from pathlib import Path
from typing import Annotated

import typer

from sparsegnn.cli import options as o
from sparsegnn.cli.printing import Printer
from sparsegnn.train import folder


def predict(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(help="The --out folder of a training run.", metavar="DIR")],
    data: Annotated[
        str | None, typer.Argument(help="A newer graph with the same columns. Default: the one trained on.")
    ] = None,
    out: Annotated[
        Path | None, o.option(None, "A .csv, .tsv or .parquet file. Default: stdout.", metavar="FILE")
    ] = None,
    overwrite: o.Overwrite = False,
    device: o.Device = "cpu",
    nodes: o.Nodes = None,
    label: o.Label = None,
    id: o.Id = None,
    ignore: o.Ignore = None,
    source: o.Source = None,
    target: o.Target = None,
    weight: o.Weight = None,
    directed: o.Directed = False,
    features: o.Features = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
) -> None:
    """Label every node with a saved model."""
    out = None if out is None else out.expanduser()
    folder.require_run(run.expanduser())
    if out is not None and not overwrite:
        folder.require_vacant(out.parent, (out.name,))
    o.require_source(data)

    from sparsegnn import train
    from sparsegnn.train.reports import write_table

    printer = Printer(stderr=out is None)
    table = train.predict(
        run, data, o.table_options(context.params), device=device, out=out, overwrite=overwrite
    )
    for note in table.attrs["notes"]:
        printer.line("Note", note)
    if out is None:
        write_table(table, None)
    else:
        printer.line("Saved", f"{out}: predictions for {len(table):,} nodes")
