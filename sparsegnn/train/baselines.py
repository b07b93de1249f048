"""The simple models that every run is compared with. Each has its settings chosen on validation nodes."""

import copy
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data

from sparsegnn.kernels import backend_for, use_backend
from sparsegnn.train.ensemble import Vote
from sparsegnn.train.features import Features, Scaling, finite_rows, sparsify
from sparsegnn.train.judge import Judge
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.propagation import Propagation
from sparsegnn.train.recipes import Recipe
from sparsegnn.train.views import PIECE_NUMBERS

TITLES = {"label_propagation": "label propagation", "features_only": "logistic regression on the features"}
ALPHAS = (0.1, 0.3, 0.5, 0.7, 0.9)
LINEAR = Recipe(model="mlp", layers=1, dropout=0.0, normalize_rows=False)
PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01)  # times half the squared weights, beside the summed loss
ITERATIONS = 60  # per penalty; each starts from the last one's weights
SAMPLED_NUMBERS = 2**24  # a larger training set is sampled
FEWEST_SAMPLED = 20_000  # nodes


def label_propagation(propagation: Propagation, judge: Judge) -> Vote:
    """Label propagation with the best of `ALPHAS`, with any edge weights or without: amounts need not be ties."""
    tried = []
    for unweighted in (False,) if propagation.weight is None else (False, True):
        edges = propagation.unweighted() if unweighted else propagation
        answers = edges.of_labels(judge.train_labels, judge.prior, ALPHAS, judge.val_nodes)
        for alpha, logits in zip(ALPHAS, answers, strict=True):
            tried.append((_merit(logits, judge), Vote(None, alpha=alpha, unweighted=unweighted)))
    return max(tried, key=itemgetter(0))[1]


def logistic_regression(data: Data, judge: Judge) -> NodeClassifier:
    """Multinomial logistic regression on `data.x`, with the best of `PENALTIES`, on the CPU."""
    model = NodeClassifier(LINEAR, Scaling(data.x.shape[1]).fit(data.x, False), judge.classes).eval()
    nodes = (judge.train_labels >= 0).nonzero()[:, 0]
    if len(nodes) > (most := max(FEWEST_SAMPLED, SAMPLED_NUMBERS // data.x.shape[1])):
        nodes = (
            nodes[torch.randperm(len(nodes), generator=torch.Generator().manual_seed(0))[:most]].sort().values
        )
    x = sparsify(model.inputs(finite_rows(data.x, nodes), in_place=True))
    weight = torch.zeros(data.x.shape[1], judge.classes, dtype=torch.float32, requires_grad=True)
    bias = judge.prior.log().requires_grad_()
    tried = []
    for penalty in PENALTIES:
        _minimise(x, judge.train_labels[nodes], weight, bias, penalty / len(nodes))
        with torch.no_grad():
            own_weight, own_bias = model.network.parameters()
            own_weight.copy_(weight.T)
            own_bias.copy_(bias)
        tried.append((_merit(linear_logits(model, data, judge.val_nodes), judge), copy.deepcopy(model)))
    return max(tried, key=itemgetter(0))[1]


@torch.no_grad()
def linear_logits(model: NodeClassifier, data: Data, nodes: Tensor) -> Tensor:
    """The logits [n, classes] of `nodes` [n] under a model that ignores the edges, a piece at a time."""
    pieces = nodes.split(max(1, PIECE_NUMBERS // data.x.shape[1]))
    return torch.cat(
        [model.network(model.inputs(finite_rows(data.x, piece), in_place=True), [])[0] for piece in pieces]
    )


def _minimise(x: Features, labels: Tensor, weight: Tensor, bias: Tensor, penalty: float) -> None:
    optimizer = torch.optim.LBFGS(
        [weight, bias],
        max_iter=ITERATIONS,
        history_size=8,
        tolerance_grad=1e-5,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = cross_entropy(x @ weight + bias, labels) + penalty / 2 * weight.square().sum()
        value.backward()
        return value.detach()

    with use_backend(backend_for(weight.device).name):  # the caller's choice may be for a GPU alone
        optimizer.step(loss)


def _merit(val_logits: Tensor, judge: Judge) -> tuple[float, float]:
    return judge.validation(val_logits), -float(cross_entropy(val_logits, judge.val_labels))
