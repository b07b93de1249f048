"""The command line: arguments and printing. torch is imported only after the options are checked."""

import os
import sys
import warnings
from contextlib import suppress
from typing import Annotated

import typer

from sparsegnn import __version__
from sparsegnn.cli.info import info
from sparsegnn.cli.predict import predict
from sparsegnn.cli.train import train
from sparsegnn.data.errors import is_out_of_memory, one_line, wording_of
from sparsegnn.train import ResultWarning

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
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.simplefilter("ignore", ResultWarning)  # the commands print these themselves
            warnings.filterwarnings("ignore", module=r"torch\.jit\.")  # importing PyG scripts two classes
            try:
                app(arguments, prog_name="sparsegnn")
            finally:
                _flush_stdout()
    except Exception as error:
        expected = isinstance(error, ValueError | OSError) or is_out_of_memory(error)
        if not expected or os.environ.get("SPARSEGNN_DEBUG"):
            raise
        message = "out of memory" if is_out_of_memory(error) else wording_of(error).command_line
        print("error:", one_line(message), file=sys.stderr)
        sys.exit(1)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print("warning:", one_line(str(message)), file=sys.stderr)


def _flush_stdout() -> None:
    """Output that a full disk refuses is an error now, and is dropped so that Python's exit does not retry."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()
        raise
