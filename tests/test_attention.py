"""Every back end against the definition of attention, on random tables."""

import random

import numpy as np
import pytest
import torch
import zoo
from helpers import assert_as_alone, make_prompts
from processors import PROCESSORS
from targets import attend, started

from hf_cb.backends.cpu import compiler
from hf_cb.core.window import FULL, Window
from hf_cb.ops.plain import attention as portable
from hf_cb.ops.plain import lean, tiles
from hf_cb.ops.plain.attention_call import AttentionCall
from hf_cb.scheduling import sizing
from hf_cb.scheduling.block_table import BlockTable
from hf_cb.scheduling.slots import Extent, clipped


def random_reach(draw, rows, longest):
    """Rows and prompts behind nested pieces. Returns it and the number of slots that it uses."""
    window = draw.choice([FULL, FULL, Window(draw.randint(1, longest)), Window(9, chunked=True)])
    used = 0

    def extended(extents, size):
        nonlocal used
        used += size + draw.randint(0, 3)
        return [*extents, Extent(used - size, sum(extent.size for extent in extents), size)]

    starts = [[]]
    for _ in range(3):
        starts.append(extended(draw.choice(starts), draw.choice([1, 18, longest])))
    counts = [1] * rows + [draw.choice([1, 7, longest]) for _ in range(draw.randint(not rows, 4))]
    extents, bounds = [], [0]
    for index, count in enumerate(counts):
        own = extended(draw.choice(starts), draw.randint(1, 40) if index < rows else count)
        end = own[-1].position + own[-1].size
        extents += clipped(own, window.first_seen(end - count), end)
        bounds.append(len(extents))
    return BlockTable(
        window, window, rows, np.cumsum([0, *counts]), np.array(bounds), np.array(extents), None
    ), used


def definition(call, keys, values, block_table):
    group, outputs = call.query.shape[1] // len(keys), []
    for segment, count in enumerate(block_table.counts):
        extents = block_table.extents[
            block_table.extent_bounds[segment] : block_table.extent_bounds[segment + 1]
        ].tolist()
        slots = [slot + i for slot, _, size in extents for i in range(size)]
        positions = torch.arange(len(slots)) + extents[0][1]
        tokens = slice(block_table.token_bounds[segment], block_table.token_bounds[segment + 1])
        for buffer, new in (keys, call.key), (values, call.value):
            buffer[:, slots[-count:]] = new[0, :, tokens]
        seen = [
            buffer[:, slots].double().repeat_interleave(group, 0).cpu() for buffer in (keys, values)
        ]
        scores = call.query[0, :, tokens].double().cpu() @ seen[0].mT * call.scale
        if call.softcap:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        first = torch.tensor(
            [block_table.window.first_seen(p) for p in positions[-count:].tolist()]
        )
        scores[
            :, (positions < first[:, None]) | (positions > positions[-count:, None])
        ] = -torch.inf
        if call.sinks is not None:
            scores = torch.cat(
                [scores, call.sinks.double().cpu()[:, None, None].expand(-1, count, 1)], -1
            )
        outputs.append((scores.softmax(-1)[..., : len(slots)] @ seen[1]).transpose(0, 1))
    return torch.cat(outputs)[None]


