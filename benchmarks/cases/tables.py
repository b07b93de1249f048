"""From an edge table on disk to an undirected `edge_index` with the ids numbered."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch
from torch import Tensor
from torch_geometric.utils import to_undirected

import sparsegnn
from benchmarks.registry import OURS, Case, Settings, suite


def _with_pandas(path: Path) -> Tensor:
    """The usual script. Its nodes and edges come in the same order as ours."""
    import pandas as pd

    table = pd.read_csv(path, engine="pyarrow")
    ends, ids = pd.factorize(pd.concat([table.source, table.target]), sort=True)
    return to_undirected(torch.from_numpy(ends).view(2, -1), num_nodes=len(ids)).flip(0)


@suite
def edge_tables(settings: Settings) -> Iterator[Case]:
    if not settings.has("pandas"):
        return
    for graph in settings.graphs("skewed-1m-10m"):
        for kind, prefix in {"integer": "1", "text": "user"}.items():
            ends = [
                pc.binary_join_element_wise(prefix, pa.array(end.numpy()).cast("string"), "")
                for end in graph.edge_index
            ]
            with tempfile.TemporaryDirectory() as folder:
                path, plain = Path(folder, "edges.csv"), pa.csv.WriteOptions(quoting_style="none")
                pa.csv.write_csv(pa.table(ends, names=["source", "target"]), path, plain)
                contenders = {
                    OURS: lambda path=path: lambda: sparsegnn.load(path).edge_index,
                    "pandas and PyG": lambda path=path: lambda: _with_pandas(path),
                }
                yield Case("Loading an edge table", f"{graph.name}, {kind} ids", contenders)
