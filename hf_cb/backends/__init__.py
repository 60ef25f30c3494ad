"""The back ends hold the kernels: portable ones in plain PyTorch, and their faster twins."""
