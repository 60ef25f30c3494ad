"""`json_schema`. The reference is stock on each prompt alone, with llguidance's own masks."""

import copy
import json
import sys

import pytest
import torch
from helpers import pad, traced
from texts import EOS, byte_fallback, byte_level, few_words, new_text_model, text_model
from transformers import GenerationConfig

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.decoding import schema as schema_module

llguidance = pytest.importorskip("llguidance")
pytest.importorskip("llguidance.hf")
TOKENIZER = byte_level()
GOAT = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "horns": {"type": "boolean"}},
    "required": ["name", "horns"],
    "additionalProperties": False,
}
LIST = {"type": "array", "items": {"enum": ["é", "🐐", None]}, "minItems": 2, "maxItems": 3}
NUMBER = {"type": "integer", "minimum": 10, "maximum": 9999}
SCHEMAS, PROMPTS = [GOAT, LIST, NUMBER, GOAT, None, LIST], ["a", "bb", "a goat", "cc", "d", "ee"]


def fits(value, schema):
    if schema is GOAT:
        kinds = {name: type(part) for name, part in value.items()}
        return kinds == {"name": str, "horns": bool} and len(value["name"]) <= 5
    if schema is LIST:
        return len(value) in (2, 3) and set(value) <= {"é", "🐐", None}
    return 10 <= value <= 9999


def stock(model, prompt, schema, **options):
    ids, vocabulary = TOKENIZER.encode(prompt), llguidance.hf.from_tokenizer(TOKENIZER)

    def allowed(_, row):
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, schema_module.ONE_LINE)
        matcher = llguidance.LLMatcher(vocabulary, grammar)
        assert matcher.consume_tokens(row[len(ids) :].tolist())
        return [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]

    options |= {"max_new_tokens": 60, "eos_token_id": EOS}
    options |= {"prefix_allowed_tokens_fn": allowed} if schema else {}
    return model.generate(**pad([ids]), **options)[0, len(ids) :].tolist()


def make(model=None, tokenizer=TOKENIZER, **options):
    options = {"max_new_tokens": 60, "eos_token_id": EOS, "allow_fallback": False} | options
    return ContinuousBatchGenerator(model or text_model(), tokenizer, **options)


def requests(**options):
    return [Request(p, json_schema=s, **options) for p, s in zip(PROMPTS, SCHEMAS, strict=True)]


def tokens_of(generator, **options):
    return [c.error or c.tokens for c in generator.run(requests(**options), ordered=True)]


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_each_row_has_its_own_schema_and_rows_are_refilled(kind, either_path):
    model = text_model(kind)
    generator = make(model, max_batch_size=3, repetition_penalty=1.2)
    pairs = zip(PROMPTS, SCHEMAS, strict=True)
    assert tokens_of(generator) == [stock(model, *pair, repetition_penalty=1.2) for pair in pairs]
    assert generator.stats.peak_batch_size == 3 and generator.stats.fallback_reason is None


@pytest.mark.parametrize("tokenizer", [TOKENIZER, byte_fallback()], ids=["bytes", "fallback"])
def test_samples_fit_even_where_top_k_would_leave_no_token(tokenizer):
    generator = make(tokenizer=tokenizer, do_sample=True, top_k=3, max_new_tokens=80)
    schemas = [GOAT, LIST, NUMBER] * 6
    asked = [Request("a", json_schema=s, seed=i) for i, s in enumerate(schemas)]
    done = list(generator.run(asked, ordered=True))
    for completion, schema in zip(done, schemas, strict=True):
        assert completion.finish_reason == "eos" and fits(json.loads(completion.text), schema)
    assert len({completion.text for completion in done}) > 9


def test_different_schemas_are_masked_as_one_batch(monkeypatch):
    rows, mask = [], schema_module.Schemas.__call__

    def counted(self, jobs, scores):
        rows.append(len(jobs))
        return mask(self, jobs, scores)

    monkeypatch.setattr(schema_module.Schemas, "__call__", counted)
    tokens_of(make(max_new_tokens=2))
    assert rows == [5, 5]


def test_a_default_a_text_and_a_later_edit():
    own = copy.deepcopy(NUMBER)
    generator = make(json_schema=json.dumps(LIST))
    generator.submit(Request("a", json_schema=own))
    own["type"] = "null"
    number, by_default = generator.run([Request("a")], ordered=True)
    assert fits(json.loads(number.text), NUMBER) and fits(json.loads(by_default.text), LIST)


def test_the_empty_schema_is_any_json_and_a_schema_may_choose_its_whitespace():
    def is_allowed(text, schema):
        tokens = TOKENIZER.encode(text, add_special_tokens=False)
        bias = [[tokens[: count + 1], 1e4 * (count + 1)] for count in range(len(tokens))]
        request = Request("a", json_schema=schema, sequence_bias=bias, max_new_tokens=len(tokens))
        return next(make().run([request])).text == text

    assert is_allowed("[1, 2,3]", {}) and not is_allowed("goat", {})
    assert is_allowed("[\n1]", {"x-guidance": {}}) and not is_allowed("[\n1]", {})


