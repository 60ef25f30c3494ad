"""The CPU kernels against PyTorch, and how they share their work."""

import ctypes
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processors import PROCESSORS
from targets import multiply, multiply_quantised

from hf_cb.backends.cpu import compiler, halves, maths, product
from hf_cb.backends.cpu.attention_decode import attend_parts
from hf_cb.backends.cpu.attention_prefill import attend_panels
from hf_cb.backends.cpu.attention_tables import AttentionForm, AttentionOperands, tables_of
from hf_cb.backends.cpu.language import Pointer, loop
from hf_cb.backends.cpu.program import Program, Stage, float_bits, kernel
from hf_cb.core.window import FULL
from hf_cb.ops.linear import Scaling, library_product
from hf_cb.scheduling.block_table import BlockTable

THREADS = 64


@pytest.mark.parametrize("method", [multiply, library_product])
@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda processor: str(processor.lanes))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products(method, processor, dtype, monkeypatch):
    monkeypatch.setattr(compiler, "PROCESSOR", processor)
    for seed, rows in enumerate([*range(1, 27), 97, 301, 700]):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 3)  # noqa: B023
        depth, width = draw.choice([32, 96, 1056, 37, 1, 13, 16, 515]), draw.randint(1, 70)
        weight = (
            torch.randn(width * depth + 1).to(dtype)[1:].view(width, depth)
        )  # as mapped files lie
        x, bias = torch.randn(1, rows, depth).to(dtype), draw.choice([None, torch.randn(width)])
        ours = method(x, weight, None if bias is None else bias.to(dtype))
        expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
        atol, rtol = (2e-4, 1e-5) if dtype is torch.float32 else (3e-2, 1e-2)
        torch.testing.assert_close(ours.double(), expected, atol=atol, rtol=rtol)


def apply(team, source, target, count, *, name):
    for at in loop(0, count, 16):
        (Pointer(target) + at).store(getattr(maths, name)((Pointer(source) + at).load(16)))


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh"])
def test_functions_over_their_whole_range(name):
    special = torch.tensor([0, -1e30, -torch.inf, torch.nan, 1e-20, *[1e30 * (name != "exp")] * 11])
    x = torch.cat([torch.linspace(-120, 88, 4096), torch.linspace(-1, 1, 4096), special])
    ours = torch.empty_like(x)
    Program([Stage(kernel(apply, name=name), (x.data_ptr(), ours.data_ptr(), len(x)))]).run({})
    torch.testing.assert_close(ours, getattr(x, name)(), atol=1e-37, rtol=2e-6, equal_nan=True)


def narrow(team, source, target, count):
    for at in loop(0, count, 16):
        (Pointer(target, torch.bfloat16) + at).store((Pointer(source) + at).load(16))


def test_bfloat16_is_rounded_as_pytorch_rounds_it():
    torch.manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (8192,), dtype=torch.int32)
    x = torch.cat([bits, bits & -65536 | 0x8000, bits | 0x7FFF8000]).view(torch.float32)
    ours = torch.empty_like(x, dtype=torch.bfloat16)
    Program([Stage(kernel(narrow), (x.data_ptr(), ours.data_ptr(), len(x)))]).run({})
    torch.testing.assert_close(ours, x.bfloat16(), atol=0, rtol=0, equal_nan=True)


def test_weights_are_halved_only_if_no_bit_is_lost():
    weights = [torch.randn(130, 64).bfloat16().float() for _ in range(2)]
    copies = halves.room_for(weights)
    for change in (0, 1):
        weights[0][77, 3] *= 1 + change
        assert halves.refresh(weights, copies) == [True, True]
        assert copies[0].float().equal(weights[0])
    weights[1][129, 63] = torch.nextafter(weights[1][129, 63], torch.tensor(9.0))
    assert halves.refresh(weights, copies) == [True, False]


def results_by_thread(stage, result):
    """How many numbers each of many threads writes, if the others claim all that is left to claim."""
    counts = []
    for thread in range(THREADS):
        result.fill_(torch.nan)
        table = np.array([0, 0, 0, 1 << 30, *stage.arguments], np.int64)
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(stage.kernel)(
            table.ctypes.data, thread, THREADS
        )
        counts.append(int(result.isfinite().sum()))
    return counts


@pytest.mark.parametrize("rows", [1, 32, 512])
def test_each_of_many_threads_has_a_part_of_a_small_product(rows):
    form = product.Form(torch.float32, torch.float32, rows <= product.FEW_ROWS)
    x, weight, out = torch.ones(rows + 4, 576), torch.ones(576, 576), torch.empty(rows, 576)
    arguments = x.data_ptr(), rows, 576, 576, weight.data_ptr(), 0, out.data_ptr(), 0, 0, 0
    stage = Stage(kernel(product.multiply, form=form), arguments)
    counts = results_by_thread(stage, out)
    assert min(counts) > 0 and max(counts) <= out.numel() // THREADS


@pytest.mark.parametrize(("rows", "shared", "own"), [(1, 0, 200), (1, 0, 9000), (32, 600, 1)])
def test_each_of_many_threads_has_a_part_of_attention(rows, shared, own, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: THREADS)
    start = [(0, 0, shared)] if shared else []
    extents = [e for row in range(rows) for e in (*start, (shared + row * own, shared, own))]
    bounds = np.arange(rows + 1)
    block_table = BlockTable(
        FULL, FULL, rows, bounds, bounds * (1 + len(start)), np.array(extents), None
    )
    heads, slots = AttentionForm(torch.float32, 3, 3, 64, 64, False), shared + rows * own
    tables, ones = tables_of(block_table, heads, np.arange(rows), rows), torch.ones(9, slots, 64)
    header, at, body = tables.header(), ones.data_ptr(), attend_panels if shared else attend_parts
    operands = AttentionOperands(
        header.ctypes.data, at, at, slots, at, 576, 64, float_bits(1), 0, 0, 0
    )
    stage = Stage(kernel(body, heads=heads), operands)
    assert min(results_by_thread(stage, torch.from_numpy(tables.partials))) > 0


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda processor: str(processor.lanes))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantised_products(processor, dtype, monkeypatch):
    monkeypatch.setattr(compiler, "PROCESSOR", processor)
    for seed, rows in enumerate([*range(1, 15), 97]):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 3)  # noqa: B023
        groups, size, width = draw.randint(1, 5), draw.choice([32, 96, 8]), draw.randint(1, 70)
        integers, zeros = (
            torch.randint(-128, 128, (width, n), dtype=torch.int8) for n in (groups * size, groups)
        )
        scaling = Scaling((torch.randn(width, groups) / 256).to(dtype), draw.choice([None, zeros]))
        x, bias = torch.randn(rows, groups * size).to(dtype), torch.randn(width).to(dtype)
        expected = F.linear(x.double(), scaling.expand(integers).double(), bias.double())
        ours = multiply_quantised(x, integers, bias, scaling)
        atol, rtol = (2e-4, 1e-5) if dtype is torch.float32 else (5e-2, 1e-2)
        torch.testing.assert_close(ours.double(), expected, atol=atol, rtol=rtol)


def test_a_copy_that_is_not_exact_is_rounded_as_autocast_rounds_it():
    weight = torch.randn(9, 64)
    weight[0, :3] = torch.tensor([torch.nan, torch.inf, 3.4e38])
    (copy,) = halves.room_for([weight])
    for _ in range(2):
        assert halves.refresh([weight], [copy]) == [False]
        torch.testing.assert_close(copy, weight.bfloat16(), atol=0, rtol=0, equal_nan=True)
        weight[5, 40] += 1
