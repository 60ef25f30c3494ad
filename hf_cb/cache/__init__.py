"""The cache holds the tensors of keys and values."""

from .pools import Pools
from .trimmable import TrimmableLayer, TrimmableStaticCache

__all__ = ["Pools", "TrimmableLayer", "TrimmableStaticCache"]
