"""Decoding turns logits into tokens, with each request's own settings, and decides when a row ends."""

from .noise import noise_key
from .sampler import NOT_FINITE, Sampler

__all__ = ["NOT_FINITE", "Sampler", "noise_key"]