@pytest.mark.parametrize("eos", [None, 399, [EOS, 399], [1, EOS]])
def test_the_end_of_a_value_is_an_eos_token(eos):
    (completion,) = make(eos_token_id=eos).run([Request("a", json_schema=NUMBER)])
    assert completion.finish_reason == "eos" and fits(json.loads(completion.text), NUMBER)


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 50},
        {"min_new_tokens": 50, "do_sample": True},
        {"forced_eos_token_id": EOS, "max_new_tokens": 2},
        {"eos_token_id": TOKENIZER.convert_tokens_to_ids("[")},
    ],
)
def test_an_option_that_breaks_the_schema_fails_its_request_alone(options):
    asked = [Request("a", json_schema=LIST, **options), Request("a", json_schema=LIST)]
    bad, good = make().run(asked, ordered=True)
    assert bad.finish_reason == "error" and good.tokens == stock(text_model(), "a", LIST)
    assert ("no token can" if "do_sample" in options else "json_schema") in bad.error


def nested(depth, inner=None):
    if depth == 1:
        return inner or {"type": "null"}
    return {"type": "array", "items": nested(depth - 1, inner)}


def chained(links, wrap=lambda link: link):
    targets = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(1, links)}
    return {"$ref": "#/$defs/1", "$defs": targets | {str(links): {"type": "null"}}}


def circular():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "goat"}, "Invalid type: goat"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 3}, "Unsatisfiable"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "wrong"),
        ({"x-guidance": {"goat": 1}}, "goat"),
        ("{", "must be a dict"),
        (False, "must be a dict"),
        (dict, "must be a dict"),
        ({"const": float("nan")}, "must be a dict"),
        (circular(), "must be a dict"),
        (nested(65), "more than 64 deep"),
        ('{"a":' * 10_000, "more than 64 deep"),
        (chained(335), "limit is 1,000"),
        (chained(100, lambda link: nested(25, link)), "limit is 1,000"),
        ({"title": "a" * 100_000}, "limit is 100,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_schema_is_an_error_before_any_work(schema, message):
    generator, pattern = make(), f"(?s)`json_schema`.*{message}"
    with pytest.raises(ValueError, match=pattern):
        generator.submit(Request("a", json_schema=schema))
    assert generator.step() == []
    with pytest.raises(ValueError, match=pattern):
        make(json_schema=schema)
    asked = [Request("a", json_schema=one) for one in (schema, NUMBER)]
    assert [c.finish_reason for c in generator.run(asked, ordered=True)] == ["error", "eos"]


def test_schemas_at_the_limits_run():
    schemas = nested(64), chained(334), chained(16, lambda link: nested(62, link))
    done = make(max_new_tokens=4).run(Request("a", json_schema=schema) for schema in schemas)
    assert [completion.error for completion in done] == [None] * 3


def test_what_a_schema_needs_is_named(monkeypatch):
    request, no_eos = Request([5], json_schema=NUMBER), byte_level()
    no_eos.eos_token = None
    for tokenizer, message in ((None, "tokenizer"), (few_words(), "byte-level"), (no_eos, "eos_")):
        with pytest.raises(ValueError, match=f"`json_schema` needs .*{message}"):
            make(tokenizer=tokenizer, eos_token_id=None).submit(request)
    monkeypatch.setitem(sys.modules, "llguidance.hf", None)
    with pytest.raises(ValueError, match=r"pip install 'hf-cb\[json\]'"):
        make(tokenizer=byte_level()).submit(request)


@pytest.mark.filterwarnings("ignore:strategy=")
def test_generate_refuses_a_schema_by_name():
    model, batch = text_model(), pad([[5], [6]])
    config = GenerationConfig(json_schema=NUMBER, max_new_tokens=2)
    for call in (
        lambda: model.generate(**batch, strategy="continuous", json_schema=NUMBER),
        lambda: model.generate(**batch, strategy="continuous", json_schema=NUMBER, num_beams=2),
        lambda: model.generate(**batch, strategy="continuous", generation_config=config),
        lambda: make().generate(**batch, generation_config=config, num_beams=2),
        lambda: make().generate(**batch, json_schema=NUMBER),
        lambda: make(json_schema=NUMBER).generate(**batch),
        lambda: make().submit(Request("a", generation_config=config)),
    ):
        with pytest.raises(ValueError, match="json_schema"):
            call()


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_row_that_is_prefilled_again_keeps_its_place_in_the_schema(kind, watch):
    model, options = new_text_model(kind), {"do_sample": True, "seed": 1}
    generator = make(model)
    expected, prefilled = tokens_of(generator, **options), generator.stats.prefill_tokens
    watch(model).fail(torch.OutOfMemoryError("out of memory"), lambda p: p.number in (9, 10, 14))
    assert tokens_of(generator, **options) == expected
    assert generator.stats.out_of_memory_count == 3 and generator.stats.prefill_tokens > prefilled


def test_ctrl_c_on_any_line_of_the_masks_changes_nothing():
    generator, due, done = make(), [], {}
    asked = [Request("a", id=i, json_schema=schema) for i, schema in enumerate([GOAT, LIST])]
    expected = {completion.id: completion.tokens for completion in generator.run(asked)}

    def interrupt(frame):
        if frame.f_code.co_filename == schema_module.__file__ and due and not due.pop():
            raise KeyboardInterrupt

    interruptions = 0
    for offset in range(0, 64, 8):  # a step runs fewer lines there
        for request in asked:
            generator.submit(request)
        for step in range(60):
            due[:] = [False] + [True] * ((offset + step) % 64)
            try:
                updates = traced(generator.step, interrupt)
            except KeyboardInterrupt:
                interruptions += 1
                updates = generator.step()
            done |= {u.id: u.completion.tokens for u in updates if u.completion}
        assert done == expected
        done.clear()
    assert interruptions > 64
