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
    facts, printer = _installation() if data is None else _graph(data, tables), Printer(stderr=False)
    if as_json:
        print(json.dumps(facts))
    elif data is None:
        for name, value in facts.items():
            printer.line(f"{name:<17}", ", ".join(value) or "none" if isinstance(value, list) else str(value))
    else:
        printer.graph(facts)
        printer.line(
            "Degree",
            "mean {mean_degree:,.1f}, largest {max_degree:,}; {isolated:,} nodes have no edge".format(
                **facts
            ),
        )
        counts = sorted(facts["class_counts"].items(), key=lambda item: -item[1])
        for place, (name, count) in enumerate(counts[:LISTED_CLASSES]):
            printer.line("" if place else "Classes", f"{count:>{len(f'{counts[0][1]:,}')},}  {name}")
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
    return facts | ({"gpu_backend": backend_for(torch.device("cuda")).name} if facts["gpus"] else {})
