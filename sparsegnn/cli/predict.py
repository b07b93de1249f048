"""`sparsegnn predict`."""

from pathlib import Path
from typing import Annotated

import typer

from sparsegnn.cli import options
from sparsegnn.cli.options import option
from sparsegnn.cli.printing import Printer
from sparsegnn.data import TableOptions
from sparsegnn.train import folder


@options.with_table_flags
def predict(
    run: Annotated[Path, typer.Argument(help="The --out folder of a training run.", metavar="DIR")],
    data: Annotated[
        str | None, typer.Argument(help="A newer graph with the same columns. Default: the one trained on.")
    ] = None,
    out: Annotated[
        Path | None, option(None, "A .csv, .tsv or .parquet file. Default: stdout.", metavar="FILE")
    ] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "cpu",
    *,
    tables: TableOptions,
) -> None:
    """Label every node with a saved model."""
    out = None if out is None else out.expanduser()
    folder.require_run(run.expanduser())
    if out is not None:
        folder.check_table(out, overwrite)
    options.require_source(data)

    from sparsegnn import train
    from sparsegnn.train.tables import write_table

    printer = Printer(stderr=out is None)
    table = train.predict(run, data, tables, device=device, out=out, overwrite=overwrite)
    for note in table.attrs["notes"]:
        printer.line("Note", note)
    printer.warnings(table.attrs["warnings"])
    if out is None:
        write_table(table, None)
    else:
        printer.line("Saved", f"{out}: predictions for {len(table):,} nodes")
        for exact in table.attrs["files"][1:]:
            printer.line(
                "", f"{exact}: the same, without the apostrophes that keep cells from running as formulas"
            )
