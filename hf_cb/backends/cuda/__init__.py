"""This back end has Triton kernels for NVIDIA GPUs, where the cost is the count of launches."""
