"""Each Triton kernel against its op's plain form, at odd shapes."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import make_prompts
from passes import as_a_librarys
from targets import started
from test_attention import assert_is_attention

import hf_cb
from hf_cb.backends.base import views_of
from hf_cb.cache import Pools
from hf_cb.cache.states import StateTable, Transition
from hf_cb.decoding import Sampler
from hf_cb.model.checksum import COLUMNS, plain_sums
from hf_cb.ops.base import run_plainly
from hf_cb.ops.experts import ExpertProduct
from hf_cb.ops.linear import Linear, LowRank
from hf_cb.ops.pack import Pack, dummy_pack
from hf_cb.ops.recurrent import Convolution, Scan
from hf_cb.replay.lowering import lower
from hf_cb.replay.recorder import Recorder

pytestmark = [
    pytest.mark.filterwarnings("error:the accelerator"),
    pytest.mark.usefixtures("cuda_target"),
]


@pytest.fixture
def target(cuda_target):
    return started("cuda", zoo.DEVICE)


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def half(seed):
    """The interpreter has no bfloat16."""
    return torch.bfloat16 if seed % 2 and zoo.DEVICE != "cpu" else torch.float16


def noise(*shape, dtype=torch.float32, size=1.0):
    return (torch.randn(shape) * size).to(zoo.DEVICE, dtype)


def assert_close(actual, expected):
    tolerance = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def by_kernel(target, op, pack, *tensors):
    """Unlike `apply`, this has no self-check that could hand the op to PyTorch."""
    tensors = op.arranged(*tensors)
    return target._launch_for(op, tensors)(pack, *tensors)


def in_one_group(target, ops, arguments):
    from hf_cb.backends.cuda.gpu import gpu_of
    from hf_cb.backends.cuda.kernel import DeviceTables

    kernels = [target.kernel(op, views_of(op, own)) for op, own in zip(ops, arguments, strict=True)]
    assert len({kernel.group for kernel in kernels}) == 1
    return kernels[0].launch_group(DeviceTables(None, gpu_of(target.device)), kernels, arguments)


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(24))
def test_attention(seed, target):
    dtype = torch.float32 if seed % 8 == 7 else half(seed)
    dims = (70, 16, 16) if seed == 4 else [None, None, (1, 40, 24), (5, 8, 8)][seed % 4]
    rows = (0, 1, 4) if zoo.DEVICE == "cpu" else (0, 1, 70)
    assert_is_attention(target, seed, dtype, zoo.DEVICE, rows, dims=dims)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dims", [(6, 128, 128), (1, 64, 64), (4, 256, 256), (1, 192, 128), (32, 80, 80), (8, 512, 512)]
)
def test_attention_at_real_sizes_and_long_keys(dims, target):
    assert_is_attention(target, 1, torch.bfloat16, zoo.DEVICE, (9,), longest=2500, dims=dims)


def test_scores_are_summed_in_float32(target):
    assert_is_attention(target, 3, torch.float16, zoo.DEVICE, rows=(2,), longest=40, size=200.0)


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(16))
def test_products_that_share_their_input(seed, target):
    draw, dtype = seeded(seed), half(seed)
    count, depth = draw.choice([1, 3, 17, 70]), draw.choice([16, 144, 528])
    x = noise(count, depth + 16, dtype=dtype, size=depth**-0.5)[:, :depth]
    widths = [draw.choice([16, 48, 208]) for _ in range(1 + seed % 4)]
    arguments = [
        (x, noise(width, depth, dtype=dtype), draw.choice([None, noise(width, dtype=dtype)]))
        for width in widths
    ]
    results = in_one_group(target, [Linear()] * len(widths), arguments)
    for result, own in zip(results, arguments, strict=True):
        assert_close(result, F.linear(*(t if t is None else t.float() for t in own)).to(dtype))


def test_a_weight_that_is_not_aligned(target):
    x, weight = (
        noise(3, 32, dtype=torch.half),
        noise(48 * 32 + 1, dtype=torch.half)[1:].view(48, 32),
    )
    assert_close(by_kernel(target, Linear(), None, x, weight, None), x @ weight.T)


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(16))
def test_lora(seed, target):
    draw = seeded(seed)
    count, depth, rank = draw.choice([1, 19]), draw.choice([24, 300]), draw.choice([3, 16, 40])
    x = noise(count, depth, dtype=draw.choice([half(seed), torch.float32]), size=depth**-0.5)
    choices = owners = None
    if seed % 2:
        choices, owners = (torch.randint(3, n, device=zoo.DEVICE) for n in [(count, 1), (rank,)])
    widths = [draw.choice([7, 130]) for _ in range(1 + seed // 2 % 4)]
    arguments = [(x, choices, noise(rank, depth), noise(width, rank), owners) for width in widths]
    ops = [LowRank(draw.random()) for _ in widths]
    for result, op, own in zip(in_one_group(target, ops, arguments), ops, arguments, strict=True):
        assert_close(result, op.run(None, *own))


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(16))
def test_experts(seed, target):
    draw, dtype = seeded(seed), half(seed)
    tokens, count, choices = [1, 2, 7, 150][seed % 4], draw.choice([2, 5]), draw.choice([1, 2])
    width, depth = draw.choice([9, 70]), draw.choice([24, 150])
    weight = noise(count, width, depth, dtype=dtype, size=depth**-0.5)
    weight = draw.choice([weight, weight.mT.contiguous().mT])
    x = noise(tokens, draw.choice([1, choices]), depth, dtype=dtype)
    index = noise(tokens, count).topk(choices).indices
    given = x, index, weight, draw.choice([None, noise(count, width, dtype=dtype)])
    assert_close(
        by_kernel(target, ExpertProduct(), None, *given), ExpertProduct().run(None, *given)
    )


def test_an_expert_that_does_not_exist_gives_zeros(target):
    index = torch.tensor([[0, 7], [-3, 1], [1 << 40, 0]], device=zoo.DEVICE)
    x, weight = noise(3, 1, 16, dtype=torch.half), noise(2, 16, 16, dtype=torch.half)
    for count in 2, 3:
        result = by_kernel(target, ExpertProduct(), None, x[:count], index[:count], weight, None)
        assert result.any(2).tolist() == [[True, False], [False, True], [False, True]][:count]


def assert_same_results_and_states(target, op, shape, *tensors):
    """Two rows, one of them in place; a prompt; two that go on from it in this pass; and one behind those."""
    moves = [
        (0, 1, 1, 3),
        (1, 2, 8, 8),
        (2, 21, 2, 4),
        (21, 22, 4, 5),
        (22, 24, 4, 6),
        (24, 25, 5, 7),
    ]
    pools = Pools()
    pools.states.size, pools.states.layers[0] = 9, noise(9, *shape)
    packs = [Pack(None, one, run_plainly, []) for one in (pools, copy.deepcopy(pools))]
    for pack in packs:
        pack.state_table = StateTable([Transition(*move) for move in moves], 2)
    assert_close(by_kernel(target, op, packs[0], *tensors), op.run(packs[1], *tensors))
    assert_close(*(pack.pools.states.layers[0] for pack in packs))


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(8))
def test_convolutions(seed, target):
    draw = seeded(seed)
    channels, width = draw.choice([5, 300]), draw.choice([2, 3, 4, 7])
    x = noise(25, channels + 3, dtype=draw.choice([torch.float32, half(seed)]))[:, :channels]
    given = x, noise(width, channels), draw.choice([None, noise(channels)])
    assert_same_results_and_states(target, Convolution(0), (width - 1, channels), *given)


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(12))
def test_scans(seed, target):
    draw = seeded(seed)
    (heads, shared), values = draw.choice([(1, 1), (4, 2)]), draw.choice([3, 20])
    keys = draw.choice([5, 48])
    decays = [(1, 1), (1, 1), (1, keys), (values, 1)][seed % 4]
    query, key = F.normalize(noise(2, 25, shared, keys), dim=-1)
    strength = noise(25, heads).sigmoid() if seed % 4 in (1, 2) else None
    rates = noise(heads, values, keys).sigmoid() if seed % 4 == 3 else None
    given = query, key, noise(25, heads, values), -noise(25, heads, *decays).abs() / 4
    assert_same_results_and_states(target, Scan(0), (heads, values, keys), *given, strength, rates)


def norm(x, weight):
    wide = x.float()
    return (1 + weight) * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
        x.dtype
    )


def rotate(x, weight):
    first, second = x.unflatten(-1, (3, -1)).chunk(2, -1)
    return torch.cat([-second, first], -1).flatten(-2) * weight + x


def rotate_interleaved(x, weight):
    turned = x.clone()
    turned[..., ::2], turned[..., 1::2] = -x[..., 1::2], x[..., ::2]
    return turned * weight + x


def norm_each_head(x, weight):
    return rotate(norm(x.unflatten(-1, (3, -1)), weight.view(3, -1)).flatten(-2), weight)


def gate(x, weight):
    first, second = (x * weight).chunk(2, -1)
    return (
        F.silu(first) * F.gelu(second.clamp(-1, 2), approximate="tanh") + F.softplus(second).tanh()
    )


def write_in_place(x, weight):
    y = x * 2
    y[..., 1:4] = x[..., :3].sigmoid()
    return (y.add_(weight) - y.sum(-1, keepdim=True) / 4096).relu()


@pytest.mark.sample(6)
@pytest.mark.parametrize("width", [6, 78, 1026, 3072])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "step", [norm, rotate, rotate_interleaved, norm_each_head, gate, write_in_place]
)
def test_a_run_of_small_operations_is_one_kernel(step, dtype, width, target):
    held = table, weight = [noise(5, width, dtype=dtype), noise(width, dtype=dtype)]
    recorder, ids = Recorder(held), [3, 1, 4, 0, 2]
    recording = recorder.record(
        lambda: step(F.embedding(recorder.ids, table), weight)[0, recorder.keep]
    )
    lowered = lower(recording, target)
    assert sum(bool(one.fused) for one in lowered.steps) == 1
    result = target.link(lowered, held).run(dummy_pack(run_plainly, []).load(ids, ids, [0, 1, 4]))
    assert_close(result, step(table[[3, 1, 2]], weight))


def random_request(draw, prompt):
    choices = {
        "repetition_penalty": 1.4,
        "presence_penalty": 0.8,
        "frequency_penalty": 0.5,
        "logit_bias": {5: 4.0, 90: -100.0},
        "min_new_tokens": 2,
        "output_logprobs": True,
        "top_logprobs": draw.choice([1, 3]),
    }
    if samples := draw.random() < 0.8:
        choices |= {"temperature": draw.choice([0.3, 2.0]), "top_p": draw.choice([0.05, 0.6, 0.99])}
        choices |= {"min_p": draw.choice([0.01, 0.5])}
    options = {name: value for name, value in choices.items() if draw.random() < 0.4}
    if samples:
        options |= {"top_k": draw.choice([0, 0, 1, 7, 50, 300]), "seed": draw.randrange(99)}
    eos = draw.choice([[2], [2, 5, 6, 7, 8, 9]])
    return hf_cb.Request(prompt, do_sample=samples, eos_token_id=eos, max_new_tokens=9, **options)


def drawn(target, model, requests, logits):
    """Each job after a burst on these `[steps, rows, tokens]` logits, and the sampler."""
    generator = hf_cb.ContinuousBatchGenerator(model)
    jobs = [generator._accept(request, strict=True) for request in requests]
    sampler = Sampler(jobs, len(logits), target)
    for step in logits.clone():
        ids = sampler.draw(step)
        assert ((ids >= 0) & (ids < logits.shape[2])).all()
    sampler.send()
    sampler.read(set(jobs), 0, None)
    return jobs, sampler


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(30))
def test_the_sampler_draws_what_the_stages_draw(seed, target, model, monkeypatch):
    """Coarse logits have many ties, also at the edge of top-p, where stock's sort takes any order."""
    monkeypatch.setattr(torch, "sort", as_a_librarys(lambda x, **k: x.sort(stable=True, **k)))
    draw = seeded(seed)
    requests = [random_request(draw, prompt) for prompt in make_prompts(9, 1, 30, 4, 2)]
    logits = noise(3, len(requests), [128, 1001, 5000][seed % 3], size=draw.choice([1.0, 4.0]))
    logits = (logits.round() if seed % 2 else logits).to(draw.choice([torch.float32, half(seed)]))
    logits[..., 20:40] = -torch.inf
    logits[0, :, 2] += 9
    ours, sampler = drawn(target, model, requests, logits)
    plain, _ = drawn(started("portable", zoo.DEVICE), model, requests, logits)
    assert sampler._kernel and [job.tokens for job in ours] == [job.tokens for job in plain]
    for one, other in zip(ours, plain, strict=True):
        assert one.details.logprobs == pytest.approx(other.details.logprobs, abs=1e-4)
        for (_, values), (_, expected) in zip(one.details.tops, other.details.tops, strict=True):
            assert values == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, "all banned"])
