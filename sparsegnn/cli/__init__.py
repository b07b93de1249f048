"""The command line: arguments and printing. torch is imported only after the options are checked."""

import os
import sys
from typing import Annotated

import typer

from sparsegnn import __version__
from sparsegnn.cli.info import info
from sparsegnn.cli.predict import predict
from sparsegnn.cli.train import train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (train, predict, info):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sparsegnn {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Classify the nodes of a graph with a graph neural network. Start with: sparsegnn train"""


def main(arguments: list[str] | None = None) -> None:
    """Bad input ends in one line on stderr and status 1. Set SPARSEGNN_DEBUG=1 for the traceback."""
    try:
        app(arguments, prog_name="sparsegnn")
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("SPARSEGNN_DEBUG"):
            raise
        print("error:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
        sys.exit(1)
