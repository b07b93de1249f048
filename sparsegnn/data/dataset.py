"""A checked graph, with what is needed to train on it and to report in the user's own terms."""

from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data import drift
from sparsegnn.data.errors import DataError, Wording
from sparsegnn.data.limits import MAX_CLASSES, check_dense_size, check_graph_size
from sparsegnn.data.splits import Split, fifth_of, per_class_split, stratified_split

ENCODING_VERSION = 2  # version 1 has no profile, and is read with the rules of its time: see `Request.legacy`
MASKS = ("train_mask", "val_mask", "test_mask")
OWN_SPLIT = "the data's own split"


@dataclass
class Dataset:
    """A graph for node classification. Get one from `read` or `from_data`.

    Attributes:
        data: `edge_index` int64 `[2, E]`; `y` int64 `[N]`, -1 where unlabelled; `num_nodes`; `x` dense
            float32 `[N, F]` or None; `edge_weight` float32 `[E]` or None. Masks come from `split`.
        kind: From files "bundled", "planetoid", "npz", "arrays" (a folder of .npy), "matrix", "network" (GraphML,
            GML or GEXF) or "tables". From memory "frame", "networkx", "sparse", or "data" for a PyG `Data` whose
            nodes have no ids. A `Data` from `load` has the kind of its source.
        name: A short name for reports.
        node_ids: `[N]` integers or strings, as the input gave them; the node numbers if it gave none.
        class_names: The name of each value of `y`. Empty when no node has a label.
        encoding: Plain JSON data. Passed back to `read`, it gives a newer graph the same feature columns
            and class numbers.
        notes: Lines for the summary: what was merged, added, encoded or left out.
        splits: The data's own masks, bool `[S, 3, N]` for S splits into train, validation and test. They
            may hold unlabelled nodes, and no test node.
        mapped: `x` is a memory-mapped file, perhaps larger than RAM, in the file's dtype. Index its rows;
            never convert or scale it whole.
        origin: `{"source": ..., "options": {...}}`, plain JSON data with absolute paths, with which `read`
            finds the same graph again. None if any part of it was in memory.
        files: The files that it was read from. A job refuses to replace them.
        warnings: What may make a result wrong or misleading, such as a likely leak. Unlike `notes`, each asks
            for the user's judgement.
        edge_statistics: float32 `[N, S]`, each node's count of edges and the statistics of their weights,
            from before repeats were merged. None if `data` has the edges as they were given.
        split_description: Where `splits` come from, for reports.
    """

    data: Data
    kind: str
    name: str
    node_ids: np.ndarray
    class_names: list[str]
    encoding: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    splits: Tensor | None = None
    mapped: bool = False
    origin: dict[str, Any] | None = None
    files: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    edge_statistics: Tensor | None = None
    split_description: str = OWN_SPLIT

    def split(self, run: int = 0, seed: int = 0) -> Split:
        """The masks of run number `run`: the data's own, in turn, or else drawn from `seed + run`.

        The test mask of the data's own split may be empty.
        """
        y = self.data.y
        if not (y >= 0).any():
            raise DataError(
                f"{self.name} has no labels; give a node table with ",
                Wording("nodes=..., label=...", "--nodes TABLE --label COLUMN"),
            )
        if self.splits is None:
            draw = per_class_split if self.kind == "bundled" else stratified_split
            return draw(y, seed + run)
        train, val, test = self.splits[run % len(self.splits)] & (y >= 0)
        for part, mask in (("training", train), ("validation", val)):
            if not mask.any():
                raise DataError(f"the split of {self.name} has no labelled {part} node")
        if len(self.splits) > 1:
            return Split(train, val, test, f"the data's own {len(self.splits)} splits, one per run")
        return Split(train, val, test, self.split_description)

    def check_width(self, encoding: dict[str, Any]) -> None:
        """Refuse features that a model trained under `encoding` cannot take."""
        own = self.data.num_node_features
        trained = encoding["features"]
        if own != trained:
            raise DataError(f"{self.name} has {own:,} features, but the model was trained on {trained:,}")


def check_encoding(encoding: dict[str, Any]) -> None:
    """Refuse an encoding that lacks something which the readers rely on. It may come from an edited file."""

    def require(record: Any, **types: Any) -> None:
        for key, expected in types.items():
            if not (isinstance(record, dict) and isinstance(record.get(key), expected)):
                raise DataError(f"the feature encoding lacks a valid {key!r}")

    require(encoding, version=int)
    if encoding["version"] not in (1, ENCODING_VERSION):
        raise DataError(f"feature encoding version {encoding['version']} needs a newer sparsegnn")
    optional: dict[str, Any] = {"columns": {}, "plan": [], "unlabelled": [], "vectors": {}}
    require(
        optional | encoding,
        features=int,
        classes=list,
        **{key: type(value) for key, value in optional.items()},
    )
    if encoding.get("profile") is not None:
        require(encoding["profile"], rows=int, figures=str)
    for step in encoding.get("plan", []):
        require(step, name=str)
        if "categories" in step:
            require({"blank": 0} | step, categories=list, blank=Real)
        else:
            require(step, squash=Real, shift=Real, scale=Real, fill=Real, flag=bool)


