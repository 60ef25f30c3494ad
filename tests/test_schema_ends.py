"""A JSON schema, where an EOS token is not a special one and so would show in the text."""

import json

import pytest
from texts import EOS, byte_level, text_model

from hf_cb import ContinuousBatchGenerator, Request

pytest.importorskip("llguidance.hf")
TOKENIZER = byte_level()
TOKENIZER.add_tokens(["<end>", "END"])
SPELLED = {word: TOKENIZER.convert_tokens_to_ids(word) for word in ("<end>", "END", "a")}
STRING, NUMBER = {"type": "string", "maxLength": 6}, {"type": "integer", "minimum": 1}


def answer(schema, eos, tokenizer=TOKENIZER, **options):
    """The model would like nothing better than the last of the `eos`."""
    options = {"max_new_tokens": 40, "sequence_bias": [[eos[-1:], 100.0]], **options}
    generator = ContinuousBatchGenerator(text_model(), tokenizer, eos_token_id=eos)
    generator.submit(Request("b", json_schema=schema, **options))
    updates = [update for some in iter(generator.step, []) for update in some]
    assert "".join(update.text for update in updates) == updates[-1].completion.text
    return updates[-1].completion


@pytest.mark.parametrize("word", SPELLED)
@pytest.mark.parametrize("others", [[EOS], []])
def test_it_lands_neither_inside_nor_after_the_value(word, others, either_path):
    for options in {}, {"do_sample": True, "seed": 0}:
        completion = answer(STRING, [*others, SPELLED[word]], **options)
        assert completion.finish_reason == "eos" and isinstance(json.loads(completion.text), str)


def test_a_number_ends_where_the_model_wants_to_end_it():
    completion = answer(NUMBER, [EOS, SPELLED["<end>"]])
    assert completion.finish_reason == "eos" and json.loads(completion.text) in range(1, 10)


def test_forcing_it_is_an_error():
    end = SPELLED["END"]
    completion = answer(NUMBER, [EOS, end], forced_eos_token_id=end, max_new_tokens=2)
    assert completion.finish_reason == "error" and "json_schema" in completion.error


def test_a_schema_needs_one_eos_that_is_special():
    tokenizer = byte_level()
    tokenizer.eos_token = None
    with pytest.raises(ValueError, match=r"needs an `eos_token_id` that is a special token"):
        answer(NUMBER, [SPELLED["a"]], tokenizer)
