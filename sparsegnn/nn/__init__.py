"""Layers, trainable matrices, and the swap into PyG models."""

from sparsegnn.nn import offered
from sparsegnn.nn.comparison import compare
from sparsegnn.nn.compiled import MessagePassing
from sparsegnn.nn.conv import (
    APPNP,
    AGNNConv,
    ARMAConv,
    ChebConv,
    ClusterGCNConv,
    FastRGCNConv,
    GATConv,
    GatedGraphConv,
    GATv2Conv,
    GCN2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    HANConv,
    HGTConv,
    LGConv,
    MixHopConv,
    RGATConv,
    RGCNConv,
    SAGEConv,
    SGConv,
    SimpleConv,
    SSGConv,
    TAGConv,
    TransformerConv,
)
from sparsegnn.nn.dropout import Dropout
from sparsegnn.nn.hetero_linear import HeteroLinear
from sparsegnn.nn.linear import Linear
from sparsegnn.nn.reports import report
from sparsegnn.nn.sparse_linear import SparseLinear
from sparsegnn.nn.swap import accelerate, restore
from sparsegnn.nn.trainable_adjacency import TrainableAdjacency
from sparsegnn.nn.trainable_matrix import TrainableSparseMatrix

__all__ = [
    "APPNP",
    "AGNNConv",
    "ARMAConv",
    "ChebConv",
    "ClusterGCNConv",
    "Dropout",
    "FastRGCNConv",
    "GATConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "GINConv",
    "GatedGraphConv",
    "GraphConv",
    "HANConv",
    "HGTConv",
    "HeteroLinear",
    "LGConv",
    "Linear",
    "MessagePassing",
    "MixHopConv",
    "RGATConv",
    "RGCNConv",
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
    "compare",
    "report",
    "restore",
]

globals().update(offered.LAYERS)
__all__ += offered.LAYERS
