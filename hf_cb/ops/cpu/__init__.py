"""These modules join ops to the kernels of the CPU back end, so that programs can hold them."""
