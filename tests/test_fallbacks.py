"""Whatever stock runs, the flag runs."""

import contextlib
import time
import warnings

import pytest
import torch
import zoo
from helpers import alone, completions, continuous, make_prompts, pad, shared_model, teacher_forced
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    EosTokenCriteria,
    GenerationConfig,
    MaxLengthCriteria,
    MaxTimeCriteria,
    StopStringCriteria,
)

import hf_cb
from hf_cb.core.fallback import Fallback
from hf_cb.engine import Engine

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:strategy=")]
PROMPTS = make_prompts(9, 3, 6, 4)
EOS = list(range(3, 16))


@contextlib.contextmanager
def one_warning(words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [one for one in caught if "hf_cb" in one.filename and one.category is UserWarning]
    (notice,) = [str(one.message) for one in ours]
    assert words in notice


class Tape:
    """A streamer."""

    def __init__(self):
        self.seen = []

    def put(self, ids):
        self.seen.append(ids.tolist())

    def end(self):
        self.seen.append("end")


def filled_cache(model):
    cache, batch = DynamicCache(config=model.config), pad(PROMPTS)
    with torch.no_grad():
        model(**{name: value[:, :7] for name, value in batch.items()}, past_key_values=cache)
    return cache


def with_a_hole():
    mask = pad(PROMPTS)["attention_mask"]
    mask[0, 4] = 0
    return mask


def own_loop(model, input_ids, logits_processor, stopping_criteria, generation_config, shift, **_):
    return input_ids + shift


STOCKS_BEAMS = {"num_beams": 2, "max_time": 600.0}  # ours take no time limit
CALLS = {
    "num_beams": lambda _: STOCKS_BEAMS | {"num_beams": 3, "num_return_sequences": 2},
    "output_attentions": lambda _: {"output_attentions": True},
    "output_hidden_states": lambda _: {
        "output_hidden_states": [1],
        "return_dict_in_generate": True,
    },
    "assistant_model": lambda _: pad(PROMPTS[:1]) | {"assistant_model": shared_model("gpt2")},
    "past_key_values": lambda model: {"past_key_values": filled_cache(model)},
    "attention_mask": lambda _: {"attention_mask": with_a_hole()},
    "position_ids": lambda _: {"position_ids": 2 * torch.arange(9, device=zoo.DEVICE).repeat(4, 1)},
    "streamer": lambda _: {"streamer": Tape()},
    "cache_config": lambda _: {"cache_config": {"nbits": 4}},
    "inputs_embeds": lambda model: {
        "inputs_embeds": model.get_input_embeddings()(pad(PROMPTS)["input_ids"]).detach(),
        "input_ids": pad(PROMPTS)["input_ids"][:, -2:],
    },
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("size", [None, 2])
def test_as_stock_with_one_warning(model, name, size):
    def arguments():
        common = {"max_new_tokens": 6, "eos_token_id": EOS, "return_dict_in_generate": True}
        return pad(PROMPTS) | common | CALLS[name](model)

    theirs, ours = arguments(), arguments()
    stock = model.generate(**theirs)
    with one_warning(name):
        output = model.generate(**ours, strategy="continuous", max_batch_size=size)
    assert isinstance(output, type(stock)) and name in output.stats.fallback_reason
    for field in stock.keys() - {"cache", "past_key_values"}:
        torch.testing.assert_close(output[field], stock[field], atol=0, rtol=0)
    assert size or stock.keys() <= output.keys()
    assert vars(ours.get("streamer", Tape())) == vars(theirs.get("streamer", Tape()))
    for row, reason in zip(completions(output), output.finish_reasons, strict=True):
        assert not set(row[:-1]) & set(EOS)
        assert reason == ("eos" if row[-1] in EOS else "length") and (
            row[-1] in EOS or len(row) == 6
        )
    with pytest.raises(ValueError, match=f"allow_fallback=False.*{name}"):
        model.generate(**arguments(), strategy="continuous", allow_fallback=False)


def test_a_start_token_that_is_the_pad_token(model):
    options = {"bos_token_id": zoo.PAD, "max_new_tokens": 3}
    with one_warning("only the pad token"):
        assert model.generate(**options, strategy="continuous").equal(model.generate(**options))


def with_recording_head():
    """A hook would keep the batch whole."""

    class Head(torch.nn.Linear):
        def forward(self, states):
            shapes.append(states.shape)
            return super().forward(states)

    model, shapes = zoo.tiny_model("llama"), []
    model.lm_head.__class__ = Head
    return model, shapes


def test_a_call_for_stock_makes_only_stocks_passes():
    model, shapes = with_recording_head()
    continuous(model, PROMPTS, max_new_tokens=3, **STOCKS_BEAMS, max_batch_size=None)
    assert shapes == [(8, 1, zoo.HIDDEN)] * 3


def test_a_decoding_function_with_arguments_of_its_own(model):
    batch = pad(PROMPTS) | {"custom_generate": own_loop, "shift": 1}
    with one_warning("custom_generate"):
        assert model.generate(**batch, strategy="continuous").equal(batch["input_ids"] + 1)


def test_a_checkpoint_that_names_the_strategy(saved_model, tokenizer, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(saved_model).to(zoo.DEVICE)
    stock.save_pretrained(tmp_path)
    GenerationConfig(
        **stock.generation_config.to_diff_dict(), strategy="continuous"
    ).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).to(zoo.DEVICE)
    one = pad([tokenizer.encode("one a")])
    # With the last two, stock calls `generate` again.
    for options in (
        pad(PROMPTS) | STOCKS_BEAMS,
        one | {"assistant_model": model},
        one | {"token_healing": True, "tokenizer": tokenizer},
    ):
        with one_warning("stock generate"):
            output = model.generate(**options, max_new_tokens=5)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "strategy")
            assert output.equal(model.generate(**options, max_new_tokens=5, strategy=None))


@pytest.mark.parametrize("default", [None, False, 3])
def test_a_field_of_a_newer_transformers(monkeypatch, default):
    def with_new_field(self, **given):
        self.novelty = given.pop("novelty", default)
        initialize(self, **given)

    initialize = GenerationConfig.__init__
    monkeypatch.setattr(GenerationConfig, "__init__", with_new_field)
    model = zoo.tiny_model("llama")
    assert continuous(model, PROMPTS, max_new_tokens=3).stats.fallback_reason is None
    with one_warning("novelty"):
        output = continuous(model, PROMPTS, max_new_tokens=3, novelty=4)
    assert output.stats.runner == "stock" and completions(output) == alone(model, PROMPTS, 3)


@pytest.mark.parametrize(("kind", "side"), [("llama", "right"), ("bart", "left"), ("rwkv", "left")])
def test_padding_that_would_change_the_answer_is_taken_off(kind, side):
    model, prompts = shared_model(kind), [*PROMPTS, *make_prompts(3, seed=1)]
    cause = {"cache_config": {}} if kind == "rwkv" else STOCKS_BEAMS
    batch = pad(prompts, side) | {"max_length": 14} | cause
    with one_warning("each width"):
        output = model.generate(**batch, strategy="continuous")
    assert output[:, :9].equal(batch["input_ids"]) and not output.equal(model.generate(**batch))
    assert output[:, 9:].tolist() == alone(model, prompts, 5, **cause)


def test_callbacks_on_a_model_that_runs_one_prompt_at_a_time():
    model = shared_model("rwkv")
    options = {"logits_processor": [lambda ids, scores: scores.roll(1, 0)], "max_new_tokens": 3}
    with one_warning("logits_processor"):
        output = continuous(model, PROMPTS, **options)
    assert output.sequences.equal(model.generate(**pad(PROMPTS), **options))


@pytest.mark.parametrize("more", [{"output_attentions": True}, {"cache_config": {}}])
def test_our_options_in_stocks_loop(model, tokenizer, more):
    options = {"do_sample": True, "temperature": 0.7, "seed": 5, "num_return_sequences": 2}
    options |= {"max_new_tokens": [2, 7, 3, 6], "output_logprobs": True, "eos_token_id": EOS}
    options |= {"stop_strings": ["a", "b"], "tokenizer": tokenizer}
    options |= {"output_scores": "output_attentions" in more}
    output, refilled = (continuous(model, PROMPTS, **options, **m) for m in (more, {}))
    assert output.stats.runner == "stock" and output.sequences.equal(refilled.sequences)
    assert (output.lengths, output.finish_reasons) == (refilled.lengths, refilled.finish_reasons)
    assert set(output.finish_reasons) == {"eos", "stop", "length"}
    torch.testing.assert_close(output.logprobs, refilled.logprobs, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        *((o.scores or [0])[0] for o in (output, refilled)), atol=1e-4, rtol=0
    )
    expected = teacher_forced(model, PROMPTS[1], completions(output)[2], 0.7)
    torch.testing.assert_close(output.logprobs[2, : len(expected)], expected, atol=1e-4, rtol=0)


def test_our_options_with_beams(model):
    output = continuous(model, PROMPTS, **STOCKS_BEAMS, max_new_tokens=[2, 4, 2, 3])
    assert completions(output) == alone(model, PROMPTS, [2, 4, 2, 3], num_beams=2)
    for name, options in {
        "seed": {"seed": 1, "do_sample": True},
        "output_logprobs": {"output_logprobs": True},
        "max_new_tokens": {"max_new_tokens": [2, 4, 2, 3], "output_scores": True},
    }.items():
        with pytest.raises(ValueError, match=f"cannot honour `{name}`"):
            continuous(model, PROMPTS, **STOCKS_BEAMS, **options)


@pytest.mark.parametrize("more", [{"num_beams": 2}, {"cache_config": {}}])
def test_max_time_is_for_the_whole_call(more, monkeypatch):
    model, passes = with_recording_head()
    for clock in ("time", "perf_counter"):  # a pass takes one second
        monkeypatch.setattr(time, clock, lambda: float(len(passes)))
    output = continuous(model, PROMPTS, max_new_tokens=4, max_time=5.5, max_batch_size=1, **more)
    assert output.lengths == [4, 2, 0, 0] and output.finish_reasons == ["length", *["time"] * 3]
    assert output.sequences[:, :9].equal(pad(PROMPTS)["input_ids"])


def test_a_call_that_goes_to_stock_half_way_has_stocks_samples(model, monkeypatch):
    def gives_up(engine, *_):
        raise Fallback("of a hook", needs_batch=True)

    options = {"do_sample": True, "max_new_tokens": 5}
    torch.manual_seed(1)
    expected = model.generate(**pad(PROMPTS), **options)
    monkeypatch.setattr(Engine, "step", gives_up)
    torch.manual_seed(1)
    with one_warning("of a hook"):
        assert continuous(model, PROMPTS, **options).sequences.equal(expected)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 9}])
