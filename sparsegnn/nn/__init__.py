"""Layers, trainable matrices, and the swap into PyG models."""

from sparsegnn.nn import offered
from sparsegnn.nn.compiled import MessagePassing
from sparsegnn.nn.conv import (
    APPNP,
    AGNNConv,
    ARMAConv,
    ChebConv,
    ClusterGCNConv,
    GATConv,
    GatedGraphConv,
    GATv2Conv,
    GCN2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    LGConv,
    MixHopConv,
    SAGEConv,
    SGConv,
    SimpleConv,
    SSGConv,
    TAGConv,
    TransformerConv,
)
from sparsegnn.nn.dropout import Dropout
from sparsegnn.nn.linear import Linear
from sparsegnn.nn.sparse_linear import SparseLinear
from sparsegnn.nn.swap import accelerate, report, restore
from sparsegnn.nn.trainable_adjacency import TrainableAdjacency
from sparsegnn.nn.trainable_matrix import TrainableSparseMatrix

__all__ = [
    "APPNP",
    "AGNNConv",
    "ARMAConv",
    "ChebConv",
    "ClusterGCNConv",
    "Dropout",
    "GATConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GatedGraphConv",
    "GraphConv",
    "LGConv",
    "Linear",
    "MessagePassing",
    "MixHopConv",
    "SAGEConv",
    "SGConv",
    "SSGConv",
    "SimpleConv",
    "SparseLinear",
    "TAGConv",
    "TrainableAdjacency",
    "TrainableSparseMatrix",
    "TransformerConv",
    "accelerate",
    "report",
    "restore",
]

globals().update(offered.LAYERS)
__all__ += offered.LAYERS
