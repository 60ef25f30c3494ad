"""Triton kernels for NVIDIA GPUs, and the CUDA graphs that launch them.

Start at `target.py`. `kernel.py` says what a kernel provides, `playback.py` launches the steps of a
recording, and `graphs.py` captures passes. The tiles are fitted to an H100, and cut to fit smaller GPUs.
"""
