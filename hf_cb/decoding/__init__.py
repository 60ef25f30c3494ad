"""Decoding turns logits into tokens, with each request's own settings, and decides when a row ends."""

from .noise import noise_key
from .sampler import NOT_FINITE, Draw, sample

__all__ = ["NOT_FINITE", "Draw", "noise_key", "sample"]
