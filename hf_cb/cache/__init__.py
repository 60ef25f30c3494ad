"""The tensors of keys, values and recurrent state."""

from .pools import Pools
from .trimmable import TrimmableLayer, TrimmableStaticCache

__all__ = ["Pools", "TrimmableLayer", "TrimmableStaticCache"]
