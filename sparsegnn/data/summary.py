"""A dataset's figures, as plain data."""

from typing import Any

from sparsegnn.data.dataset import Dataset


def describe(dataset: Dataset) -> dict[str, Any]:
    """A dataset's name, sizes, notes and warnings. Edges are counted as stored, so an undirected one counts twice."""
    data = dataset.data
    return {
        "data": dataset.name,
        "nodes": data.num_nodes,
        "edges": data.num_edges,
        "features": data.num_node_features,
        "classes": len(dataset.class_names),
        "labelled": int((data.y >= 0).sum()),
        "notes": dataset.notes,
        "warnings": dataset.warnings,
    }


def profile(dataset: Dataset) -> dict[str, Any]:
    """A dataset's in-degrees and the size of each class."""
    data = dataset.data
    outgoing, incoming = (ends.bincount(minlength=data.num_nodes) for ends in data.edge_index)
    counts = data.y[data.y >= 0].bincount(minlength=len(dataset.class_names))
    return {
        "mean_degree": data.num_edges / data.num_nodes,
        "max_degree": int(incoming.max()),
        "isolated": int((incoming + outgoing == 0).sum()),
        "class_counts": dict(zip(dataset.class_names, counts.tolist(), strict=True)),
    }
