"""Storage for keys and values, in which a trim moves nothing."""

from .rows import RowCache
from .trimmable import TrimmableLayer, TrimmableStaticCache

__all__ = ["RowCache", "TrimmableLayer", "TrimmableStaticCache"]
