"""The graphs that benchmarks run on."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import sparsegnn

# From few neighbours to many, and from within the caches to far past them.
STANDARD = ("cora", "pubmed-shuffled", "skewed-170k-2300k-shuffled", "skewed-20k-3800k")
# Graphs and widths on which no kernel or threshold has been tuned.
UNTUNED = {"citeseer": (24,), "skewed-45k-1400k-shuffled": (24, 80)}


class Graph(NamedTuple):
    name: str
    edge_index: Tensor  # without duplicates or loops; unless shuffled, sorted by source as in PyG's data sets
    nodes: int

    @property
    def edges(self) -> int:
        return self.edge_index.shape[1]


def skewed(nodes: int, edges: int, device: torch.device, seed: int = 0) -> Tensor:
    """About `edges` directed edges, with power-law degrees on both sides and nodes in random order."""
    generator = torch.Generator(device).manual_seed(seed)
    names = torch.randperm(nodes, generator=generator, device=device)
    ranks = (
        torch.rand(2, edges, generator=generator, device=device, dtype=torch.float64).pow_(2.2).mul_(nodes)
    )
    return names[ranks.long()]


def named(name: str, device: torch.device) -> Graph:
    """ "skewed-NODES-EDGES", with k or m after a number, or whatever `sparsegnn.load` reads.

    With "-shuffled" at the end, the edges are in random order.
    """
    if name.endswith("-shuffled"):
        graph = named(name.removesuffix("-shuffled"), device)
        order = torch.randperm(graph.edges, generator=torch.Generator(device).manual_seed(0), device=device)
        return Graph(f"{graph.name}-shuffled", graph.edge_index[:, order], graph.nodes)
    if match := re.fullmatch(r"skewed-(\d+)([km]?)-(\d+)([km]?)", name):
        nodes, edges = (int(match[i]) * {"": 1, "k": 10**3, "m": 10**6}[match[i + 1]] for i in (1, 3))
        source, target = skewed(nodes, edges, device)
    else:
        data = sparsegnn.load(name, **({"directed": True} if Path(name).is_file() else {}))
        name, nodes, (source, target) = (
            Path(name).name.split(".")[0],
            data.num_nodes,
            data.edge_index.to(device),
        )
    keys = (source * nodes + target)[source != target].unique()
    return Graph(name, torch.stack([keys // nodes, keys % nodes]), nodes)
