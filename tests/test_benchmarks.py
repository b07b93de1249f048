"""The benchmarks for a GPU run to their end, and their contenders agree. Nothing is asserted about time."""

import csv
import subprocess
import sys

from benchmarks.__main__ import GPU_SUITES


def test_the_gpu_suites_run_on_this_machine(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # the same calls, without the wait for Inductor
    options = ["--graph", "skewed-60-500", "--width", "64", "--seconds", "0", "--compiled"]
    command = [sys.executable, "-m", "benchmarks", *GPU_SUITES, *options, "--out", tmp_path / "results.md"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    ours, peers = (
        {(row["group"], row["case"]) for row in rows if (row["contender"] == "sparsegnn") == mine}
        for mine in (True, False)
    )
    assert ours == peers and len(ours) >= len(GPU_SUITES)
    assert {"torch.sparse", "PyG", "PyG compiled"} <= {row["contender"] for row in rows}
