"""The self-check, by which every fast path is compared with plain PyTorch before it is used."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ..cache import Pools
from ..cache.memory import is_out_of_memory
from ..cache.states import StateTable, Transition
from ..core.source import SourceView, Visibility
from ..core.window import FULL, Window
from ..ops.base import Op, run_plainly
from ..ops.pack import Pack
from ..scheduling.block_table import BlockTable

# Of logits, relative to their spread, by whether all floats are wide. A wrong pass is off by 1 or more.
# In half precision, rounding may also choose other experts.
TOLERANCE = {True: 1e-3, False: 0.25}
FEW_TOKENS, SLOTS = 5, 240
# A row alone, two rows behind one piece, a new prompt, and one that goes on from that piece.
_PIECE = (100, 0, 140)
_ROWS = [(0, 0, 40), _PIECE, (40, 140, 1), _PIECE, (41, 140, 9)]
_EXTENTS = [*_ROWS, (50, 0, 25), _PIECE, (75, 140, 20)]
_TOKEN_BOUNDS, _EXTENT_BOUNDS = [0, 1, 2, 3, 28, 48], [0, 1, 3, 5, 6, 8]

_verdicts: dict[Hashable, bool] = {}


def is_close(
    actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype | None = None
) -> bool:
    """Tell whether two tensors agree within the rounding of a dtype, relative to the largest value in each row."""
    if actual.shape != expected.shape:
        return False
    tolerance = 1e-4 if (dtype or expected.dtype).itemsize >= 4 else 4e-2
    actual, expected = (one.float().nan_to_num(0, 0, 0) for one in (actual, expected))
    return bool(((actual - expected).abs() <= tolerance * expected.abs().amax(-1, True)).all())


def logits_agree(logits: torch.Tensor, expected: torch.Tensor, rounding: int) -> bool:
    """Tell whether two passes agree, whose smallest floats have `rounding` bytes.

    Where the expected one is not finite, or bans a token by a huge number, ours need only do the same.
    """
    logits, expected = (t.float().nan_to_num().clamp(-1e4, 1e4) for t in (logits, expected))
    spread = expected[expected.abs() < 1e4].std().nan_to_num().clamp(min=1e-12)
    return bool((logits - expected).square().mean().sqrt() <= TOLERANCE[rounding >= 4] * spread)


def passes(name: str, check: Callable[[], bool]) -> bool:
    """Run the self-check of an accelerator. If it fails, say so: the call goes on, but slower."""
    try:
        problem = None if check() else "its result differs from PyTorch's"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        problem = f"{type(error).__name__}: {str(error)[:200]}"
    if problem:
        warn_of_loss(name, problem)
    return problem is None


def warn_of_loss(name: str, problem: str) -> None:
    notice = f"the accelerator {name!r} is off, and plain PyTorch takes its place: {problem}"
    warnings.warn(notice, stacklevel=2)


def passes_once(topic: Hashable, name: str, check: Callable[[], bool]) -> bool:
    """Do what `passes` does, but only once in a process for each `topic`."""
    if topic not in _verdicts:
        _verdicts[topic] = passes(name, check)
    return _verdicts[topic]


def has_failed(topic: Hashable) -> bool:
    return _verdicts.get(topic) is False


def op_agrees(op: Op, like: Sequence[Any], launch: Callable[..., torch.Tensor]) -> bool:
    """Compare a kernel with the op's plain form, on made-up arguments `like` these: results and state."""
    pairs = []
    with torch.autocast(like[0].device.type, enabled=False):
        filled = Pools() if op.is_tokenwise else _filled_pools(op, like)
        for tokens in (FEW_TOKENS, _TOKEN_BOUNDS[-1]) if op.is_tokenwise else _TOKEN_BOUNDS[-1:]:
            given = op.arranged(*op.dummy_arguments(tokens, *like))
            ours, plain = _mixed_pack(filled), _mixed_pack(filled)
            results = launch(ours, *given), op.run(plain, *given)
            pairs += [results] * op.has_result
            pairs += zip(_tensors_in(ours.pools), _tensors_in(plain.pools), strict=True)
    return all(is_close(*pair, like[0].dtype) for pair in pairs)


def _filled_pools(op: Op, like: Sequence[Any]) -> Pools:
    """Let the plain form fill all slots of keys, and all of recurrent state but the first."""
    pools = Pools()
    pools.sizes[FULL], pools.states.size = SLOTS, len(_TOKEN_BOUNDS) + 2
    bounds, extents = np.array([0, SLOTS]), np.array([[0, 0, SLOTS]])
    table = BlockTable(FULL, FULL, 0, bounds, np.arange(2), extents, None)
    pack, size = Pack(lambda _: table, pools, run_plainly, []), pools.states.size
    pack.state_table = StateTable([Transition(i, i + 1, i, i + 1) for i in range(size - 1)], rows=0)
    tokens = SLOTS if op.result_axis else size - 1
    op.run(pack, *op.arranged(*op.dummy_arguments(tokens, *like)))
    return pools


def _mixed_pack(filled: Pools) -> Pack:
    pools = copy.copy(filled)
    pools.layers, pools.states = copy.deepcopy(filled.layers), copy.copy(filled.states)
    pools.states.layers = copy.deepcopy(filled.states.layers)
    pack = Pack(_mixed_block_table, pools, run_plainly, [])
    transitions = map(Transition, _TOKEN_BOUNDS, _TOKEN_BOUNDS[1:], [1, 2, 2, 0, 2], range(3, 8))
    pack.state_table = StateTable(list(transitions), rows=3)
    return pack


def _mixed_block_table(visibility: Visibility) -> BlockTable:
    table = partial(BlockTable, pool=FULL, token_bounds=np.array(_TOKEN_BOUNDS), rectangle=None)
    if visibility is SourceView.AMONG:
        starts = np.array(_TOKEN_BOUNDS[:-1])
        extents = np.column_stack([starts, 0 * starts, np.diff(_TOKEN_BOUNDS)])
        return table(FULL, decoding=0, extent_bounds=np.arange(6), extents=extents, is_causal=False)
    table = partial(table, decoding=3, extent_bounds=np.array(_EXTENT_BOUNDS))
    if visibility is SourceView.ACROSS:
        return table(FULL, extents=np.array(_EXTENTS), is_causal=False, stores=False)
    return table(FULL if visibility == FULL else Window(150), extents=np.array(_EXTENTS))


def _tensors_in(pools: Pools) -> list[torch.Tensor]:
    keys = [tensor for layer in pools.layers.values() for tensor in (layer.keys, layer.values)]
    return [*keys, *(states.flatten(1) for states in pools.states.layers.values())]
