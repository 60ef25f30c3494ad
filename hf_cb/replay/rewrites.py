"""The operations of a recording that a target has something faster for: products, LoRA and the wanted tokens."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ..backends.base import Target
from ..model import compat
from ..ops.adapters import MixedLora
from ..ops.linear import Linear, LowRank
from ..ops.recording import Gather, Node, Operation
from ..ops.views import Constant, View, replaced

aten = torch.ops.aten
MAX_RANK = 256  # beyond that, plain products are faster
Operations = list[Operation | Node]


def rewritten(operations: Operations, target: Target) -> Operations:
    """Replace some operations by others with the same results. Lowering drops what nothing reads any more."""
    operations = [_rewritten(operation, target) for operation in _with_shared_casts(operations)]
    return _LoraFinder(operations).rewritten() if target.serves(LowRank) else operations


def _with_shared_casts(operations: Operations) -> Operations:
    """Under autocast each layer casts its input anew, perhaps there and back. Let all read the first such buffer."""
    writes = Counter(view.base for one in operations for view in one.results)
    origins: dict[Any, Any] = {}  # of the buffers that a cast has only widened
    casts: dict[tuple[Any, torch.dtype], Any] = {}
    same: dict[Any, Any] = {}

    def shared(view: View) -> View:
        return replace(view, base=same[view.base]) if view.base in same else view

    result = []
    for operation in operations:
        operation = operation._replace(arguments=tuple(replaced(operation.arguments, View, shared)))
        result.append(operation)
        if getattr(operation, "function", None) is compat.CAST:
            source, made = views = operation.inputs[0], operation.results[0]
            if all(
                v.is_token_major and v.dtype.is_floating_point and writes[v.base] == 1
                for v in views
            ):
                origin = origins.get(source.base, source.base)
                casts[origin, origin.dtype] = origin
                same[made.base] = casts.setdefault((origin, made.dtype), made.base)
                if made.dtype.itemsize > origin.dtype.itemsize:
                    origins[made.base] = origin
    return result


def _rewritten(operation: Operation | Node, target: Target) -> Operation | Node:
    if isinstance(operation, Operation):
        return (target.serves(Linear) and _as_linear(operation, target)) or operation
    if isinstance(operation.op, Gather) and target.puts_wanted_first:
        return Operation(aten.clone.default, operation.arguments, {}, operation.results)
    return operation


def _as_linear(operation: Operation, target: Target) -> Node | None:
    """Return the node for a product of each token with a constant matrix, or None for all else."""
    if operation.keywords or operation.function not in (aten.mm.default, aten.addmm.default):
        return None
    *biases, x, matrix = operation.arguments
    if not x.has_dense_rows or x.dtype not in target.dtypes or matrix.axis is not None:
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


def _by_output(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.T.contiguous()


class _LoraFinder:
    """A search for PEFT's cast, two products and scaling, and for our own mix of adapters."""

    def __init__(self, operations: Operations) -> None:
        self.operations = operations
        writes = Counter(view.base for one in operations for view in one.results)
        self.is_final = {base: count == 1 for base, count in writes.items()}
        self.makers = {
            one.results[0].base: one for one in operations if writes[one.results[0].base] == 1
        }

    def rewritten(self) -> Operations:
        return [self._single(one) or self._mixed(one) or one for one in self.operations]

    def _single(self, scaling: Any) -> Node | None:
        if getattr(scaling, "function", None) is not aten.mul.Tensor:
            return None
        (value, scale), (result,) = scaling.arguments, scaling.results
        if not (type(scale) in (int, float) and (second := self._product_behind(value))):
            return None
        if not (first := self._product_behind(second.arguments[0])):
            return None
        (x, down, _), (_, up, _) = first.arguments, second.arguments
        is_low = down.shape[0] <= MAX_RANK and result.is_whole(result.shape)
        if not (is_low and self.is_final.get(x.base) and self.is_final[result.base]):
            return None
        arguments = self._before_cast(x), None, down, up, None
        results = [replace(second.results[0], base=result.base)]
        return Node(LowRank(float(scale)), arguments, results)

    def _product_behind(self, view: Any) -> Any:
        """Return the product without a bias whose whole result this is, if there is one."""
        node: Any = isinstance(view, View) and self.makers.get(view.base)
        is_product = type(getattr(node, "op", None)) is Linear and node.arguments[2] is None
        return node if is_product and view.is_whole(view.shape) else None

    def _mixed(self, node: Any) -> Node | None:
        if type(op := getattr(node, "op", None)) is not MixedLora:
            return None
        x, choices, *factors = node.arguments
        chosen = [choice for choice, down in enumerate(factors[::2]) if down]
        downs = [factors[2 * choice] for choice in chosen]
        if (rank := sum(down.shape[0] for down in downs)) > MAX_RANK:
            return None
        owners = [c for c in chosen for _ in range(factors[2 * c].shape[0])]
        scaled = [Constant(torch.mul, (factors[2 * c + 1].base, op.scales[c])) for c in chosen]
        stacked, depth = Constant(torch.cat, ([down.base for down in downs],)), x.shape[1]
        joined = (
            View(stacked, x.dtype, (rank, depth), (depth, 1)),
            View(Constant(torch.cat, (scaled, 1)), x.dtype, (op.width, rank), (rank, 1)),
            View(Constant(torch.tensor, (owners,)), torch.long, (rank,), (1,)),
        )
        arguments = self._before_cast(x), choices, *joined
        return Node(LowRank(1.0), arguments, node.results)

    def _before_cast(self, x: View) -> View:
        """Skip a cast that only widens, so that all layers of one input read the same view."""
        cast: Any = self.makers.get(x.base)
        if getattr(cast, "function", None) is not compat.CAST or x.dtype is not torch.float32:
            return x
        source, result = cast.arguments[0], cast.results[0]
        is_plain = source.is_whole(source.shape) and result.is_whole(source.shape)
        is_half = source.dtype in (torch.bfloat16, torch.float16) and self.is_final.get(source.base)
        return replace(x, base=source.base, dtype=source.dtype) if is_plain and is_half else x
