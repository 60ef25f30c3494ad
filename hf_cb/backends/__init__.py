"""The targets, one for each kind of device, with their kernels."""
