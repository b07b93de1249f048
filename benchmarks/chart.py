"""Draw the README's chart: python -m benchmarks.chart benchmarks/results.csv docs/speed-ups.png."""

import statistics
import sys

import pandas
from matplotlib.figure import Figure

from benchmarks.registry import OURS

GROUPS = [
    "SpMM forward",
    "SDDMM forward",
    "Trainable SpMM, forward + backward",
    "GCN, SAGE and GIN layers",
    "GAT, GATv2 and Transformer layers",
    "The other layers",
    "A layer on a new graph",
    "accelerate on PyG's models, training",
]


def main(source: str, target: str) -> None:
    times = pandas.read_csv(source).pivot(index=["group", "case"], columns="contender", values="ms")
    ratios = times.drop(columns=OURS).min(axis=1) / times[OURS]
    figure = Figure(figsize=(8, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for line, group in enumerate(GROUPS):
        mean = statistics.geometric_mean(ratios[group])
        axes.scatter(
            ratios[group], [line] * len(ratios[group]), s=14, color="#4c78a8", alpha=0.45, linewidths=0
        )
        axes.scatter([mean], [line], marker="|", s=260, color="#c2410c", linewidths=2.5)
        axes.annotate(
            f"{mean:.1f}x", (1.01, line), xycoords=("axes fraction", "data"), va="center", color="#c2410c"
        )
    axes.axvline(1, color="0.4", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20], [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(GROUPS)), GROUPS)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("CPU speed-up over the fastest peer: each case, and the geometric mean")
    figure.savefig(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
