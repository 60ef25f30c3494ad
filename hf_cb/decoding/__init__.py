"""The way from logits to tokens, with each request's own settings, and to the end of a row."""

from .noise import noise_key
from .sampler import NOT_FINITE, Sampler

__all__ = ["NOT_FINITE", "Sampler", "noise_key"]