def from_data(data: Data, name: str = "graph", *, mapped: bool = False) -> Dataset:
    """Check a PyG `Data` and wrap it, without changing it. Its edges are used as they are.

    `y` holds class numbers, `[N]` or `[N, 1]`; a negative one or NaN means unlabelled. `train_mask`,
    `val_mask` and `test_mask`, `[N]` or `[N, S]`, are its own splits; one of the last two may be
    missing. `x` may be a `numpy.memmap`.
    """
    if not isinstance(data, Data):
        raise DataError(f"expected a homogeneous torch_geometric Data, got {type(data).__name__}")
    x = data.x
    y = None if data.y is None else torch.as_tensor(data.y)
    mapped = mapped or isinstance(x, np.memmap)
    edge_index = _edge_index(data.edge_index)
    described = next(
        (len(value) for value in (x, y) if value is not None and value.ndim and all(value.shape)), 0
    )
    largest = int(edge_index.max()) if edge_index.numel() else -1
    nodes = int(data.num_nodes) if "num_nodes" in data else described or largest + 1
    check_graph_size(nodes, edge_index.shape[1], described)
    if nodes == 0:
        raise DataError("the graph has no nodes")
    if largest >= nodes:
        raise DataError(f"an edge names node {largest}, but the graph has {nodes:,} nodes, numbered from 0")
    checked = Data(
        x=None if x is None else _features(x, nodes, mapped),
        edge_index=edge_index,
        y=torch.full((nodes,), -1) if y is None else _labels(y, nodes),
        edge_weight=_weights(data.edge_weight, edge_index.shape[1]),
        num_nodes=nodes,
    )
    classes = [str(label) for label in range(int(checked.y.max()) + 1)]
    encoding: dict[str, Any] = {
        "version": ENCODING_VERSION,
        "features": checked.num_node_features,
        "classes": classes,
    }
    encoding["profile"] = drift.profile(checked.x)
    splits = _own_splits(data, nodes)
    return Dataset(checked, "data", name, np.arange(nodes), classes, encoding, [], splits, mapped)


def _edge_index(edge_index: Any) -> Tensor:
    if edge_index is None:
        raise DataError("the graph has no edge_index")
    edge_index = torch.as_tensor(edge_index)
    if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.dtype not in (torch.int32, torch.int64):
        raise DataError(
            f"edge_index must be integers of shape [2, E], got {edge_index.dtype} {list(edge_index.shape)}"
        )
    if edge_index.numel() and edge_index.min() < 0:
        raise DataError(f"an edge names node {int(edge_index.min())}, but nodes are numbered from 0")
    return edge_index.long()


def _features(x: Any, nodes: int, mapped: bool) -> Tensor | None:
    if x.ndim not in (1, 2) or len(x) != nodes:
        raise DataError(f"the features must have shape [{nodes}, F], one row per node, got {list(x.shape)}")
    x = torch.as_tensor(x).detach()
    if not mapped:
        if x.dtype != torch.float32 or x.layout != torch.strided:  # otherwise nothing is allocated
            check_dense_size("features", tuple(x.shape))
        x = x.to_dense().float()
        _check_finite(x, "a feature of node")
    x = x[:, None] if x.ndim == 1 else x
    return x if x.shape[1] else None


def _weights(weight: Any, edges: int) -> Tensor | None:
    if weight is None:
        return None
    weight = torch.as_tensor(weight).detach().float()
    if weight.shape not in ((edges,), (edges, 1)):
        raise DataError(f"edge_weight must have shape [{edges}], got {list(weight.shape)}")
    _check_finite(weight, "the weight of edge")
    return weight.reshape(edges)


def _check_finite(values: Tensor, what: str) -> None:
    # The extremes carry NaN and infinity, and need no mask the size of the input.
    if values.numel() and not all(extreme.isfinite() for extreme in values.aminmax()):
        raise DataError(f"{what} {int((~values.isfinite()).nonzero()[0, 0])} is not a finite float32 number")


def _labels(y: Tensor, nodes: int) -> Tensor:
    if y.shape not in ((nodes,), (nodes, 1)):
        raise DataError(f"the labels must have shape [{nodes}], one class per node, got {list(y.shape)}")
    y = y.reshape(nodes).double().nan_to_num(nan=-1).clamp(min=-1)
    bad = (y != y.round()) | (y >= MAX_CLASSES)
    if bad.any():
        node = int(bad.nonzero()[0])
        raise DataError(
            f"node {node} has the label {y[node]:g}; classes are whole numbers below {MAX_CLASSES:,}"
        )
    return y.long()


def _own_splits(data: Data, nodes: int) -> Tensor | None:
    missing = [name for name in MASKS if name not in data]
    if len(missing) == 3:
        return None
    if len(missing) == 2 or "train_mask" in missing:
        raise DataError(f"the split lacks {' and '.join(missing)}; give train_mask and another mask, or none")
    absent = torch.zeros(nodes, dtype=torch.bool, device=torch.as_tensor(data.train_mask).device)
    masks = [torch.as_tensor(data.get(name, absent)) for name in MASKS]
    for name, mask in zip(MASKS, masks, strict=True):
        if mask.ndim not in (1, 2) or len(mask) != nodes or not mask.numel() or (mask != mask.bool()).any():
            raise DataError(
                f"{name} must be booleans of shape [{nodes}] or [{nodes}, S], got {list(mask.shape)}"
            )
    masks = [mask.bool().reshape(nodes, -1).T for mask in masks]
    if len({len(mask) for mask in masks} - {1}) > 1:
        raise DataError(f"the masks hold different numbers of splits: {[len(mask) for mask in masks]}")
    splits = torch.stack(torch.broadcast_tensors(*masks), dim=1)
    if len(shared := (splits.sum(1, dtype=torch.uint8) > 1).nonzero()):
        raise DataError(
            f"node {int(shared[0, 1])} is in more than one of the training, validation and test sets"
        )
    if "val_mask" in missing:
        for train, val, _ in splits:
            val[fifth_of(train.cpu().numpy())] = True
            train &= ~val
    return splits