def test_a_streamer_is_fed_once_whatever_a_hook_does_later(options):
    def late(_, given, output):
        return output + (torch.arange(output.shape[1], device=output.device) > 7)[:, None]

    model, ours, stock = zoo.tiny_model("llama"), Tape(), Tape()
    model.model.layers[1].mlp.register_forward_hook(late)
    continuous(model, PROMPTS[:1], max_new_tokens=4, streamer=ours, **options)
    model.generate(**pad(PROMPTS[:1]), max_new_tokens=4, streamer=stock, **options)
    assert ours.seen == stock.seen


@pytest.mark.sample(2)
@pytest.mark.parametrize("length", [{}, {"max_new_tokens": 2}, {"max_length": 50}])
def test_max_length_criteria_replaces_every_other_length(model, length):
    options = {"stopping_criteria": [MaxLengthCriteria(40)], **length}
    output = continuous(model, PROMPTS, allow_fallback=False, **options)
    assert output.sequences.equal(model.generate(**pad(PROMPTS), **options))
    assert output.lengths == [31] * 4
    (done,) = hf_cb.ContinuousBatchGenerator(model).run([hf_cb.Request(PROMPTS[0], **options)])
    assert done.tokens == completions(output)[0]


def test_stocks_other_criteria_replace_their_options_too(model, tokenizer):
    tokens = alone(model, PROMPTS[:1], 8)[0]
    early, late = (tokenizer.decode(tokens[at]) for at in (1, 5))
    for criterion, option in (
        (EosTokenCriteria(tokens[5]), {"eos_token_id": tokens[1]}),
        (StopStringCriteria(tokenizer, late), {"stop_strings": early, "tokenizer": tokenizer}),
        (MaxTimeCriteria(600), {"max_time": 1e-9}),
    ):
        options = {"stopping_criteria": [criterion], "max_new_tokens": 8, **option}
        (ours,) = completions(continuous(model, PROMPTS[:1], **options))
        assert [ours] == alone(model, PROMPTS[:1], **options) and len(ours) > 2


