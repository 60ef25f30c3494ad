"""The plain PyTorch forms of the larger ops, which are right on every device."""
