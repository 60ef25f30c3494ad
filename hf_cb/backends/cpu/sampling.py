"""The kernel for the one part of drawing a token that reads every score."""

from __future__ import annotations

from functools import cache

import torch

from .compiler import Processor, processor
from .language import Pointer, Value, Variable, floats, loop, maximum
from .maths import exp, fold
from .program import Late, Program, Stage, Team, kernel


def log_sums(blocks: torch.Tensor) -> torch.Tensor:
    """Compute `logsumexp` in float32 over the last axis, which is a multiple of a register."""
    blocks, parts = blocks.contiguous(), blocks.new_empty((*blocks.shape[:-1], 2))
    arguments = blocks.data_ptr(), parts.numel() // 2, blocks.shape[-1], parts.data_ptr()
    _program(processor()).run(dict(enumerate(arguments)))
    return parts[..., 1].log().add_(parts[..., 0])


@cache
def _program(_: Processor) -> Program:
    return Program([Stage(kernel(_best_and_sum), list(map(Late, range(4))))])


def _best_and_sum(team: Team, scores: Value, blocks: Value, size: Value, out: Value) -> None:
    lanes = processor().lanes
    for block, _ in team.share(blocks, turns=1):
        own = Pointer(scores) + block * size
        best = Variable(floats(torch.finfo(torch.float32).min, lanes))
        sums = Variable(floats(0, lanes))
        for at in loop(0, size, lanes):
            best.set(maximum(best, (own + at).load(lanes)))
        peak = fold(best, 1, maximum)
        for at in loop(0, size, lanes):
            sums.set(sums + exp((own + at).load(lanes) - peak))
        (Pointer(out) + 2 * block).store(peak.pick([0, 1], fold(sums)))
