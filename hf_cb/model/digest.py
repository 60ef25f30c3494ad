"""The digest of a picture or a source, by which equal ones share their keys."""

from __future__ import annotations

import hashlib

import torch


def digest(tensors: dict[str, torch.Tensor]) -> bytes:
    content = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        content.update(repr((name, tensor.dtype, tensor.shape)).encode())
        flat = tensor.detach().cpu().contiguous().view(-1)
        flat = flat.as_strided(flat.shape, (1,))  # one element may have any stride
        content.update(flat.view(torch.uint8).numpy().data)
    return content.digest()
