"""The layers. Each takes the arguments, and has the parameters, of PyG's layer of the same name."""

from sparsegnn.nn.conv.agnn_conv import AGNNConv
from sparsegnn.nn.conv.appnp import APPNP
from sparsegnn.nn.conv.arma_conv import ARMAConv
from sparsegnn.nn.conv.cheb_conv import ChebConv
from sparsegnn.nn.conv.cluster_gcn_conv import ClusterGCNConv
from sparsegnn.nn.conv.gat_conv import GATConv
from sparsegnn.nn.conv.gated_graph_conv import GatedGraphConv
from sparsegnn.nn.conv.gatv2_conv import GATv2Conv
from sparsegnn.nn.conv.gcn2_conv import GCN2Conv
from sparsegnn.nn.conv.gcn_conv import GCNConv
from sparsegnn.nn.conv.gin_conv import GINConv
from sparsegnn.nn.conv.graph_conv import GraphConv
from sparsegnn.nn.conv.han_conv import HANConv
from sparsegnn.nn.conv.hgt_conv import HGTConv
from sparsegnn.nn.conv.lg_conv import LGConv
from sparsegnn.nn.conv.mixhop_conv import MixHopConv
from sparsegnn.nn.conv.rgat_conv import RGATConv
from sparsegnn.nn.conv.rgcn_conv import FastRGCNConv, RGCNConv
from sparsegnn.nn.conv.sage_conv import SAGEConv
from sparsegnn.nn.conv.sg_conv import SGConv
from sparsegnn.nn.conv.simple_conv import SimpleConv
from sparsegnn.nn.conv.ssg_conv import SSGConv
from sparsegnn.nn.conv.tag_conv import TAGConv
from sparsegnn.nn.conv.transformer_conv import TransformerConv

__all__ = [
    "APPNP",
    "AGNNConv",
    "ARMAConv",
    "ChebConv",
    "ClusterGCNConv",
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
    "LGConv",
    "MixHopConv",
    "RGATConv",
    "RGCNConv",
    "SAGEConv",
    "SGConv",
    "SSGConv",
    "SimpleConv",
    "TAGConv",
    "TransformerConv",
]