def assert_is_attention(
    backend, seed, dtype, device, rows=(0, 1, 5, 70), longest=150, size=1.0, dims=None
):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    block_table, slots = random_reach(draw, draw.choice(rows), longest)
    heads, (group, key_dim, value_dim) = (
        draw.randint(1, 2),
        dims or draw.choice([(2, 16, 16), (3, 24, 8)]),
    )

    def sample(*shape, size=1.0):
        return (torch.randn(shape) * size).to(device, dtype)

    new = [(heads * group, key_dim, size), (heads, key_dim, size), (heads, value_dim, 1.0)]
    new = [
        sample(1, len(block_table.positions), h, dim, size=scale).transpose(1, 2)
        for h, dim, scale in new
    ]
    softcap, sinks = (
        draw.choice([None, None, 2.0]),
        draw.choice([None, None, sample(heads * group)]),
    )
    call = AttentionCall(*new, key_dim**-0.5 / size**2, softcap, sinks)
    cache = [sample(heads, slots, key_dim, size=size), sample(heads, slots, value_dim)]
    unseen = np.setdiff1d(np.arange(slots), block_table.slots)
    for buffer in cache:
        buffer[:, unseen] = torch.nan
    expected_cache = [buffer.clone() for buffer in cache]
    expected = definition(call, *expected_cache, block_table)

    output = attend(backend, call, *cache, block_table)
    assert output.dtype is dtype and output.is_contiguous()
    tolerance = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    torch.testing.assert_close(output.double().cpu(), expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(cache, expected_cache, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(40))
def test_portable(seed, monkeypatch):
    if seed % 2:  # what only a large pass would reach
        monkeypatch.setattr(lean, "MAX_GATHERED", 0)
        monkeypatch.setattr(portable, "MIN_KEYS_SAVED", 0)
        for name, value in {"BATCH_COST": 0, "MAX_GATHERED": 20_000, "MAX_SCORES": 20_000}.items():
            monkeypatch.setattr(tiles, name, value)
    assert_is_attention(started("portable"), seed, torch.float32, zoo.DEVICE, longest=300)


@pytest.mark.parametrize("seed", range(16))
def test_portable_sums_scores_in_float32(seed, monkeypatch):
    monkeypatch.setattr(portable, "MIN_KEYS_SAVED", 0)
    with torch.autocast(zoo.DEVICE, torch.float16, enabled=seed % 2 == 1):
        assert_is_attention(
            started("portable"), seed, torch.float16, zoo.DEVICE, longest=300, size=200.0
        )


@pytest.mark.sample(10)
@pytest.mark.parametrize("seed", range(30))
def test_cpu(seed, monkeypatch):
    backend = started()
    monkeypatch.setattr(torch, "get_num_threads", lambda: [1, 2, 3, 7][seed % 4])
    monkeypatch.setattr(compiler, "PROCESSOR", PROCESSORS[seed // 10 % len(PROCESSORS)])
    dims = (2, 16, 16) if seed % 3 == 0 else None
    assert_is_attention(
        backend, seed, torch.float32 if seed % 3 else torch.bfloat16, "cpu", longest=300, dims=dims
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_chunk_behind_a_long_past_has_no_mask(seed, monkeypatch):
    monkeypatch.setattr(tiles, "MAX_MASK", 20)
    monkeypatch.setattr(portable, "MAX_SCORES", 4000)
    assert_is_attention(
        started("portable"), seed, torch.float32, zoo.DEVICE, rows=(0, 1), longest=300
    )
    extents = np.array([[0, 0, 9000]])
    table = BlockTable(FULL, FULL, 0, np.array([0, 500]), np.array([0, 1]), extents, None)
    shape = tiles.Shape(2, 2, 16, torch.float32, torch.device("cpu"), False)
    (batch,) = tiles.tiling(tiles.key_sets_of(table, 0, 1, shape.device), shape).batches
    assert batch.mask is None and len(batch.queries) == 500


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_one_long_row_is_gathered_alone(kind, monkeypatch):
    monkeypatch.setattr(lean, "MAX_GATHERED", 0)
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    monkeypatch.setattr(sizing, "MAX_COLUMNS", 24)
    gathered, some_rows = [], portable.some_rows
    monkeypatch.setattr(
        portable,
        "some_rows",
        lambda rows, chosen: gathered.append(len(chosen)) or some_rows(rows, chosen),
    )
    assert_as_alone(
        zoo.tiny_model(kind),
        make_prompts(90, *range(2, 9)),
        6,
        8,
        eos_token_id=None,
        ours={"drafts": False},
    )
    assert set(gathered) == {1}
