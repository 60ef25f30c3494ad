"""`keep_cache`: a later prompt goes on from what earlier calls have left."""

import gc
import random
import warnings
import weakref

import pytest
import torch
import zoo
from helpers import (
    alone,
    assert_as_alone,
    completions,
    continuous,
    make_prompts,
    pad,
    shared_model,
    traced,
)
from test_memory import live_bytes, token_bytes
from test_sharing import with_small_steps
from test_small_calls import large
from transformers import GenerationConfig

import hf_cb
from hf_cb.api.kept import release
from hf_cb.model.record import record_of
from hf_cb.scheduling import sizing

FAMILIES = ["llama", "gemma3_text", "lfm2", "bamba"]


def turn(model, prompts, budget=6, rows=3, **options):
    """Checks tokens and scores against stock's. Returns the histories and the stats."""
    output = assert_as_alone(model, prompts, budget, rows, ours={"keep_cache": True}, **options)
    return [
        p + answer for p, answer in zip(prompts, completions(output), strict=True)
    ], output.stats


def extended(histories, size, seed=1):
    more = make_prompts(*[size] * len(histories), seed=seed)
    return [history + new for history, new in zip(histories, more, strict=True)]


@pytest.mark.sample(4)
@pytest.mark.core
@pytest.mark.parametrize("kind", [*FAMILIES, "llama4_text", "deepseek_v3", "bloom", "mamba2"])
def test_a_later_turn_prefills_only_what_is_new(kind, either_path):
    model = zoo.tiny_model(kind)
    histories, stats = turn(model, make_prompts(130, 40, 1, 7), [9, 2, 20, 1])
    assert stats.reused_tokens == 0
    for size in (12, 3):
        prompts = extended(histories, size, seed=size)
        histories, stats = turn(model, prompts, [5, 9, 3, 4])
        assert stats.prefill_tokens <= 4 * (size + 2)  # an answer's last token was never fed
        assert stats.reused_tokens + stats.prefill_tokens == sum(map(len, prompts))


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("agreed", [75, 97, 100, 110, 140, 168])
def test_a_turn_that_departs_in_the_middle(kind, agreed):
    model = zoo.tiny_model(kind)
    (history,), _ = turn(model, make_prompts(100), 70)
    other = [*history[:agreed], history[agreed] ^ 1, 5, 6]
    assert turn(model, [other])[1].prefill_tokens <= 3 + 33 * (kind in ("lfm2", "bamba"))
    assert turn(model, [[*history, 7]])[1].prefill_tokens == 2  # the first branch is still there


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_a_departure_before_all_that_was_saved_is_found_by_the_next(kind, monkeypatch):
    monkeypatch.setattr(sizing, "REWIND", 16)
    model, (text,) = zoo.tiny_model(kind), make_prompts(150)
    turn(model, [text])
    first, second = (turn(model, [[*text[:60], token, 5]])[1] for token in (0, 1))
    assert (first.reused_tokens, second.reused_tokens) == (0, 60)


def test_a_long_answer_that_is_dropped_leaves_the_window_of_its_prompt(monkeypatch):
    monkeypatch.setattr(sizing, "REWIND", 16)
    model, (prompt,) = zoo.tiny_model("gemma3_text"), make_prompts(50)
    turn(model, [prompt], 60)
    assert turn(model, [[*prompt[:-2], 0, 0]])[1].reused_tokens == 48


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_same_prompt_again_and_samples_of_one_prompt(kind):
    model, prompts = zoo.tiny_model(kind), make_prompts(80) * 3
    options = {"do_sample": True, "seed": 0, "max_new_tokens": 5}
    expected = completions(continuous(model, prompts, **options))
    for most in (80, 33, 33):
        output = continuous(model, prompts, keep_cache=True, **options)
        assert completions(output) == expected and output.stats.prefill_tokens <= most
    histories = [prompts[0] + answer for answer in expected]
    assert turn(model, extended(histories, 4))[1].prefill_tokens == 3 * 5


