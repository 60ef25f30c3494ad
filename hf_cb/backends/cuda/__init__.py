"""The back end for NVIDIA GPUs, where the cost is launches: Triton kernels, and CUDA graphs."""
