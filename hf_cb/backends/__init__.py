"""Attention and matrix products: the portable back end, and its faster twins."""
