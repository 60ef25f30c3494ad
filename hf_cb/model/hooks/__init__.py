"""The user's own code in a forward pass: hooks, and a `forward` that is replaced on an instance.

It was written for stock's batch, and ours have other shapes. `check.py` tells whether that matters.
"""
