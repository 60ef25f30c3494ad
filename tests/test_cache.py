"""TrimmableStaticCache on its own."""

import random

import pytest
import torch
from helpers import make_prompts, pad, shared_model, tensor

from hf_cb import TrimmableStaticCache

pytestmark = pytest.mark.core


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "lfm2", "falcon_h1", "deepseek_v3"])
@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}])
def test_in_stock_generate(kind, mode):
    model, batch = shared_model(kind), pad(make_prompts(11, 4)) | {"max_new_tokens": 8} | mode
    expected = model.generate(**batch)
    assert model.generate(**batch, past_key_values=TrimmableStaticCache(model.config, 19)).equal(
        expected
    )
    output = model.generate(
        **batch, cache_implementation="trimmable_static", return_dict_in_generate=True
    )
    assert output.sequences.equal(expected)
    assert any(isinstance(value, TrimmableStaticCache) for value in output.values())


def test_in_speculative_decoding(model):
    batch = pad([[5, 6, 7, 8] * 3]) | {"max_new_tokens": 20}
    expected, cache = model.generate(**batch), TrimmableStaticCache(model.config, 32)
    assert model.generate(
        **batch, prompt_lookup_num_tokens=4, cache_implementation="trimmable_static"
    ).equal(expected)
    assert model.generate(
        **batch, assistant_model=shared_model("llama", 1), past_key_values=cache
    ).equal(expected)


@torch.no_grad()
def test_trimming_padding_changes_no_logit(model):
    (prompt,) = make_prompts(6)
    cache, mask = TrimmableStaticCache(model.config, 10), tensor([[0] * 4 + [1] * 6])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    model(
        tensor([[0] * 4 + prompt]),
        attention_mask=mask,
        position_ids=positions,
        past_key_values=cache,
    )
    assert cache.trim_left(4) == 0 and cache.get_seq_length() == 6
    logits = model(tensor([[9]]), position_ids=tensor([[6]]), past_key_values=cache).logits
    torch.testing.assert_close(
        logits[0, -1], model(tensor([[*prompt, 9]])).logits[0, -1], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("seed", range(5))
def test_random_updates_and_trims_match_a_plain_tensor(model, seed):
    draw, cache = random.Random(seed), TrimmableStaticCache(model.config, 12)
    expected, moves = torch.zeros(3, 2, 0, 4), []
    for _ in range(60):
        new = torch.randn(3, 2, draw.randint(0, 12 - expected.shape[2]), 4)
        expected = torch.cat([expected, new], dim=2)
        keys, values = cache.update(new, -new[..., :3], 0)
        assert keys.equal(expected) and values.equal(-expected[..., :3])
        columns = draw.randint(0, expected.shape[2])
        moves.append(cache.trim_left(columns))
        expected = expected[:, :, columns:]
    assert any(moves) and moves.count(0) > 30


def test_errors(model):
    cache, states = TrimmableStaticCache(model.config, 4), torch.zeros(1, 2, 3, 4)
    cache.update(states, states, 0)
    with pytest.raises(ValueError, match="max_cache_len=4"):
        cache.update(states, states, 0)
    for columns in (-1, 4):
        with pytest.raises(ValueError, match="holds 3"):
            cache.trim_left(columns)
    with pytest.raises(ValueError, match="max_cache_len"):
        TrimmableStaticCache(model.config, 0)
    cache.reset()
    assert cache.get_seq_length() == 0 and not hasattr(cache, "dtype")
