"""`sparsegnn info`."""

import json
import platform
from importlib.metadata import version
from typing import Annotated, Any

import typer

from sparsegnn import __version__
from sparsegnn.cli import options
from sparsegnn.cli.printing import Printer
from sparsegnn.data import TableOptions

LISTED_CLASSES = 12


@options.with_table_flags
def info(
    data: Annotated[str | None, typer.Argument(help=options.DATA_HELP)] = None,
    as_json: options.Json = False,
    *,
    tables: TableOptions,
) -> None:
    """Show how a graph is read. With no DATA, show versions, the backend and threads."""
    options.require_source(data)
    if data is None and tables.nodes is not None:
        raise ValueError("name the edge table too: sparsegnn info EDGES --nodes TABLE")
    facts = _installation() if data is None else _graph(data, tables)
    if as_json:
        print(json.dumps(facts))
    elif data is None:
        _print_installation(facts)
    else:
        _print_graph(facts)


def _print_installation(facts: dict[str, Any]) -> None:
    printer = Printer(stderr=False)
    for name, value in facts.items():
        if isinstance(value, list):
            value = ", ".join(value) or "none"
        printer.line(f"{name:<17}", str(value))


def _print_graph(facts: dict[str, Any]) -> None:
    printer = Printer(stderr=False)
    printer.graph(facts)
    degrees = "mean {mean_degree:,.1f}, largest {max_degree:,}; {isolated:,} nodes have no edge"
    printer.line("Degree", degrees.format(**facts))
    counts = sorted(facts["class_counts"].items(), key=lambda item: -item[1])
    width = max((len(f"{count:,}") for _, count in counts), default=0)
    for place, (name, count) in enumerate(counts[:LISTED_CLASSES]):
        printer.line("" if place else "Classes", f"{count:>{width},}  {name}")
    if len(counts) > LISTED_CLASSES:
        printer.line("", f"and {len(counts) - LISTED_CLASSES:,} smaller ones")


def _graph(data: str, tables: TableOptions) -> dict[str, Any]:
    from sparsegnn.data import read
    from sparsegnn.data.summary import describe, profile

    dataset = read(data, tables)
    return describe(dataset) | profile(dataset)


def _installation() -> dict[str, Any]:
    import torch

    from sparsegnn.kernels import backend_for

    facts: dict[str, Any] = {
        "sparsegnn": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    facts |= {name: version(name) for name in ("torch_geometric", "numba", "numpy")}
    facts |= {"backend": backend_for(torch.device("cpu")).name, "threads": torch.get_num_threads()}
    facts["gpus"] = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    if facts["gpus"]:
        facts["gpu_backend"] = backend_for(torch.device("cuda")).name
    return facts
