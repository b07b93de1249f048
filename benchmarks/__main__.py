"""Time sparsegnn and its peers in one run, and write a table."""

import argparse
import os
import pkgutil
import re
import warnings
from importlib import import_module
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.measure import measure
from benchmarks.registry import SUITES, Settings


def main() -> None:
    os.environ.setdefault("DGLBACKEND", "pytorch")
    warnings.simplefilter("ignore")
    for module in pkgutil.iter_modules([str(Path(__file__).parent / "cases")]):
        import_module(f"benchmarks.cases.{module.name}")

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument(
        "--graph", action="append", default=[], help="a file, a bundled set, or skewed-NODES-EDGES"
    )
    parser.add_argument("--width", action="append", default=[], type=int)
    parser.add_argument("--match", default="", help="a regular expression for 'group, case'")
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--compiled", action="store_true", help="also time PyG under torch.compile")
    parser.add_argument("--seconds", type=float, default=0.25, help="to spend on each contender of a case")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks.md"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")

    torch.set_num_threads(options.threads)
    settings = Settings(
        options.device, options.graph, options.width, getattr(torch, options.dtype), options.compiled
    )
    print(report.machine(options.device))
    rows: list[report.Row] = []
    for name in options.suites or SUITES:
        torch.manual_seed(0)
        for case in SUITES[name](settings):
            if re.search(options.match, f"{case.group}, {case.name}"):
                if case.tolerance is not None and settings.dtype.itemsize == 2:
                    case.tolerance = 0.1
                rows.append((case, measure(case, options.device, options.seconds)))
                case.contenders = {}  # frees its inputs
                print(case.group, report.line(*rows[-1]), flush=True)
                report.write(rows, options.device, options.out)
    print(f"\n{report.summary(rows)}\n\nWritten to {options.out}")


if __name__ == "__main__":
    main()
