"""Logits to tokens, with each request's own settings."""

from .noise import noise_key
from .sampler import NOT_FINITE, Draw, sample

__all__ = ["NOT_FINITE", "Draw", "noise_key", "sample"]
