# mypy: allow-untyped-defs
"""Convolutions and linear recurrences, for rows and prompts alike.

A *move* takes a segment from the state in one slot to that in another. One program goes through one
*run* of moves, in order. Moves that go on from others of their pass wait for a second launch.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ...cache.states import StateTable
from ...ops.base import CannotReplay
from ...ops.recurrent import Convolution, Scan
from .kernel import HALVES, KERNELS, CudaKernel, DeviceTables, HostTables, address_of
from .launches import launch, let_next_start, overlap, parts, pointer_at, power_of_two, wait

MOVES, RUNS = "moves", ("first runs", "later runs")
CHANNELS = 256  # of a convolution, in one program
VALUES = 16  # of a head's state, likewise
MAX_KEYS = 512  # of a head's state, which must fit in registers


def _add_moves(tables: HostTables) -> None:
    pack, sizes = tables.pack, tables.sizes
    moves, runs = _in_runs(pack.state_table)
    if moves[:, 1].max() != tables.count or moves[:, 2:].max() >= pack.pools.states.size:
        raise CannotReplay("the pass does not fit its pool of states")
    steps = moves[None].repeat(len(pack.positions), axis=0)
    steps[1:, :, 2] = moves[:, 3]  # in a burst, a row stays in the slot that it has reached
    tables.add_for_tokens(MOVES, steps)
    for name, bounds in zip(RUNS, runs, strict=True):
        tables.add(name, np.column_stack([bounds[:-1], bounds[1:]]), sizes.wanted)


def _in_runs(table: StateTable) -> tuple[np.ndarray, list[np.ndarray]]:
    """Order the moves, and return them with the bounds of the runs of each launch."""
    moves = table.numbers
    if not (is_later := np.isin(moves[:, 2], moves[:, 3])).any():
        return moves, [np.arange(len(moves) + 1), np.zeros(1, np.int64)]
    run_of: dict[int, int] = {}  # by the slot that a later move has reached
    for index, (_, _, source, target) in enumerate(moves[is_later].tolist()):
        run_of[target] = run_of.get(source, index)
    runs, first = np.array(list(run_of.values())), moves[~is_later]
    order = runs.argsort(kind="stable")
    bounds = np.append(np.unique(runs[order], return_index=True)[1], len(runs)) + len(first)
    return np.concatenate([first, moves[is_later][order]]), [np.arange(len(first) + 1), bounds]


class RecurrentKernel(CudaKernel):
    """The launches of one recurrent op, which find its pool of states through the pass's tables."""

    def __init__(self, layer: int, shape: tuple[int, ...]) -> None:
        self.layer, self.shape = layer, shape

    def bind(self, tables: HostTables) -> None:
        if MOVES not in tables.stepped:
            _add_moves(tables)
        states = tables.pack.pools.states.layer(
            self.layer, self.shape, torch.float32, tables.device
        )
        tables.fixed["states", self.layer] = np.array([address_of(states), 0])

    def _launch_runs(
        self, tables: DeviceTables, kernel: Any, programs: int, *arguments: Any, warps: int
    ) -> None:
        for runs in (tables[name] for name in RUNS if len(tables[name])):
            given = tables["states", self.layer], tables[MOVES], runs, programs, *arguments
            launch(kernel, (len(runs) * programs,), *given, num_warps=warps, **overlap(tables.gpu))

    @staticmethod
    def _result(tables: DeviceTables, like: torch.Tensor) -> torch.Tensor:
        """No move covers the padding, which must stay finite."""
        return like.new_zeros(like.shape) if tables.sizes.is_padded else like.new_empty(like.shape)


@KERNELS.add(Convolution)
def convolution_kernel_for(op: Convolution, *views: Any) -> CudaKernel | None:
    if not (op.is_regular(*views) and views[0].dtype in (*HALVES, torch.float32)):
        return None
    width, channels = views[1].shape
    return ConvolutionKernel(op.layer, (width - 1, channels))


class ConvolutionKernel(RecurrentKernel):
    def launch(self, tables: DeviceTables, *tensors: Any) -> torch.Tensor:
        x, taps, bias = tensors
        out, (width, channels) = self._result(tables, x), taps.shape
        at_once = 16 if tables.sizes.has_prompts else 1
        sizes = channels, width, power_of_two(width), at_once, CHANNELS
        given = x, x.stride(0), taps, bias, out, *sizes
        self._launch_runs(tables, _convolve, parts(channels, CHANNELS), *given, warps=2)
        return out


@KERNELS.add(Scan)
def scan_kernel_for(op: Scan, *views: Any) -> CudaKernel | None:
    if not op.is_regular(*views) or (keys := views[1].shape[2]) > MAX_KEYS:
        return None
    return ScanKernel(op.layer, (*views[2].shape[1:], keys))


class ScanKernel(RecurrentKernel):
    def launch(self, tables: DeviceTables, *tensors: Any) -> torch.Tensor:
        _, key, value, decay, *_ = tensors
        out, (heads, values, keys) = self._result(tables, value), self.shape
        at_once = min(VALUES, power_of_two(values))
        sizes = heads, key.shape[1], values, keys, *decay.shape[2:], at_once, power_of_two(keys)
        programs, warps = heads * parts(values, at_once), 1 if keys <= 128 else 4
        self._launch_runs(tables, _scan, programs, *tensors, out, *sizes, warps=warps)
        return out


