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

# What runs on a GPU unless the arguments say otherwise: from graphs bound by launches to one that PyG cannot hold.
GPU_SUITES = ["epoch", "spmm", "sddmm", "trainable_spmm", "attention"]
GPU_GRAPHS = ["cora", "skewed-20k-1100k", "skewed-170k-2300k", "skewed-2m-100m"]


def _compiling_works() -> bool:
    """TORCH_COMPILE_DISABLE and its like make `torch.compile` do nothing, in silence."""
    return bool(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())))


def main() -> None:
    os.environ.setdefault("DGLBACKEND", "pytorch")
    warnings.simplefilter("ignore")
    for module in pkgutil.iter_modules([str(Path(__file__).parent / "cases")]):
        import_module(f"benchmarks.cases.{module.name}")

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; on the CPU all by default")
    parser.add_argument(
        "--graph",
        action="append",
        default=[],
        help="a file, a bundled set, or skewed-NODES-EDGES; add -shuffled to any",
    )
    parser.add_argument("--width", action="append", default=[], type=int)
    parser.add_argument("--match", default="", help="a regular expression for 'group, case'")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--compiled",
        action=argparse.BooleanOptionalAction,
        help="also time compiled PyG; on for a GPU",
    )
    parser.add_argument("--seconds", type=float, default=0.25, help="to spend on each contender of a case")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks.md"))
    parser.add_argument("--update", action="store_true", help="keep the groups of --out that are not run")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")

    torch.set_num_threads(options.threads)
    on_gpu = options.device.type == "cuda"
    settings = Settings(
        options.device,
        options.graph or (GPU_GRAPHS if on_gpu and not options.suites else []),
        options.width,
        getattr(torch, options.dtype),
        on_gpu if options.compiled is None else options.compiled,
    )
    if settings.compiled and not _compiling_works():
        parser.error("torch.compile is disabled, so the compiled peers would run eagerly; pass --no-compiled")
    print(report.machine(options.device))
    rows: list[report.Row] = []
    for name in options.suites or (GPU_SUITES if on_gpu else SUITES):
        torch.manual_seed(0)
        for case in SUITES[name](settings):
            if re.search(options.match, f"{case.group}, {case.name}"):
                if case.tolerance is not None and settings.dtype.itemsize == 2:
                    case.tolerance = 0.1
                rows.append((case, measure(case, options.device, options.seconds)))
                case.contenders = {}  # frees its inputs
                print(case.group, report.line(*rows[-1]), flush=True)
                report.write(rows, options.device, options.out, options.update)
    print(f"\n{report.summary(rows)}\n\nWritten to {options.out}")


if __name__ == "__main__":
    main()
