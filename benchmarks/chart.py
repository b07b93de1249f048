"""Draw the chart of docs/performance.md: python -m benchmarks.chart benchmarks/results.csv docs/speed-ups.png."""

import statistics
import sys

import pandas
from matplotlib.figure import Figure

from benchmarks.registry import OURS

PANELS = {
    "Against the fastest peer, at its best set-up": {
        "SpMM forward, given a Pattern": "SpMM forward",
        "SDDMM forward, given a Pattern": "SDDMM forward",
        "Trainable SpMM, forward + backward": "Trainable SpMM, forward + backward",
        "GCN, SAGE and GIN layers": "GCN, SAGE and GIN layers",
        "GAT, GATv2 and Transformer layers": "GAT, GATv2 and Transformer layers",
        "The other layers": "The other layers",
        "Fusable messages": "Compiled messages, mean degree 16",
        "Fusable messages, mean degree 50": "Compiled messages, mean degree 50",
        "Fusable messages, new batches of molecules": "Compiled messages, molecules",
        "RGCN layers": "RGCN layers",
        "Stock models, training, against PyG at its best": "PyG's stock models, training",
    },
    "Against the script as written: PyG on edge_index": {
        "Whole training steps, against the script as written": "Training steps of typical scripts",
        "A layer on a new graph of 2,000 edges": "A layer on a new graph of 2,000 edges",
        "Stock models, training, against the script as written": "PyG's stock models, training",
    },
}


def main(source: str, target: str) -> None:
    times = pandas.read_csv(source).pivot(index=["group", "case"], columns="contender", values="ms")
    ratios = times.drop(columns=OURS).min(axis=1) / times[OURS]
    figure = Figure(figsize=(8, 5.6), dpi=130, layout="constrained")
    panels = figure.subplots(len(PANELS), sharex=True, height_ratios=[len(rows) for rows in PANELS.values()])
    for axes, (title, labels) in zip(panels, PANELS.items(), strict=True):
        for line, group in enumerate(labels):
            cases, mean = ratios[group], statistics.geometric_mean(ratios[group])
            axes.scatter(cases, [line] * len(cases), s=14, color="#4c78a8", alpha=0.45, linewidths=0)
            axes.scatter([mean], [line], marker="|", s=260, color="#c2410c", linewidths=2.5)
            axes.annotate(
                f"{mean:.1f}x", (1.01, line), xycoords=("axes fraction", "data"), va="center", color="#c2410c"
            )
        axes.axvline(1, color="0.4", linewidth=1)
        axes.set(xscale="log", ylim=(len(labels) - 0.5, -0.5))
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
        axes.set_yticks(range(len(labels)), labels.values())
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Speed-up on two CPU cores: each case, and the geometric mean")
    figure.savefig(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
