"""Recording ordinary torch code as per-edge formulas.

Inside a `Recording`, gathering rows by an index with one number for each edge returns a *stand-in*: a tensor that
holds a formula and no memory. An operation that has a rule returns another stand-in. Any other operation turns
its stand-ins into real tensors, in place, and runs as usual. So the code runs once, with its real Python state.
"""

from sparsegnn.ops.recorder import arithmetic, features, indexing, shapes  # noqa: F401  (they add the rules)
from sparsegnn.ops.recorder.recording import Recording, can_record
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.recorder.tape import Tape

__all__ = ["Recording", "StandIn", "Tape", "Value", "can_record"]
