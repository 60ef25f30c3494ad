"""The plain kernels. Faster twins live in `hf_cb.accelerators`."""