def dynamic_rope():
    model = zoo.tiny_model("llama")
    model.config.max_position_embeddings = 12
    model.config.rope_parameters |= {"rope_type": "dynamic", "factor": 8.0}
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(zoo.DEVICE)
    return model


def both_ways():
    model = zoo.tiny_model("llama")
    model.config.is_causal = False
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    return model


@pytest.mark.parametrize("make", [dynamic_rope, both_ways])
def test_no_cache_where_a_cache_changes_the_answer(make):
    batch = pad(PROMPTS) | {"max_new_tokens": 16}
    expected = make().generate(**batch, use_cache=False)
    assert not expected.equal(make().generate(**batch))
    with one_warning("use_cache=False"):
        output = continuous(make(), PROMPTS, max_new_tokens=16, use_cache=False)
    assert output.sequences.equal(expected)
    generator = hf_cb.ContinuousBatchGenerator(make(), use_cache=False, max_new_tokens=16)
    with pytest.raises(ValueError, match="use_cache=False"):
        generator.submit(hf_cb.Request(PROMPTS[0]))


@pytest.mark.parametrize("rows", [1, 4])
def test_no_cache_with_a_hook_that_steers_the_last_position(rows):
    def steer(_, given, output):
        output[:, -1] += 3

    model, prompts = zoo.tiny_model("llama"), PROMPTS[:rows]
    model.model.layers[0].register_forward_hook(steer)
    expected = model.generate(**pad(prompts), max_new_tokens=8, use_cache=False)
    assert not expected.equal(model.generate(**pad(prompts), max_new_tokens=8))
    assert continuous(model, prompts, max_new_tokens=8, use_cache=False).sequences.equal(expected)


