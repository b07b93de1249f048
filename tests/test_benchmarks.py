"""The benchmarks for a GPU run to their end, and their contenders agree. Nothing is asserted about time."""

import csv
import sys
from functools import partial

import pytest
import torch

from benchmarks.__main__ import GPU_SUITES, main

TINY = ["--graph", "skewed-60-500", "--width", "64", "--seconds", "0", "--compiled"]


def test_compiled_peers_are_refused_while_compiling_is_off(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "attention", *TINY])
    with torch.compiler.set_stance("force_eager"), pytest.raises(SystemExit):
        main()
    assert "torch.compile is disabled" in capsys.readouterr().err


def test_the_gpu_suites_run_on_this_machine(tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        """Dynamo's graph as it is, without the wait for Inductor."""
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(
        sys, "argv", ["benchmarks", *GPU_SUITES, *TINY, "--out", str(tmp_path / "results.md")]
    )
    main()
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    ours, peers = (
        {(row["group"], row["case"]) for row in rows if (row["contender"] == "sparsegnn") == mine}
        for mine in (True, False)
    )
    assert ours == peers and len(ours) >= len(GPU_SUITES)
    assert {"torch.sparse", "PyG", "PyG compiled"} <= {row["contender"] for row in rows}
    assert len(graphs) >= sum(row["contender"] == "PyG compiled" for row in rows)
    assert all("scatter" in code for code in graphs)
