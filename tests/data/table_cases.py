"""Small tables for the readers' tests, and views of what was read from them."""

import numpy as np
import pandas as pd

from sparsegnn.data import TableOptions, read

PATH = "source,target\na,b\nb,c\nc,d\n"
LABELS = "id,label\na,x\nb,y\nc,x\nd,y\n"


def reader(folder):
    """A function that reads edges and nodes, each given as text, as bytes, or as anything that `read` takes."""

    def stored(name, content):
        if not isinstance(content, str | bytes):
            return content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    def tables(edges=PATH, nodes=LABELS, saved=None, seed=0, **options):
        several = nodes if isinstance(nodes, list) else [] if nodes is None else [nodes]
        nodes = [stored(f"nodes{number or ''}.csv", table) for number, table in enumerate(several)]
        return read(stored("edges.csv", edges), TableOptions(nodes=nodes, **options), saved, seed=seed)

    return tables


def chain(**columns):
    """A path of the nodes n0, n1, ... that have these columns, as CSV text."""
    edges, nodes = chain_frames(**columns)
    return edges.to_csv(index=False), nodes.to_csv(index=False)


def chain_frames(**columns):
    """As `chain`, but as DataFrames."""
    nodes = pd.DataFrame(columns)
    nodes.insert(0, "id", [f"n{row}" for row in range(len(nodes))])
    return pd.DataFrame({"source": nodes.id[:-1].tolist(), "target": nodes.id[1:].tolist()}), nodes


def links(dataset):
    ids = dataset.node_ids.tolist()
    return {(ids[a], ids[b]) for a, b in dataset.data.edge_index.T.tolist()}


def labels(dataset):
    names = [*dataset.class_names, None]
    return {
        node: names[y] for node, y in zip(dataset.node_ids.tolist(), dataset.data.y.tolist(), strict=True)
    }


def features(dataset):
    return [step["name"] for step in dataset.encoding["plan"]]


def parts(dataset):
    """A letter for each node: r for training, v for validation, t for test, and - for none."""
    masks = dataset.splits[0].numpy()
    return "".join(np.where(masks.any(0), np.array(list("rvt"))[masks.argmax(0)], "-"))


def said(dataset, words):
    return any(words in note for note in dataset.notes)
