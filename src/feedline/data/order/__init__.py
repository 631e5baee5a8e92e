"""The orders, which decide the rows of each step and of each rank.

Everything here is a pure function of a seed, an epoch and a position, built from integer
arithmetic. No stream depends on the machine or on NumPy's generators, and none may ever change.
"""

from feedline.data.order.batched import Bucketed, Grouped
from feedline.data.order.blocks import Blocks
from feedline.data.order.counter import derive_seed
from feedline.data.order.weighted import Weighted

__all__ = ["Blocks", "Bucketed", "Grouped", "Weighted", "derive_seed"]