# fmt: off


@triton.jit
def _run_of(runs, programs):
    run = runs + tl.program_id(0) // programs * 2
    return tl.load(run).to(tl.int32), tl.load(run + 1).to(tl.int32), tl.program_id(0) % programs


@triton.jit
def _inputs(x, step, state, token, first, last, channel, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """Those before the segment's first token are its state."""
    is_in = channel < CHANNELS
    new = tl.load(x + token * step + channel, mask=(token >= first) & (token < last) & is_in, other=0.0)
    old = tl.load(state + (token - first + WIDTH - 1) * CHANNELS + channel, mask=(token < first) & is_in, other=0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=["programs"])
def _convolve(
    place, moves, runs, programs, x, step, taps, bias, out, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr, AT_ONCE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):
    let_next_start(OVERLAP)
    begin, end, part = _run_of(runs, programs)
    states, channel = pointer_at(place, tl.float32), part * TILE + tl.arange(0, TILE)[None, :]
    wait(OVERLAP)
    for number in range(begin, end):
        move = moves + number * 4
        first, last = tl.load(move), tl.load(move + 1)
        source = states + tl.load(move + 2) * ((WIDTH - 1) * CHANNELS)
        for start in range(first, last, AT_ONCE):
            token, total = start + tl.arange(0, AT_ONCE)[:, None].to(tl.int64), tl.zeros((AT_ONCE, TILE), tl.float32)
            if bias is not None:
                total += tl.load(bias + channel, mask=channel < CHANNELS, other=0.0)
            for tap in tl.static_range(WIDTH):
                weight = tl.load(taps + tap * CHANNELS + channel, mask=channel < CHANNELS, other=0.0)
                earlier = token - (WIDTH - 1) + tap
                total += weight * _inputs(x, step, source, earlier, first, last, channel, CHANNELS, WIDTH)
            tl.store(out + token * CHANNELS + channel, total, mask=(token < last) & (channel < CHANNELS))
        row = tl.arange(0, WIDTH_TILE)[:, None]
        state = _inputs(x, step, source, last - (WIDTH - 1) + row, first, last, channel, CHANNELS, WIDTH)
        tl.debug_barrier()  # the two slots may be one
        target = states + tl.load(move + 3) * ((WIDTH - 1) * CHANNELS)
        tl.store(target + row * CHANNELS + channel, state, mask=(row < WIDTH - 1) & (channel < CHANNELS))
        tl.debug_barrier()  # the next move may read it


@triton.jit(do_not_specialize=["programs"])
def _scan(
    place, moves, runs, programs, query, key, value, decay, strength, rates, out,
    HEADS: tl.constexpr, SHARED: tl.constexpr, VALUES: tl.constexpr, KEYS: tl.constexpr,
    VALUE_DECAYS: tl.constexpr, KEY_DECAYS: tl.constexpr, AT_ONCE: tl.constexpr, KEY_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program keeps some values' share of one head's state in registers, and goes through the tokens in turn."""
    let_next_start(OVERLAP)
    begin, end, part = _run_of(runs, programs)
    states, head = pointer_at(place, tl.float32), part // (programs // HEADS)
    k, v = tl.arange(0, KEY_TILE), part % (programs // HEADS) * AT_ONCE + tl.arange(0, AT_ONCE)
    within, is_in = (head * VALUES + v[:, None]) * KEYS + k[None, :], (v < VALUES)[:, None] & (k < KEYS)[None, :]
    wait(OVERLAP)
    if rates is not None:
        own_rates = tl.load(rates + within, mask=is_in, other=0.0)
    for number in range(begin, end):
        move = moves + number * 4
        state = tl.load(states + tl.load(move + 2) * (HEADS * VALUES * KEYS) + within, mask=is_in, other=0.0)
        for token in range(tl.load(move), tl.load(move + 1)):
            at, shared = token * HEADS + head, (token * SHARED + head // (HEADS // SHARED)) * KEYS + k
            own_key = tl.load(key + shared, mask=k < KEYS, other=0.0)[None, :]
            own_query = tl.load(query + shared, mask=k < KEYS, other=0.0)[None, :]
            new = tl.load(value + at * VALUES + v, mask=v < VALUES, other=0.0)
            if VALUE_DECAYS > 1:
                fading = tl.load(decay + at * VALUES + v, mask=v < VALUES, other=0.0)[:, None]
            elif KEY_DECAYS > 1:
                fading = tl.load(decay + at * KEYS + k, mask=k < KEYS, other=0.0)[None, :]
            else:
                fading = tl.load(decay + at)
            if rates is not None:
                state *= tl.exp(fading * own_rates)
            else:
                state *= tl.exp(fading)
            if strength is not None:
                new = tl.load(strength + at) * (new - tl.sum(state * own_key, 1))
            state += new[:, None] * own_key
            tl.store(out + at * VALUES + v, tl.sum(state * own_query, 1), mask=v < VALUES)
        tl.store(states + tl.load(move + 3) * (HEADS * VALUES * KEYS) + within, state, mask=is_in)
        tl.debug_barrier()  # the next move may read it
