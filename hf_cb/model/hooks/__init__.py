"""This package finds and judges the user's hooks, and any `forward` that they have replaced on a module.

A hook is written for stock's batch, and our passes have other shapes. `finder.py` lists the hooks,
and `purity.py` tells which of them may be tried out, since they have no effects.
"""

from .finder import Hook, find_hooks, with_stand_ins
from .purity import first_that_writes, is_pure

__all__ = ["Hook", "find_hooks", "first_that_writes", "is_pure", "with_stand_ins"]
