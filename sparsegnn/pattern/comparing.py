"""Comparing indices with their cached copy, with one wait for each graph in the outermost call of a swapped model.

The first comparison in such a call waits for the device's answer. If torch has not written to the indices since,
later ones are asserted on the device: a write that torch did not see is then an error, and never a stale result.
"""

import threading
from operator import is_
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from sparsegnn.compat import version_of
from sparsegnn.compat.devices import version_owner
from sparsegnn.kernels import backend_for
from sparsegnn.pattern.structure import Structure

_MOST_GRAPHS = 4096  # that a call remembers: a method may run a whole epoch
_CHANGED = (
    "sparsegnn: a graph's indices changed between two layers of one call, in a way that torch does not track "
    "(through .data, DLPack or a custom kernel); pass the later layers a new tensor"
)


class _Sighting(NamedTuple):
    """Index tensors as torch knows them."""

    owners: tuple[ref[Tensor], ...]  # of the versions: `.data` has the same memory, but a count of its own
    state: tuple[object, ...]

    def is_like(self, other: "_Sighting") -> bool:
        return self.state == other.state and all(map(is_, self.owners, other.owners))


class _Call(threading.local):
    # While a call is open: for each structure that it has used, its memo and the indices that it came from.
    graphs: dict[int, tuple[ref[Any], _Sighting]] | None = None


open_call = _Call()


def _sighting(row: Tensor, col: Tensor) -> _Sighting | None:
    """None if these indices are always to be compared at once."""
    if row.is_cpu or open_call.graphs is None or row.is_inference() or col.is_inference():
        return None
    return _Sighting(
        (ref(version_owner(row)), ref(version_owner(col))),
        tuple((version_of(x), x.data_ptr(), x.stride(), x.dtype) for x in (row, col)),
    )


def note_match(structure: Structure, row: Tensor, col: Tensor) -> None:
    """Tell the open call, if there is one, that these indices hold the entries of `structure` now."""
    graphs, sighting = open_call.graphs, _sighting(row, col)
    if graphs is not None and sighting is not None:
        if len(graphs) >= _MOST_GRAPHS:
            graphs.clear()
        graphs[id(structure.memo)] = ref(structure.memo), sighting


def still_holds(structure: Structure, row: Tensor, col: Tensor, tracked: bool) -> bool:
    """Whether these indices hold the entries of `structure`. Unless torch `tracked` their writes, it always waits."""
    backend, graphs = backend_for(row.device), open_call.graphs
    if not (tracked and graphs is not None) or row.is_cpu:
        return backend.same_indices(structure, row, col)
    memo, earlier = graphs.get(id(structure.memo), (None, None))
    assert_same = getattr(backend, "assert_same_indices", None)  # not every device can
    if assert_same and earlier and memo and memo() is structure.memo:
        sighting = _sighting(row, col)
        if sighting is not None and sighting.is_like(earlier):
            assert_same(structure, row, col, _CHANGED)
            return True
    is_same = backend.same_indices(structure, row, col)
    if is_same:
        note_match(structure, row, col)
    return is_same
