"""From a graph's raw features, or its bare structure, to a network's input. Each row is mapped on its own."""

import torch
from torch import Tensor

from sparsegnn.pattern import Pattern
from sparsegnn.sparse import SparseMatrix
from sparsegnn.train.recipes import Recipe, TrainError

Features = Tensor | SparseMatrix
SPARSE_SHARE = 0.25  # below this share of non-zeros, sparse dropout and SpMM beat their dense forms
SPARSE_WIDTH = 64  # narrower features gain nothing
DEGREE_BUCKETS = 32
LARGEST_RATIO = 1e15  # of an edge statistic to its usual size; its square is finite in float32


def sample_rows(x: Tensor) -> Tensor:
    """Evenly spaced rows, 32M numbers or so, so that a mapped file is not read whole."""
    return x[:: max(1, x.numel() >> 25)].float()


def is_sparse(x: Tensor) -> bool:
    """Whether x [N, F] is wide and empty enough to be faster as a sparse matrix."""
    return x.shape[1] >= SPARSE_WIDTH and int(x.count_nonzero()) < SPARSE_SHARE * x.numel()


def sparsify(x: Features) -> Features:
    """x as a sparse matrix, if most of it is zero."""
    if isinstance(x, SparseMatrix) or not is_sparse(x):
        return x
    row, col = x.nonzero().unbind(1)
    return SparseMatrix(Pattern(row, col, x.shape), x[row, col])


class Scaling(torch.nn.Module):
    """Brings features to a size that trains well: (x - shift) / scale, or each row over its sum."""

    shift: Tensor
    scale: Tensor
    by_row: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("shift", torch.zeros(width, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(width, dtype=torch.float32))
        self.register_buffer("by_row", torch.tensor(False))

    def fit(self, x: Tensor, normalize_rows: bool) -> "Scaling":
        """Choose the scaling from x [N, F], and return this module.

        Counts, such as bags of words, stay sparse. Other columns that leave [-1, 1] are standardised.
        """
        sample = sample_rows(x)
        low, high = sample.aminmax(dim=0)
        if is_sparse(sample) and low.min() >= 0:
            self.by_row.fill_(normalize_rows)
            self.scale.copy_(high.clamp(min=1))
        elif (wide := (low < -1) | (high > 1)).any():
            std, mean = torch.std_mean(sample[:, wide].double(), dim=0, correction=0)
            self.shift[wide] = mean.float()
            self.scale[wide] = std.where(std > 0, 1).float()
        return self

    def forward(self, x: Tensor, in_place: bool = False) -> Tensor:
        """The scaled x [N, F], in the module's dtype. With `in_place`, x itself may be overwritten."""
        x = x.to(self.shift, copy=not in_place)
        if not self.by_row:
            return x.sub_(self.shift).div_(self.scale)
        total = torch.linalg.vector_norm(x, ord=1, dim=1, keepdim=True)
        total = total.masked_fill(total == 0, 1)
        return x.div_(total) if in_place else x / total


class Identities(torch.nn.Module):
    """For graphs without features: a one-hot degree, and a one-hot identity for each node seen in training.

    The first layer's weights are then learned embeddings. A new node goes by its degree and neighbours.
    """

    def __init__(self, known_nodes: int) -> None:
        super().__init__()
        self.known_nodes = known_nodes
        self.width = DEGREE_BUCKETS + known_nodes

    @staticmethod
    def for_recipe(recipe: Recipe, nodes: int) -> "Identities":
        """A recipe with a context gets the degree alone: identities would only learn the labels by heart."""
        return Identities(0 if recipe.has_context else nodes)

    def forward(self, x: Tensor, in_place: bool = False) -> SparseMatrix:
        """The one-hot columns [N, width] for x [N, 2], which comes from `structure_columns`."""
        row, slot = (x >= 0).nonzero().unbind(1)
        ones = torch.ones_like(row, dtype=torch.float32)
        return SparseMatrix(Pattern(row, x[row, slot], (len(x), self.width)), ones)


class Context(torch.nn.Module):
    """What a network reads beside the features: scaled edge statistics, then one-hot labels."""

    knee: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, statistics: int, classes: int) -> None:
        super().__init__()
        self.statistics = statistics
        self.classes = classes
        self.width = statistics + classes
        for name in ("knee", "shift", "scale"):
            self.register_buffer(name, torch.ones(statistics, dtype=torch.float32))

    def fit(self, statistics: Tensor) -> None:
        """Choose the scaling from `statistics` [N, S]: their long tails are squashed, then standardised."""
        sample = sample_rows(statistics).cpu().double()
        typical = sample.abs().where(sample != 0, torch.nan).nanmedian(0).values.nan_to_num(1.0)
        self.knee.copy_(typical / 4)
        std, mean = torch.std_mean(torch.asinh(sample / self.knee), dim=0, correction=0)
        self.shift.copy_(mean)
        self.scale.copy_(std.where(std > 1e-6, 1))

    def forward(self, statistics: Tensor | None, labels: Tensor | None) -> Tensor:
        """The context [N, width], from those of `statistics` [N, S] and `labels` [N] that it uses."""
        parts = []
        if self.statistics:
            assert statistics is not None
            ratio = (statistics.to(self.knee) / self.knee).clamp(-LARGEST_RATIO, LARGEST_RATIO)
            parts.append((torch.asinh(ratio) - self.shift) / self.scale)
        if self.classes:
            assert labels is not None
            parts.append(one_hot(labels, self.classes).to(self.knee))
        return torch.cat(parts, 1)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """bool [N, classes]. A label of -1 gives an empty row. Unlike torch's, this does not wait for the device."""
    return labels[:, None] == torch.arange(classes, device=labels.device)


def structure_columns(edge_index: Tensor, places: Tensor) -> Tensor:
    """[N, 2]: the columns of each node's degree and identity. `places` are those in training, or -1."""
    degree = torch.bincount(edge_index[1], minlength=len(places))
    bucket = (2 * torch.log2(degree.float() + 1)).long().clamp(max=DEGREE_BUCKETS - 1)
    places = places.to(bucket.device)
    return torch.stack([bucket, (places + DEGREE_BUCKETS).masked_fill(places < 0, -1)], dim=1)


def finite_rows(x: Tensor, nodes: Tensor | None = None) -> Tensor:
    """x[nodes]. A memory-mapped file is checked here, as it is read, rather than whole when it is opened."""
    rows = x if nodes is None else x.index_select(0, nodes)
    if (
        rows.is_floating_point()
        and rows.numel()
        and not all(end.float().isfinite() for end in rows.aminmax())
    ):
        bad = int((~rows.float().isfinite()).nonzero()[0, 0])
        raise TrainError(
            f"a feature of node {bad if nodes is None else int(nodes[bad])} is not a finite number"
        )
    return rows