def test_the_sampler_fails_a_row_whose_scores_are_not_finite(bad, target, model):
    options = [{}, {"top_k": 0}, {"top_p": 0.5}, {"do_sample": False}, {}]
    requests = [hf_cb.Request([5], **{"do_sample": True, "seed": 1} | one) for one in options]
    logits = noise(2, 5, 700)
    logits[1, :4, slice(None) if bad == "all banned" else 300] = (
        -torch.inf if bad == "all banned" else bad
    )
    ours, sampler = drawn(target, model, requests, logits)
    plain, _ = drawn(started("portable", zoo.DEVICE), model, requests, logits)
    assert sampler._kernel and [bool(job.error) for job in ours] == [True] * 3 + [False] * 2
    assert [job.tokens for job in ours] == [job.tokens for job in plain]


@pytest.mark.parametrize("seed", range(3))
def test_the_checksum_has_pytorchs_sums(seed, monkeypatch):
    from hf_cb.backends.cuda import checksum

    monkeypatch.setattr(checksum, "ROWS", 5)  # so that programs share a tensor
    draw, row = seeded(seed), 8 * COLUMNS
    sizes = [
        1,
        8,
        row - 1,
        row,
        5 * row,
        5 * row + 8,
        *(draw.randrange(12 * row) + 1 for _ in "abc"),
    ]
    tensors = [torch.randint(256, (size + 3,), dtype=torch.uint8).to(zoo.DEVICE) for size in sizes]
    tensors = [one[start : start - 3 or None] for one in tensors for start in (0, 3)]
    tensors += [noise(90, 70).T, noise(64, 300, dtype=torch.float16)]
    assert checksum.checked_sums(tensors).equal(torch.cat(list(plain_sums(tensors))))