@pytest.mark.parametrize(("kind", "reused"), [("zamba2", 20), ("bamba", 49)])
def test_an_answer_is_prefilled_again_where_decoding_has_another_formula(kind, reused):
    model = with_small_steps(kind)
    (history,), _ = turn(model, make_prompts(20), 30)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    output = continuous(model, [[*history, 5]], keep_cache=True, **options)
    expected = model.generate(**pad([[*history, 5]]), **options).logits
    torch.testing.assert_close(output.logits, expected, atol=2e-4, rtol=0)
    assert output.stats.reused_tokens == reused


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(12))
def test_conversations_that_branch_stop_early_and_outgrow_the_strip(seed, monkeypatch):
    draw = random.Random(seed)
    model, known = zoo.tiny_model(FAMILIES[seed % 4]), make_prompts(30, 2, seed=seed)
    monkeypatch.setattr(sizing, "MAX_COLUMNS", draw.choice([12, 512]))
    monkeypatch.setattr(sizing, "REWIND", draw.choice([4, 512]))
    if seed % 3 == 0:
        monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: 1_000_000)
    reused = 0
    for _ in range(4):
        starts = [text[: draw.choice([None, None, 25])] for text in draw.choices(known[-4:], k=3)]
        prompts = extended(starts, draw.choice([0, 1, 9]), seed=draw.random())
        histories, stats = turn(model, prompts, 20, draw.randint(1, 3), eos_token_id=[*range(3, 9)])
        known, reused = known + histories, reused + stats.reused_tokens
    assert reused


def test_every_way_to_ask_shares_one_store():
    model, options = zoo.tiny_model("llama"), {"max_new_tokens": 4}
    (history,), _ = turn(model, make_prompts(30), 4)
    config = GenerationConfig(strategy="continuous", keep_cache=True, return_dict_in_generate=True)
    output = model.generate(**pad([history]), generation_config=config, **options)
    assert output.stats.prefill_tokens == 1
    generator = hf_cb.ContinuousBatchGenerator(model, keep_cache=True, **options)
    history = output.sequences[0].tolist()
    for _ in range(2):
        (done,) = generator.run([hf_cb.Request(history)])
        assert [done.tokens] == alone(model, [history], 4) and generator.stats.prefill_tokens == 1
        history = history + done.tokens
    assert continuous(model, [history], **options).stats.reused_tokens == 0  # it did not ask
    assert generator.generate(**pad([history]), return_dict_in_generate=True).stats.reused_tokens
    with pytest.raises(ValueError, match="`keep_cache` must be True or False"):
        continuous(model, [history], keep_cache="yes")


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_cancelled_answer_is_kept_too(kind):
    model, (prompt,) = zoo.tiny_model(kind), make_prompts(20)
    generator = hf_cb.ContinuousBatchGenerator(model, keep_cache=True, max_new_tokens=30)
    id = generator.submit(hf_cb.Request(prompt))
    history = prompt + [generator.step()[0].token for _ in range(6)]
    generator.cancel(id)
    generator.step()
    assert turn(model, [[*history, 5]])[1].prefill_tokens == 2


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_ctrl_c_anywhere_leaves_nothing_wrong_in_the_store(kind):
    model, (start,), draw = zoo.tiny_model(kind), make_prompts(40), random.Random(0)
    generator = hf_cb.ContinuousBatchGenerator(model, keep_cache=True, max_new_tokens=3)
    files, history, lines, stops = (
        ("kept.py", "prefix_cache.py", "search.py", "loop.py", "workspace.py"),
        start,
        0,
        0,
    )

    def interrupt(frame):
        nonlocal lines
        lines -= frame.f_code.co_filename.endswith(files)
        if lines == 0:
            raise KeyboardInterrupt

    for number in range(40):
        prompt = [*history[: draw.choice([35, 50])], number]
        generator.submit(hf_cb.Request(prompt))
        history, lines = list(prompt), draw.randrange(1, 600)
        while len(history) < len(prompt) + 3:
            try:
                history += [update.token for update in traced(generator.step, interrupt)]
            except KeyboardInterrupt:
                lines, stops = -1, stops + 1
        assert [history[len(prompt) :]] == alone(model, [prompt], 3)
    assert stops > 10 and generator.stats.reused_tokens


def test_a_small_call_of_one_row_keeps_too(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "")
    model = large()
    histories, _ = turn(model, make_prompts(20))
    assert turn(model, histories)[1].prefill_tokens == 1


def with_dynamic_rope():
    config = shared_model("llama").config.to_dict()
    config["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    return zoo.model_class("llama")(type(shared_model("llama").config)(**config)).eval()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (with_dynamic_rope, {}),
        (lambda: shared_model("zamba"), {}),
        (lambda: shared_model("bart"), {}),
        (lambda: shared_model("llama"), {"num_beams": 2, "max_time": 600.0}),
        (lambda: shared_model("llama"), {"inputs_embeds": torch.ones(1, 9, zoo.HIDDEN)}),
    ],
)
def test_a_call_that_can_keep_nothing_says_so_once(make, options):
    model, options = make(), pad(make_prompts(9)) | options | {"max_new_tokens": 3}
    ours = {"strategy": "continuous", "keep_cache": True}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert model.generate(**options, **ours).equal(model.generate(**options))
    (notice,) = [str(w.message) for w in caught if "hf_cb" in w.filename]
    assert "`keep_cache` has no effect" in notice
    with pytest.raises(ValueError, match="`keep_cache` has no effect"):
        model.generate(**options, **ours, allow_fallback=False)


