"""Which structures the cache keeps.

It keeps the graph that was used last, the graphs of the current step, and the most recently used of the
others up to `BUDGET` bytes. Nothing announces a step, so its graphs are recognised by how they behave: one that
is evicted and soon needed again is kept from then on, for as long as it keeps coming back that soon. Time is
counted in distinct graphs used, so the many graphs of an epoch never come back soon.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import MutableMapping
from functools import partial
from weakref import ref

import torch
from torch import Tensor

from sparsegnn.compat import current_backward_pass
from sparsegnn.kernels import hold_during_fork
from sparsegnn.pattern.contents import contents
from sparsegnn.pattern.structure import Memo, Structure

BUDGET = 256_000_000
SOON = 32  # distinct graphs, beyond as many as one backward pass has been seen to use
_TENSOR_OVERHEAD = 1000  # bytes of Python and C++ objects, which are most of a tiny graph


class Slot:
    """The cache's place for one graph. It lives as long as the user's tensor, and outlasts an eviction."""

    __slots__ = (
        "__weakref__",
        "aliases",
        "can_grow_unseen",
        "is_pinned",
        "is_regular",
        "reach",
        "ref",
        "structure",
    )

    def __init__(self) -> None:
        self.structure: Structure | None = None
        self.aliases: tuple[Tensor, Tensor] | None = None  # see `cached_edges`
        self.ref = ref(self, ledger.dead.append)
        hash(self.ref)  # a dead reference can be looked up only if it was hashed in life
        self.is_pinned = False  # a module's own pattern, which is not the cache's to evict
        self.reach = 0  # it is not evicted before this many other graphs have been used
        self.is_regular = False  # it has come back a second time, so it is no longer charged to the budget
        self.can_grow_unseen = False  # it holds a dictionary that its user fills


class Ledger:
    """The size and the order of use of the cached structures. It refers to their slots weakly."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sizes: OrderedDict[ref[Slot], int] = OrderedDict()  # of filled slots, least recently used first
        self.total = 0
        self.recent: OrderedDict[ref[Slot], None] = OrderedDict()  # evicted and dead slots too
        self.soon = SOON
        self.last: ref[Slot] | None = None
        # Callbacks fill these, without the lock: the collector may run one anywhere.
        self.dead: deque[ref[Slot]] = deque()
        self.grown: set[ref[Slot]] = set()
        self.backward: tuple[int, set[ref[Slot]]] = (-1, set())  # the latest pass, and the graphs it has used

    def hit(self, slot: Slot) -> None:
        """Note the use of a filled slot other than the last."""
        if slot.is_pinned:
            return
        with self.lock:
            if slot.reach and not slot.is_regular:  # a use by the next layer says nothing about the next step
                slot.is_regular = 4 * self._distance(slot) >= slot.reach
            if slot.ref in self.sizes:
                self.sizes.move_to_end(slot.ref)
            self._advance(slot)
            if self.grown:
                self._trim()
            if slot.can_grow_unseen:
                self.grown.add(slot.ref)

    def fill(self, slot: Slot, structure: Structure) -> None:
        """Put a new structure in a slot, and evict what no longer fits."""
        with self.lock:
            key = slot.ref
            if key in self.sizes:
                self._forget(key)
            elif slot.structure is None and key in self.recent:
                # Twice, to leave room for a less frequent graph in between.
                slot.reach = max(slot.reach, 2 * self._distance(slot))
            slot.structure = structure
            if not slot.is_pinned:
                self.sizes[key] = 0
                self._advance(slot)
                self._trim()
                self.grown.add(key)

    def pin(self, slot: Slot) -> None:
        """Take a slot out of the budget for good."""
        with self.lock:
            slot.is_pinned = True
            self._forget(slot.ref)

    def clear(self) -> None:
        """Evict every structure that is not pinned, and forget how graphs have been used."""
        with self.lock:
            for key in list(self.sizes):
                self._evict(key)
            self.soon = SOON
            self._shorten_recent(0)
            self.last = None

    def _distance(self, slot: Slot) -> int:
        """How many other graphs have been used since this recent one."""
        return list(reversed(self.recent)).index(slot.ref)

    def _advance(self, slot: Slot) -> None:
        self.last = slot.ref
        self.recent[slot.ref] = None
        self.recent.move_to_end(slot.ref)
        if len(self.recent) > self.soon:
            self._shorten_recent(self.soon)

    def _shorten_recent(self, length: int) -> None:
        while len(self.recent) > length:
            slot = self.recent.popitem(last=False)[0]()
            if slot is not None:
                slot.reach = 0
                slot.is_regular = False

    def _trim(self) -> None:
        while self.dead:
            self._forget(self.dead.popleft())
        postponed = self.last in self.grown  # the graph in use is not charged, and is about to grow
        while self.grown:
            key = self.grown.pop()
            if key is not self.last and key in self.sizes:
                self._measure(key)
        if postponed and self.last is not None:
            self.grown.add(self.last)
        if self.total > BUDGET:
            self._evict_excess()

    def _evict_excess(self) -> None:
        excess = self.total - BUDGET
        in_step = set()
        for distance, key in enumerate(reversed(self.recent)):
            slot = key()
            if slot is not None and distance <= slot.reach:
                in_step.add(key)
                # A single return may be chance, as where two shuffled epochs meet.
                if distance == 0 or slot.is_regular:
                    excess -= self.sizes.get(key, 0)
        victims = []
        for key, size in self.sizes.items():
            if excess <= 0:
                break
            if key not in in_step:
                victims.append(key)
                excess -= size
        for key in victims:
            self._evict(key)

    def _measure(self, key: ref[Slot]) -> None:
        slot = key()
        if slot is None:
            return
        storages = {}
        for item in contents(slot.structure):
            if isinstance(item, Tensor):
                if item.layout is torch.strided:
                    storage = item.untyped_storage()
                    storages[storage] = storage.nbytes() + _TENSOR_OVERHEAD
            elif isinstance(item, Memo):
                item.on_growth = partial(self._note_growth, key)
            elif isinstance(item, MutableMapping):
                slot.can_grow_unseen = True
        size = sum(storages.values())
        self.total += size - self.sizes[key]
        self.sizes[key] = size

    def _note_growth(self, key: ref[Slot]) -> None:
        self.grown.add(key)
        # A graph's first backward sorts its transpose. All that one pass sorts are graphs of one step.
        backward = current_backward_pass()
        if backward >= 0:
            if backward != self.backward[0]:
                self.backward = backward, set()
            self.backward[1].add(key)
            self.soon = max(self.soon, SOON + len(self.backward[1]))

    def _forget(self, key: ref[Slot]) -> None:
        self.total -= self.sizes.pop(key, 0)

    def _evict(self, key: ref[Slot]) -> None:
        self._forget(key)
        slot = key()
        if slot is not None:
            slot.structure = slot.aliases = None


ledger = Ledger()
hold_during_fork(ledger.lock)
