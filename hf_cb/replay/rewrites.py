"""This module recognises PyTorch's operations in a recording for which we have something faster."""

from __future__ import annotations

import torch

from ..model import compat
from ..ops.linear import Linear
from ..ops.plain.products import DTYPES
from ..ops.recording import Node, Operation
from ..ops.views import Constant, View

aten = torch.ops.aten


def as_linear(operation: Operation | Node) -> Node | None:
    """Return the node for a product of each token with a constant matrix, or None for all else."""
    if isinstance(operation, Node) or operation.keywords:
        return None
    if operation.function not in (aten.mm.default, aten.addmm.default):
        return None
    *biases, x, matrix = operation.arguments
    if not x.has_dense_rows or x.dtype not in DTYPES or matrix.axis is not None:
        return None
    if x.shape[1] != matrix.shape[0] or any(one.dtype is not x.dtype for one in (matrix, *biases)):
        return None  # the recorder skips the product, and so has not met PyTorch's error
    if any(bias.shape != matrix.shape[1:] or bias.strides != (1,) for bias in biases):
        return None
    by_output = Constant(_by_output, (matrix.base,))
    if matrix.constant.source is aten.t.default and matrix.strides == (1, matrix.shape[0]):
        (by_output,) = matrix.constant.arguments  # as in `nn.Linear`, which has it that way already
    weight = View(by_output, matrix.dtype, matrix.shape[::-1], (matrix.shape[0], 1))
    return Node(Linear(), (x, weight, biases[0] if biases else None), operation.results)


def is_cast_of_weight(constant: Constant) -> bool:
    """Whether it is one of the model's own tensors in bfloat16, as autocast makes it."""
    if constant.source is not compat.CAST:
        return False
    return constant.keywords == {"dtype": torch.bfloat16} and type(constant.parts[0].source) is int


def _by_output(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.T.contiguous()
