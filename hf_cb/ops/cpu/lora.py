"""This module puts a mix of LoRA adapters into a program."""

from __future__ import annotations

from ...backends.cpu import lora
from ...backends.cpu.program import Stage, float_bits
from ..adapters import MixedLora
from ..views import View
from .base import Kernel, Site


def kernel_for(op: MixedLora, x: View, choices: View, *factors: View | None) -> Kernel | None:
    if not (
        x.has_dense_rows and choices.has_dense_rows and lora.serves(x.dtype, x.shape[1], op.width)
    ):
        return None
    pairs = list(zip(factors[::2], factors[1::2], strict=True))
    for down, up in pairs:
        rank = down.shape[0] if down else 0
        shapes = (rank, x.shape[1]), (op.width, rank)
        for view, shape in zip((down, up), shapes, strict=True):
            if view and not (view.shape == shape and view.dtype is x.dtype and _is_dense(view)):
                return None
    return LoraKernel(op, x, choices, pairs)


def _is_dense(matrix: View) -> bool:
    return matrix.axis is None and matrix.example().is_contiguous()


class LoraKernel(Kernel):
    """This kernel looks up each token's adapter, so its work does not grow with their number."""

    def __init__(
        self, op: MixedLora, x: View, choices: View, pairs: list[tuple[View | None, View | None]]
    ) -> None:
        self.op, self.x, self.choices, self.pairs = op, x, choices, pairs
        self.ranks = [down.shape[0] if down else 0 for down, _ in pairs]

    def stages(self, site: Site) -> list[Stage]:
        x, choices, address = self.x, self.choices, site.address
        adapters = [
            lora.Adapter(address(down), address(up), rank, float_bits(scale))
            for (down, up), rank, scale in zip(self.pairs, self.ranks, self.op.scales, strict=True)
        ]
        operands = lora.Operands(
            *(address(x), x.step, address(choices), choices.step, address(site.result)),
            *(site.scratch, site.tokens, x.shape[1], self.op.width, max(self.ranks), len(adapters)),
        )
        return lora.stages(x.dtype, operands, adapters)

    def scratch_bytes(self, tokens: int) -> int:
        return lora.room_for(tokens, max(self.ranks))