# Memory


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
def test_memory_stays_flat_and_is_given_back(kind, monkeypatch, request):
    """A small bound fills early. Then a leak of one object in a turn would show."""
    monkeypatch.setattr(sizing, "MIN_KEPT_TOKENS", 400)
    model, held, histories = zoo.tiny_model(kind), [], []
    turns = 1000 if request.config.getoption("everything") else 100
    continuous(model, make_prompts(20, 30), max_new_tokens=2, keep_cache=True)
    release(model)

    def live():
        return live_bytes(), len(gc.get_objects())

    before = live()
    for number in range(1, turns + 1):
        histories = make_prompts(20, 30, seed=number) if number % 4 == 1 else histories
        output = continuous(model, histories, max_new_tokens=2, keep_cache=True)
        assert bool(output.stats.reused_tokens) == (number % 4 != 1)
        histories = extended(
            [a + b for a, b in zip(histories, completions(output), strict=True)], 5
        )
        if number in (40, turns):
            held.append(live())
    (size, objects), (last_size, last_objects) = held
    assert size - before[0] > 400 * token_bytes(model)
    assert last_size - size < (size - before[0]) / 10 and last_objects - objects < 30
    del output
    release(torch.nn.DataParallel(model))
    size, objects = live()
    assert size - before[0] < 1000 and objects - before[1] < 30


def test_release_frees_recorded_passes_too(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    model = zoo.tiny_model("llama")
    histories, _ = turn(model, make_prompts(20, 9))
    assert record_of(model).recordings
    release(model)
    assert not record_of(model).recordings and turn(model, histories)[1].reused_tokens == 0
    with pytest.raises(ValueError, match="takes a model"):
        release("a name")


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_what_is_kept_goes_with_its_model(kind, either_path):
    model = zoo.tiny_model(kind)
    turn(model, make_prompts(20, 9))
    model, weight = weakref.ref(model), weakref.ref(model.lm_head.weight)
    gc.collect()
    assert model() is None and weight() is None


def test_kept_pieces_give_way_to_running_rows(monkeypatch):
    model = zoo.tiny_model("llama")
    free = 1500 * token_bytes(model)
    monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: free - held)
    held = 0
    prompts, options = make_prompts(*[60] * 20, seed=1), {"max_new_tokens": 8, "max_batch_size": 20}
    plain = continuous(model, prompts, **options)
    turn(model, make_prompts(250))
    held = 255 * token_bytes(model)
    output = continuous(model, prompts, keep_cache=True, **options)
    assert output.sequences.equal(plain.sequences) and output.stats.prefill_tokens == 1200
    assert output.stats.cache_memory_bytes <= free


@pytest.mark.parametrize("keeps", [True, False])
def test_running_out_of_memory_drops_what_is_kept(keeps, watch):
    model = zoo.tiny_model("llama")
    histories, _ = turn(model, make_prompts(30))
    watch(model).fail_next(torch.OutOfMemoryError("out of memory"))
    output = continuous(model, make_prompts(9, 9, seed=1), max_new_tokens=3, keep_cache=keeps)
    assert output.stats.out_of_memory_count == 1 and not turn(model, histories)[1].reused_tokens


def test_a_turn_does_not_copy_what_others_have_kept():
    model, options = zoo.tiny_model("llama"), {"keep_cache": True, "max_batch_size": 8}
    continuous(model, make_prompts(*[200] * 8), max_new_tokens=24, **options)
    for rows, budget in ((1, 3), (8, 20), (2, 40), (5, 9)):
        prompts = make_prompts(*[10] * rows, seed=rows)
        stats = continuous(model, prompts, max_new_tokens=budget, **options).stats
        assert stats.trim_bytes_moved <= 2 * 8 * 34 * token_bytes(model)


def test_keep_cache_belongs_to_the_generator(model):
    with pytest.raises(ValueError, match="`keep_cache` belongs to the generator"):
        hf_cb.ContinuousBatchGenerator(model).submit(hf_cb.Request([5], keep_cache=True))
