# mypy: allow-untyped-defs
"""Products of few tokens that share their input, such as Q, K and V, in one launch. The rest is cuBLAS's."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...ops.linear import Linear
from ...ops.views import View
from .gpu import Gpu
from .kernel import HALVES, KERNELS, CudaKernel, DeviceTables
from .launches import launch, let_next_start, overlap, parts, pick, wait

MEMBERS = 3  # of one launch
PROCESSORS = 132  # of the GPU on which the tiles were fitted


class Tiles(NamedTuple):
    """The share of one program, which sums over a weight's inputs in one order whatever these are."""

    tokens: int
    rows: int  # of a weight
    depth: int
    stages: int
    prefetch: int  # cache lines of each row, which are fetched while earlier kernels finish


@cache
def tiles_for(count: int, outputs: int, depth: int, members: int, gpu: Gpu) -> Tiles | None:
    """Return None where cuBLAS is faster."""
    most = 64 if members == 1 or outputs > 8192 else 256 if outputs <= 4096 else 128
    if count > most or outputs > 65536 or (members == 1 and depth > 4 * outputs):
        return None
    if count <= 16 and outputs <= 2048:
        return fitted(Tiles(16, 16, 512, 6, 16 * gpu.overlaps), gpu)
    tokens = 16
    while tokens < min(count, 64) and parts(count, tokens) * (outputs // 64) > PROCESSORS:
        tokens *= 2
    stages = 6 if parts(count, tokens) * (outputs // 64) <= PROCESSORS else 3
    return fitted(Tiles(tokens, 64, 128, stages, 0), gpu)


def fitted(tiles: Tiles, gpu: Gpu) -> Tiles:
    """Cut the stages, and then the depth, until half-precision tiles fit the device's shared memory."""
    while 2 * tiles.stages * (tiles.tokens + tiles.rows) * tiles.depth > gpu.shared_bytes:
        smaller = {"stages": tiles.stages - 1} if tiles.stages > 3 else {"depth": tiles.depth // 2}
        tiles = tiles._replace(**smaller)
    return tiles


@KERNELS.add(Linear, "products")
def kernel_for(op: Linear, x: View, weight: View, bias: View | None) -> CudaKernel | None:
    if not (x.has_dense_rows and x.shape[1:] == weight.shape[1:] and x.dtype is weight.dtype):
        return None
    if bias and not (bias.is_dense(weight.shape[:1]) and bias.dtype is x.dtype):
        return None
    is_aligned = not (x.shape[1] % 16 or weight.shape[0] % 16) and weight.is_dense(weight.shape)
    return ProductKernel(x.dtype in HALVES and is_aligned)


class ProductKernel(CudaKernel):
    """The product with a weight where it lies."""

    def __init__(self, is_served: bool) -> None:
        self.is_served = is_served
        self.group = "products", is_served

    def launch_group(
        self, tables: DeviceTables, kernels: Sequence[Any], arguments: Sequence[Sequence[Any]]
    ) -> list[torch.Tensor]:
        results = []
        for first in range(0, len(arguments), MEMBERS):
            members, x = arguments[first : first + MEMBERS], arguments[0][0]
            widths = [len(weight) for _, weight, _ in members]
            sizes = len(x), sum(widths), x.shape[1], len(members)
            if tiles := self.is_served and tiles_for(*sizes, tables.gpu):
                results += _multiply_all(members, widths, tiles, tables.gpu)
            else:
                results += [torch.nn.functional.linear(*member) for member in members]
        return results


def _multiply_all(
    members: Sequence[Sequence[Any]], widths: list[int], tiles: Tiles, gpu: Gpu
) -> list[torch.Tensor]:
    """A member that is missing is the first again, with no outputs. A missing bias is not read."""
    x, unused = members[0][0], MEMBERS - len(members)
    results = [x.new_empty((len(x), width)) for width in widths]
    weights = [weight for _, weight, _ in members]
    biases = [weight if bias is None else bias for _, weight, bias in members]
    has_bias = sum((bias is not None) << place for place, (*_, bias) in enumerate(members))
    launch(
        _multiply,
        (parts(len(x), tiles.tokens), sum(parts(width, tiles.rows) for width in widths)),
        *(x, x.stride(0), len(x), x.shape[1], has_bias),
        *(one for some in (weights, biases, results) for one in some + some[:1] * unused),
        *(*widths, *[0] * unused, tiles.tokens, tiles.rows, tiles.depth, tiles.prefetch),
        num_stages=tiles.stages,
        **overlap(gpu),
    )
    return results


# fmt: off


@triton.jit
def member_of(tile, n0, n1, ROWS: tl.constexpr):
    """Find the member that a tile of rows belongs to, and the tile's first row in that."""
    second, third = tl.cdiv(n0, ROWS), tl.cdiv(n0, ROWS) + tl.cdiv(n1, ROWS)
    member = (tile >= second).to(tl.int32) + (tile >= third).to(tl.int32)
    return member, (tile - pick(member, 0, second, third)) * ROWS


@triton.jit(do_not_specialize=["count", "has_bias"])
def _multiply(
    x, x_step, count, depth, has_bias, w0, w1, w2, b0, b1, b2, y0, y1, y2, n0, n1, n2,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):
    """One program takes some tokens, and some rows of one member's weight."""
    let_next_start(OVERLAP)
    member, first = member_of(tl.program_id(1), n0, n1, ROWS)
    width = pick(member, n0, n1, n2)
    weight, rows = pick(member, w0, w1, w2) + first.to(tl.int64) * depth, width - first
    row, k = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    if PREFETCH > 0:
        starts = weight + tl.minimum(row, rows - 1)[:, None] * depth
        lines = starts + tl.minimum(tl.arange(0, PREFETCH) * 64, depth - 1)[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, is_pure=False, pack=1
        )
    has_own = row < tl.where((has_bias >> member) & 1 != 0, rows, 0)
    added = tl.load(pick(member, b0, b1, b2) + first + row, mask=has_own, other=0.0)
    wait(OVERLAP)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, depth, DEPTH):
        at = start + k[None, :]
        w = tl.load(weight + row[:, None] * depth + at, mask=(row < rows)[:, None] & (at < depth), other=0.0)
        some = tl.load(x + token[:, None] * x_step + at, mask=(token < count)[:, None] & (at < depth), other=0.0)
        total = tl.dot(w, tl.trans(some), total)
    out = pick(member, y0, y1, y2) + token[None, :] * width + (first + row)[:, None]
    tl.store(out, total + added.to(tl.float32)[:, None], mask=(token < count)[None, :] & (row < rows)[:, None])
