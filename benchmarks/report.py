"""Results as a Markdown table and a CSV, with the hardware and the versions."""

import csv
import platform
import re
import statistics
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.measure import Result
from benchmarks.registry import OURS, Case

Row = tuple[Case, Result]

HEADER = (
    "| Case | sparsegnn (ms) | Fastest peer (ms) | Speed-up | Other peers (ms) | Peak memory (MB) |\n"
    + "|---" * 6
    + "|"
)


def machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    model = found[1] if found else platform.processor()
    processor = f"{model}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    installed = {d.name.lower().replace("-", "_"): d.version for d in metadata.distributions()}
    packages = (
        "torch",
        "torch_geometric",
        "dgl",
        "torch_sparse",
        "triton" if device.type == "cuda" else "numba",
    )
    versions = ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def _peers(result: Result) -> list[tuple[float, str]]:
    return sorted((time, name) for name, time in result.milliseconds.items() if name != OURS)


def speed_up(result: Result) -> float | None:
    peers = _peers(result)
    return peers[0][0] / result.milliseconds[OURS] if peers else None


def _number(x: float) -> str:
    return f"{x:.0f}" if x >= 100 else f"{x:.3g}"


def line(case: Case, result: Result) -> str:
    peers, ratio = [f"{_number(time)} {name}" for time, name in _peers(result)], speed_up(result)
    memory = ", ".join(f"{_number(size)} {name}" for name, size in result.megabytes.items())
    cells = [
        _number(result.milliseconds[OURS]),
        "".join(peers[:1]),
        f"{ratio:.2f}x" if ratio else "",
        ", ".join(peers[1:]),
    ]
    return f"| {' | '.join([case.name, *cells, memory])} |"


def summary(rows: list[Row]) -> str:
    lines = ["| Group | Cases | Geometric mean | Worst |", "|---" * 4 + "|"]
    for group in dict.fromkeys(case.group for case, _ in rows):
        if ratios := [ratio for case, result in rows if case.group == group and (ratio := speed_up(result))]:
            lines.append(
                f"| {group} | {len(ratios)} | {statistics.geometric_mean(ratios):.2f}x | {min(ratios):.2f}x |"
            )
    return "\n".join(lines)


def write(rows: list[Row], device: torch.device, path: Path, update: bool = False) -> None:
    """Write the tables to `path`, and every figure to a CSV beside it. With `update`, its other groups stay."""
    old, machines = _read(path.with_suffix(".csv")) if update else ([], {})
    groups = dict.fromkeys(case.group for case, _ in rows)
    machines |= dict.fromkeys(groups, machine(device))
    _write([*(row for row in old if row[0].group not in groups), *rows], machines, path)


def _read(path: Path) -> tuple[list[Row], dict[str, str]]:
    """The rows of a CSV, and each group's machine."""
    results: dict[tuple[str, str], Result] = {}
    machines = {}
    with path.open(newline="") as file:
        for record in csv.DictReader(file):
            times, peaks = results.setdefault((record["group"], record["case"]), Result({}, {}))
            times[record["contender"]] = float(record["ms"])
            if record["peak_mb"]:
                peaks[record["contender"]] = float(record["peak_mb"])
            machines[record["group"]] = record["machine"]
    return [(Case(group, name, {}), result) for (group, name), result in results.items()], machines


def _write(rows: list[Row], machines: dict[str, str], path: Path) -> None:
    parts = ["# Benchmark results", summary(rows)]
    for group in dict.fromkeys(case.group for case, _ in rows):
        lines = (line(*row) for row in rows if row[0].group == group)
        parts.append("\n".join([f"## {group}\n\n{machines[group]}\n", HEADER, *lines]))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(parts) + "\n")
    with path.with_suffix(".csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["group", "case", "contender", "ms", "peak_mb", "machine"])
        for case, (times, peaks) in rows:
            for name, time in times.items():
                peak = f"{peaks[name]:.1f}" if name in peaks else ""
                table.writerow([case.group, case.name, name, f"{time:.4g}", peak, machines[case.group]])
