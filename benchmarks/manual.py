"""Fill the manual's tables from results.csv: `python -m benchmarks.manual`. A test checks that they are current.

A table follows a line `<!-- table: NAME -->`, and is defined here under that name.
"""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas

from benchmarks.registry import OURS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
_MARKED = re.compile(r"(<!-- table: (.+) -->\n\n)(?:\|.*\n)*")

_STEPS = "Whole training steps, against the script as written"
_MOLECULES = "Fusable messages, new batches of molecules"
_ATTENTION = "GAT, GATv2 and Transformer layers"

# Each row is a group of the results under its own name, or (a label, a group, a regular expression for its cases).
Rows = Sequence[str | tuple[str, str, str]]
SPEED_UPS: dict[str, Rows] = {
    "models": [
        ("Citation GCN, GAT and AGNN", _STEPS, "^citation"),
        ("Deep and multi-hop models", _STEPS, "^deep"),
        ("Knowledge graphs", _STEPS, "^knowledge"),
        ("Heterogeneous graphs", _STEPS, "^hetero"),
        ("Label propagation", _STEPS, "^label"),
        ("Autoencoders, link prediction and LightGCN", _STEPS, "^autoencoders"),
        ("Sampled neighbourhoods", _STEPS, "^sampled"),
        ("Hierarchical pooling", _STEPS, "^hierarchical"),
        ("Batches of molecules", _STEPS, "^molecules"),
        ("All", _STEPS, ""),
    ],
    "parts": [
        "Stock models, training, against the script as written",
        "Stock models, inference, against the script as written",
        "Stock models, training, against PyG at its best",
        "RGCN layers",
        "HGT and HAN layers",
        "A dot-product decoder",
        ("Global max pooling", "Global pooling", "max"),
        ("Global sum and mean pooling", "Global pooling", "add|mean"),
        "Cora epoch, against the usual PyG script",
        "Cora epoch, against PyG with CSR features",
    ],
    "messages": [
        ("Fusable, mean degree 16", "Fusable messages", ""),
        ("Fusable, mean degree 50", "Fusable messages, mean degree 50", ""),
        ("Fusable, a new batch of 512 molecules", _MOLECULES, "512"),
        ("Fusable, a new batch of 128 molecules", _MOLECULES, "128"),
        "A matrix product per edge",
    ],
    "layers": [
        "GCN, SAGE and GIN layers",
        _ATTENTION,
        "The other layers",
        *(f"A layer on a new graph of {edges:,} edges" for edges in (100, 2_000, 60_000)),
    ],
    "operators": [
        "SpMM forward, given a Pattern",
        ("SpMM forward, from `edge_index`", "SpMM forward", ""),
        "SDDMM forward, given a Pattern",
        ("SDDMM forward, from `edge_index`", "SDDMM forward", ""),
        "Trainable SpMM, forward + backward",
    ],
    "algebra": [
        "Algebra, fixed pattern",
        "Algebra, unseen pattern",
        "TrainableSparseMatrix, forward + backward",
        "SparseLinear at 95% zeros, forward",
        "SparseLinear at 95% zeros, forward + backward",
    ],
    "loaders": [
        "Neighbour sampling",
        "Heterogeneous and link sampling",
        "Batches of small graphs",
        "Mini-batch SAGE epoch",
        "Loading an edge table",
    ],
}
MEMORY: Rows = [
    (f"{_ATTENTION}, mean degree 54", _ATTENTION, "20k-1100k"),
    "Fusable messages, mean degree 50",
    "A matrix product per edge",
    "RGCN layers",
    "HGT and HAN layers",
    "A dot-product decoder",
]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1 else 1 if ratio < 10 else 0}f}x"


def _ratios(results: pandas.DataFrame, figure: str, rows: Rows, title: str) -> str:
    """For each row, the best peer's `figure` over ours."""
    figures = results.pivot(index=["group", "case"], columns="contender", values=figure)
    ratios = (figures.drop(columns=OURS).min(axis=1) / figures[OURS]).dropna()
    lines = []
    for row in rows:
        label, group, pattern = (row, row, "") if isinstance(row, str) else row
        found = [ratio for case, ratio in ratios[group].items() if re.search(pattern, case, re.IGNORECASE)]
        lines.append(
            [label, len(found), *map(_times, (statistics.geometric_mean(found), min(found), max(found)))]
        )
    return _table(["", "Cases", title, "Worst", "Best"], lines)


def _own(results: pandas.DataFrame, group: str) -> list[tuple[str, float, float]]:
    return list(results.loc[results.group == group, ["case", "ms", "peak_mb"]].itertuples(index=False))


def tables() -> dict[str, str]:
    """Each table by its name."""
    results = pandas.read_csv(ROOT / "benchmarks/results.csv")
    growth = [(case, f"{ms:,.0f}", f"{peak:,.0f}") for case, ms, peak in _own(results, "Growth")]
    start = [(case, f"{ms / 1000:.1f}") for case, ms, _ in _own(results, "The command line")]
    return {name: _ratios(results, "ms", rows, "Speed-up") for name, rows in SPEED_UPS.items()} | {
        "memory": _ratios(results, "peak_mb", MEMORY, "Less memory"),
        "growth": _table(["Layer and graph", "Time (ms)", "Peak memory (MB)"], growth),
        "start": _table(["Job", "Seconds"], start),
    }


def filled(page: Path) -> str:
    """The page's text with current tables."""
    current = tables()
    return _MARKED.sub(lambda match: match[1] + current[match[2]], page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page))
