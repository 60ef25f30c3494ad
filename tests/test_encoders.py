"""Encoder-decoder models, against stock on each row alone."""

import random

import pytest
import targets
import torch
import zoo
import zoo_media
from architectures import published_runners
from helpers import snapshot, tensor
from programs import run_here
from sources import (
    BUDGETS,
    alone,
    answers,
    assert_as_alone,
    check,
    continuous,
    shared_model,
    tiny_model,
)
from targets import started
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_cb
from hf_cb import Request
from hf_cb.core.window import FULL
from hf_cb.model.record import record_of
from hf_cb.ops.base import noise
from hf_cb.ops.plain.attention_call import AttentionCall
from hf_cb.runners import seq2seq
from hf_cb.scheduling.block_table import BlockTable

pytestmark = pytest.mark.core
# One of each way to know positions, to encode, and to fall back.
FAMILIES = "t5 t5gemma bart m2m_100 pegasus_x whisper moonshine mvp switch_transformers".split()
RUNNERS = published_runners("Encoder-decoder and speech models")


def text_rows(*widths, seed=0):
    draw = random.Random(seed)
    ids = [tensor([[draw.randrange(3, zoo.VOCAB) for _ in range(width)]]) for width in widths]
    return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]


ROWS = text_rows(9, 3, 21, 14, 1, 30)


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the sources in each step that has any."""
    steps, original = [], seq2seq.Seq2SeqRunner._encode

    def noting(self, plan, segments):
        steps.extend([[s.last for s in segments]] if segments[0].job.options.rules.device else [])
        original(self, plan, segments)

    monkeypatch.setattr(seq2seq.Seq2SeqRunner, "_encode", noting)
    return steps


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in FAMILIES else pytest.mark.slow)
        for kind in (*zoo_media.SEQ2SEQ_TYPES, *zoo_media.SPEECH_TYPES)
    ],
)
@pytest.mark.filterwarnings("error:the accelerator")
def test_each_row_is_as_alone(kind, either_path):
    model = tiny_model(kind)
    before, stats = snapshot(model), check(model)
    assert stats.runner == RUNNERS[kind]
    if stats.runner == "packed":
        assert snapshot(model) == before or kind == "bigbird_pegasus"  # which stock changes
        assert stats.peak_batch_size == 3 and stats.computed_tokens == sum(BUDGETS)
    if stats.runner == "packed" and either_path == "always" and zoo.DEVICE == "cpu":
        assert record_of(model).recordings and all(record_of(model).recordings.values())


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("switches", ["always,no-fusion", "always,no-attention"])
def test_live_passes_with_kernels(kind, switches, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", switches)
    assert_as_alone(shared_model(kind), ROWS)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_causal", [True, False])
def test_attention_with_a_bias_and_both_ways(seed, is_causal):
    draw = random.Random(seed)
    sizes, group = [draw.randint(1, 90) for _ in range(3)], draw.choice([1, 2])
    bounds = torch.tensor([0, *sizes]).cumsum(0).numpy()
    extents = torch.tensor([[first, 0, n] for first, n in zip(bounds, sizes, strict=False)]).numpy()
    block_table = BlockTable(
        FULL, FULL, 0, bounds, torch.arange(4).numpy(), extents, None, is_causal
    )
    query, key, value = (
        noise(1, heads, sum(sizes), 16, seed=i) for i, heads in enumerate([2 * group, 2, 2])
    )
    call = AttentionCall(query, key, value, 0.3, bias=noise(2 * group, 179))
    expected = []
    for own in map(slice, bounds, bounds[1:]):
        places = torch.arange(own.stop - own.start)
        distances = places - places[:, None]
        mask = call.bias[:, distances + 89].masked_fill((distances > 0) & is_causal, -torch.inf)
        parts = (t[:, :, own] for t in call[:3])
        attend = torch.nn.functional.scaled_dot_product_attention
        expected.append(attend(*parts, mask, scale=0.3, enable_gqa=True).transpose(1, 2))
    for backend in started("portable"), started():
        output = targets.attend(backend, call, *torch.zeros(2, 2, sum(sizes), 16), block_table)
        torch.testing.assert_close(output, torch.cat(expected, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["t5", "m2m_100"])
def test_long_answers_outgrow_the_strip_and_the_tables(kind, either_path, monkeypatch):
    monkeypatch.setattr("hf_cb.scheduling.sizing.MAX_COLUMNS", 40)
    monkeypatch.setattr(seq2seq, "SPARE_POSITIONS", 8)
    long, short, other = text_rows(150, 4, 40)
    assert_as_alone(shared_model(kind), [long, short, other, short], [7, 55, 30, 48])


def test_sources_are_encoded_as_rows_are_admitted_longest_first(encoded):
    output = continuous(shared_model("t5"), ROWS, max_new_tokens=[4, 4, 3, 2, 4, 4])
    assert encoded == [[30, 21, 14], [9], [3], [1]]
    assert output.stats.prefill_tokens == 78 + len(ROWS)


def test_samples_share_their_source(encoded, either_path):
    model, rows = shared_model("bart"), text_rows(200, 170)
    options = {"max_new_tokens": 6, "do_sample": True, "seed": [3, 4], "output_logprobs": True}
    output = continuous(model, rows, **options, num_return_sequences=8, max_batch_size=16)
    assert encoded == [[200, 170]] and len(set(map(tuple, answers(output)))) == 16
    single = continuous(model, rows, **options)
    assert output.stats.cache_memory_bytes < 2 * single.stats.cache_memory_bytes
    assert answers(single) == answers(output)[::8]
    for index, sequence in enumerate(output.sequences):
        logits = model(**rows[index // 8], decoder_input_ids=sequence[None, :-1]).logits[0]
        expected = logits.log_softmax(-1).gather(1, sequence[1:, None])[:, 0]
        torch.testing.assert_close(output.logprobs[index], expected, atol=1e-3, rtol=1e-3)


def test_sources_that_begin_alike_share_nothing():
    (row,) = text_rows(40)
    rows = [{name: value[:, :width] for name, value in row.items()} for width in (40, 39, 20)]
    assert assert_as_alone(shared_model("t5"), rows).stats.prefill_tokens == 99 + 3


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "options",
    [
        {"forced_bos_token_id": 7, "begin_suppress_tokens": range(60), "forced_eos_token_id": 5},
        {"encoder_repetition_penalty": 3.0, "repetition_penalty": 1.5},
        {"encoder_no_repeat_ngram_size": 1, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(20, 90)), "min_length": 4},
        {"eos_token_id": list(range(20, 90)), "min_new_tokens": 3, "bad_words_ids": [[4], [5, 6]]},
        {"eos_token_id": 2, "exponential_decay_length_penalty": (2, 3.0)},
        {"decoder_start_token_id": 9, "sequence_bias": [[[9, 10], 30.0]]},
    ],
    ids=lambda options: "-".join(options),
)
def test_processors_keep_their_meaning(options):
    assert assert_as_alone(shared_model("bart"), ROWS, **options).stats.fallback_reason is None


def test_max_length_counts_the_decoder_alone():
    model = shared_model("t5")
    output = continuous(model, ROWS, max_length=6)
    assert answers(output) == [alone(model, row, max_length=6)[0] for row in ROWS]


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", ["t5", "bart", "m2m_100"])
@pytest.mark.parametrize("chunk", [None, 2])
def test_decoder_prompts(kind, chunk, either_path):
    """Some begin with the start token, and stock adds it to the others."""
    model = shared_model(kind)
    start = model.generation_config.decoder_start_token_id
    prompts = [[start, 5, 6, 7, 8], [9], [start], [10, 11, 12], [start, 5, 9]]
    rows = [*ROWS[2:4], ROWS[2], ROWS[0], ROWS[2]]
    ids, mask = (
        tensor([[0] * (5 - len(p)) + (p if is_ids else [1] * len(p)) for p in prompts])
        for is_ids in (True, False)
    )
    given = {"decoder_input_ids": ids, "decoder_attention_mask": mask, "prefill_chunk_size": chunk}
    output = continuous(model, rows, **given, max_new_tokens=6)
    assert output.stats.fallback_reason is None and output.sequences[:, :5].equal(ids)
    assert answers(output) == [
        alone(model, row, decoder_input_ids=tensor([prompt]), max_new_tokens=6)[0]
        for row, prompt in zip(rows, prompts, strict=True)
    ]


def test_a_start_token_for_each_row():
    model, starts = shared_model("bart"), [4, 9, 4]
    output = continuous(model, ROWS[:3], decoder_start_token_id=starts, max_new_tokens=4)
    for row, start, sequence in zip(ROWS, starts, output.sequences, strict=False):
        assert model.generate(**row, decoder_start_token_id=start, max_new_tokens=4)[0].equal(
            sequence
        )


def test_a_pad_token_has_no_position_in_m2m100(either_path):
    model, rows = shared_model("m2m_100"), text_rows(9, 6, 12)
    rows[1]["input_ids"][0, 2] = zoo.PAD
    output = assert_as_alone(model, rows, forced_bos_token_id=zoo.PAD)
    assert output.stats.fallback_reason is None
    prompt = tensor([[zoo_media.BOS, zoo.PAD, 7]])
    with pytest.warns(UserWarning, match="holds the pad token"):
        output = continuous(model, rows, decoder_input_ids=prompt.repeat(3, 1), max_new_tokens=3)
    assert (
        answers(output)[2] == alone(model, rows[2], decoder_input_ids=prompt, max_new_tokens=3)[0]
    )


@pytest.mark.parametrize("kind", ["bart", "mvp"])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_padding_on_the_left(kind):
    model, batch = shared_model(kind), zoo_media.collate(shared_model(kind), ROWS)
    shifts = (batch["attention_mask"] == 0).sum(1).tolist()
    left = {name: torch.stack(list(map(torch.roll, t, shifts))) for name, t in batch.items()}
    assert_as_alone(model, ROWS, ours=left)


def test_embeddings_as_the_source():
    model = shared_model("t5")
    rows = [{"inputs_embeds": model.shared(row["input_ids"]).detach()} | row for row in ROWS]
    rows = [{name: row[name] for name in ("inputs_embeds", "attention_mask")} for row in rows]
    assert assert_as_alone(model, rows).stats.runner == "packed"


def test_bigbird_keeps_its_sparse_attention_for_long_rows():
    model, rows = tiny_model("bigbird_pegasus"), text_rows(120, 5, 100)
    output = continuous(model, rows, max_new_tokens=5, max_batch_size=1)
    assert model.get_encoder().attention_type == "block_sparse"
    fresh = (tiny_model("bigbird_pegasus") for _ in rows)
    assert answers(output) == [alone(next(fresh), row, max_new_tokens=5)[0] for row in rows]


def test_experts_of_limited_capacity_never_meet_other_rows():
    model = tiny_model("switch_transformers")
    for module in model.modules():
        if hasattr(module, "expert_capacity"):
            module.expert_capacity = 16
    with pytest.warns(UserWarning, match="limited capacity"):
        assert_as_alone(model, text_rows(30, 30, 30, 30))


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_bfloat16_stays_close(kind, either_path):
    model = tiny_model(kind).bfloat16()
    output = continuous(model, ROWS, max_new_tokens=4, output_logits=True)
    assert output.stats.runner == "packed"
    for index, row in enumerate(ROWS):
        expected = model(**row, decoder_input_ids=output.sequences[index, None, :-1]).logits[0]
        error = torch.stack([step[index] for step in output.logits]) - expected
        assert error.square().mean().sqrt() < 0.15 * expected.std()


def test_a_stateful_processor_sees_the_decoders_batch():
    model, seen = shared_model("t5"), []
    options = {"max_new_tokens": 3, "logits_processor": [lambda ids, s: seen.append(ids) or s]}
    with pytest.warns(UserWarning, match="lockstep"):
        output = continuous(model, ROWS, **options)
    assert [ids.tolist() for ids in seen] == [output.sequences[:, :n].tolist() for n in (1, 2, 3)]


def first_position_only(module, args, output):
    output[:, 0] *= -1


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_a_hook_gets_stocks_passes(stack):
    model = tiny_model("t5")
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4)
    plain = [c.tokens for c in generator.run(map(Request, ROWS), ordered=True)]
    getattr(model, stack).final_layer_norm.register_forward_hook(first_position_only)
    expected = [alone(model, row, max_new_tokens=4)[0] for row in ROWS]
    with pytest.warns(UserWarning, match="has a hook"):
        assert answers(continuous(model, ROWS, max_new_tokens=4)) == expected != plain
    with pytest.warns(UserWarning, match="one at a time, since .*hook on"):
        assert [c.tokens for c in generator.run(map(Request, ROWS), ordered=True)] == expected


@pytest.mark.sample(2)
@pytest.mark.parametrize("method", ["_project", "_decode"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_fault_loses_nothing(method, error, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "off")
    model, rows = shared_model("bart"), [*ROWS, ROWS[2]]
    generator = hf_cb.ContinuousBatchGenerator(model, max_batch_size=4)
    for row, budget in zip(rows, BUDGETS, strict=True):
        generator.submit(Request(row, max_new_tokens=budget))
    original, calls = getattr(seq2seq.DecoderRunner, method), iter(range(10_000))

    def failing(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(calls) in (0, 2, 3):
            raise error("out of memory")
        return result

    monkeypatch.setattr(seq2seq.DecoderRunner, method, failing)
    done, interrupts = {}, 0
    while len(done) < len(rows):
        try:
            done |= {u.id: u.completion.tokens for u in generator.step() if u.completion}
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts + generator.stats.out_of_memory_count == 3
    for index, (row, budget) in enumerate(zip(rows, BUDGETS, strict=True)):
        assert done[index] == alone(model, row, max_new_tokens=budget)[0]


def test_little_memory_admits_few_sources(monkeypatch):
    model, rows = shared_model("t5"), text_rows(*[100] * 6)
    token_bytes = (
        2 * 4 * model.config.num_decoder_layers * model.config.num_heads * model.config.d_kv
    )
    monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: 450 * token_bytes)
    stats = assert_as_alone(model, rows, ours={"max_batch_size": 6}).stats
    assert 1 < stats.peak_batch_size < 4 and stats.cache_memory_bytes < 450 * token_bytes


@pytest.mark.sample(1)
@pytest.mark.parametrize("seed", range(4))
def test_requests_that_come_and_go(seed, either_path):
    """Few sources and prompts, so that later requests meet the pieces and rows of earlier ones."""
    draw, model = random.Random(seed), shared_model(["t5", "bart"][seed % 2])
    start, rows = model.generation_config.decoder_start_token_id, text_rows(40, 18, 3)
    generator = hf_cb.ContinuousBatchGenerator(model, max_batch_size=3, keep_cache=seed > 1)
    asked, done = [], {}
    for _ in range(25):
        if draw.random() < 0.6:
            prompt = [start, *draw.choice([[], [5], [6, 7], list(range(10, 30))])]
            asked.append((draw.choice(rows), prompt, draw.randint(1, 8)))
            row, _, budget = asked[-1]
            generator.submit(Request(row, decoder_input_ids=prompt, max_new_tokens=budget))
        done |= {u.id: u.completion.tokens for u in generator.step() if u.completion}
    assert generator.stats.reused_tokens or seed < 2
    done |= {completion.id: completion.tokens for completion in generator.run([])}
    for id, (row, prompt, budget) in enumerate(asked):
        given = {"decoder_input_ids": tensor([prompt]), "max_new_tokens": budget}
        assert done[id] == alone(model, row, **given)[0]
    hf_cb.release(model)


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_new_weights_between_two_requests(kind, either_path):
    model = tiny_model(kind)
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5, keep_cache=True)
    for _ in range(2):
        generator.submit(Request(ROWS[2]))
        updates = [update for _ in range(5) for update in generator.step()]
        assert updates[-1].completion.tokens == alone(model, ROWS[2], max_new_tokens=5)[0]
        for name, weight in model.named_parameters():
            if "relative_attention_bias" in name or "embed_positions" in name:
                weight.data *= -3


@pytest.mark.parametrize("kind", ["t5", "mvp"])
@pytest.mark.filterwarnings("ignore:strategy=")
def test_requests_in_every_form(kind, tokenizer):
    model, text = shared_model(kind), "Hello there"
    row = tokenizer(text, return_tensors="pt").to(zoo.DEVICE)
    forms = [text, tokenizer(text), row, row["input_ids"][0].tolist()]
    forms.append(tokenizer(text, padding="max_length", max_length=20))
    generator = hf_cb.ContinuousBatchGenerator(model, tokenizer, max_new_tokens=5)
    tokens, _ = alone(model, row, max_new_tokens=5)
    expected = (tokens, tokenizer.decode(tokens, skip_special_tokens=True))
    assert [(c.tokens, c.text) for c in generator.run(map(Request, forms))] == [expected] * 5


def test_a_language_of_the_models_own_generate():
    model = tiny_model("seamless_m4t")
    model.generation_config.text_decoder_lang_to_code_id = {"fra": 40, "deu": 41}
    assert assert_as_alone(model, ROWS, tgt_lang="deu").stats.runner == "packed"
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4, tgt_lang="fra")
    requests = [Request(ROWS[0]), Request(ROWS[0], tgt_lang="deu")]
    expected = [alone(model, ROWS[0], max_new_tokens=4, tgt_lang=to)[0] for to in ("fra", "deu")]
    assert [completion.tokens for completion in generator.run(requests, ordered=True)] == expected
    assert generator.generate(**ROWS[0])[0, 1:].tolist() == [40, *expected[0]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input_ids": [[5, 6], [7, zoo.VOCAB]]}, f"row 1 has token id {zoo.VOCAB}"),
        ({"input_ids": [[5] * 257] * 2}, "row 0 has 257 tokens, but the encoder has only 256"),
        ({"attention_mask": [[1, 1], [0, 0]]}, "row 1 is empty"),
        ({"decoder_input_ids": [[5]]}, "for each of the 2 rows"),
        ({"decoder_input_ids": [[5], [-1]]}, "row 1 has token id -1"),
        ({"decoder_input_ids": [[5] * 255] * 2}, "budget of 3, but the model has only 256"),
    ],
)
def test_bad_input_names_its_row(given, message):
    inputs = {name: tensor(value) for name, value in ({"input_ids": [[5, 6]] * 2} | given).items()}
    with pytest.raises(ValueError, match=message):
        shared_model("bart").generate(**inputs, max_new_tokens=3, strategy="continuous")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "is empty"),
        ({"input_ids": [[5, 6], [7, 8]]}, "make a Request for each row"),
        ({"input_features": [[0.5]]}, "has no `input_ids`"),
        ({"input_ids": [5], "labels": [5]}, "`labels`, which only generate"),
    ],
)
def test_a_bad_request_fails_alone(prompt, message):
    generator = hf_cb.ContinuousBatchGenerator(shared_model("t5"), max_new_tokens=2)
    bad, good = generator.run([Request(prompt), Request([5, 6])], ordered=True)
    assert message in bad.error and good.finish_reason == "length"


@pytest.mark.parametrize("cause", ["encoder_outputs", "num_beams", "pad token"])
def test_what_goes_to_stock(cause):
    model = shared_model("t5")
    call = zoo_media.collate(model, ROWS) | {"max_new_tokens": 3}
    if cause == "encoder_outputs":
        call[cause] = model.encoder(call.pop("input_ids"), call["attention_mask"])
    call |= {"num_beams": {cause: 2, "max_time": 600.0}, "pad token": {"attention_mask": None}}.get(
        cause, {}
    )
    with pytest.warns(UserWarning, match=cause):
        assert model.generate(**call, strategy="continuous").equal(model.generate(**call))


@pytest.mark.slow
def test_flan_t5_with_its_real_weights(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    name = "google/flan-t5-small"
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).to(zoo.DEVICE)
    texts = [
        "Translate to German: The river is wide, and the boats are slow.",
        "What is the capital of France?",
        "Summarize: " + "The council met on Monday and agreed to mend the old bridge. " * 14,
        "Write a story about a goat.",
    ]
    rows = [
        AutoTokenizer.from_pretrained(name)(t, return_tensors="pt").to(zoo.DEVICE) for t in texts
    ]
    assert assert_as_alone(model, rows, [20, 8, 16, 24]).stats.runner == "packed"


def test_the_example(tmp_path, capsys):
    (lines := tmp_path / "lines.txt").write_text("The river is wide.\n\nThe house is old.\n")
    assert run_here("examples/translate.py", lines, "--max-new-tokens", 8) is None
    first, second = capsys.readouterr().out.splitlines()
    assert "weit" in first and "Haus" in second


def test_a_long_answer_behind_a_short_shared_source(monkeypatch):
    monkeypatch.setattr("hf_cb.scheduling.sizing.MAX_COLUMNS", 40)
    assert_as_alone(shared_model("t5"), text_rows(4) * 3, [50, 45, 40])
