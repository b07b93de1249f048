"""The first table of training.md: `python -m benchmarks.accuracy PLANETOID/cora citeseer pubmed`."""

import argparse
import sys

from sparsegnn.data import read
from sparsegnn.train import RECIPES, fit

GCNII_RUNS = 3  # its 64 layers take as long as all other models together


def main() -> None:
    parser = argparse.ArgumentParser(description="Each recipe's mean test score and spread, in Markdown.")
    parser.add_argument("data", nargs="*", default=["cora", "citeseer", "pubmed"], help="names or paths")
    parser.add_argument("--models", nargs="+", default=list(RECIPES), choices=[*RECIPES, "auto"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    datasets = [read(source) for source in arguments.data]
    for dataset in datasets:
        print(f"{dataset.name}: {dataset.split().description}", file=sys.stderr)

    print("| Model |", " | ".join(dataset.name for dataset in datasets), "|")
    print("|---" * (len(datasets) + 1) + "|")
    for model in arguments.models:
        cells, runs = [], min(arguments.runs, GCNII_RUNS) if model == "gcnii" else arguments.runs
        for dataset in datasets[: 1 if model == "gcnii" else None]:
            result = fit(dataset, model, runs=runs, device=arguments.device)
            cells.append(f"{100 * result.test:.1f} ± {100 * result.test_std:.1f}")
        print(f"| {model} |", " | ".join(cells + [""] * (len(datasets) - len(cells))), "|", flush=True)


if __name__ == "__main__":
    main()