@pytest.mark.parametrize("make", [dynamic_rope, lambda: shared_model("jamba")])
def test_a_cache_where_it_changes_nothing(make):
    output = continuous(make(), PROMPTS, max_new_tokens=4, use_cache=False, allow_fallback=False)
    assert completions(output) == alone(make(), PROMPTS, 4, use_cache=False)


@pytest.mark.parametrize("value", [None, 0])
@pytest.mark.parametrize("kind", ["llama", "jamba"])
def test_a_cache_that_is_neither_on_nor_off_is_stocks(kind, value, either_path):
    model, options = shared_model(kind), {"max_new_tokens": 6, "use_cache": value}
    prompts = make_prompts(5, 5, 5)  # stock fails on a mask with padding
    with one_warning(f"`use_cache={value}`"):
        output = continuous(model, prompts, **options)
    assert output.sequences.equal(model.generate(**pad(prompts), **options))
    # On a request, None stands for the generator's default.
    for defaults, own in [(options, {})] + [({}, options)] * (value is not None):
        with pytest.raises(ValueError, match="pass `use_cache=True`"):
            hf_cb.ContinuousBatchGenerator(model, **defaults).submit(hf_cb.Request([5], **own))


@pytest.mark.filterwarnings("error:.*`use_cache")
@pytest.mark.parametrize("value", [None, True, False])
def test_a_cache_that_a_config_leaves_unset_or_sets_plainly_gets_no_warning(value):
    model, config = shared_model("llama"), GenerationConfig(max_new_tokens=6, use_cache=value)
    output = model.generate(**pad(PROMPTS), generation_config=config, strategy="continuous")
    assert output.equal(model.generate(**pad(PROMPTS), generation_config=config))
