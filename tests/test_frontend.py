"""The front end reads requests with no weights, beside a running model, and under a config that changes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import texts
import torch
import zoo
from helpers import alone, make_prompts
from transformers import GenerationConfig

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.api.frontend import Frontend
from hf_cb.model.host import lock_of

pytestmark = pytest.mark.core
PROMPT, OTHER = make_prompts(6, 4)
CHAT = [{"role": "user", "content": "hello"}]


def finish(generator, request):
    """By hand, so that the generator is not reset."""
    id = generator.submit(request)
    while True:
        for update in generator.step():
            if update.id == id and update.completion:
                return update.completion


def test_it_needs_no_weights_and_does_not_wait_for_the_model():
    model, tokenizer = copy.deepcopy(texts.text_model()).to("meta"), texts.byte_level()
    frontend = Frontend(model, tokenizer, max_new_tokens=5, stop_strings="x", do_sample=True)
    with ThreadPoolExecutor(1) as other, lock_of(model):
        job = other.submit(frontend.read, Request(CHAT, top_k=3), "a").result(timeout=60).job
        error = other.submit(frontend.read, Request([10**6]), "b").exception(timeout=60)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert (list(job.prompt.ids), job.options.budget) == (ids, 5)
    assert "request 'b' has token id 1000000" in str(error)


@pytest.mark.parametrize("is_idle", [True, False])
@pytest.mark.parametrize("change", ["in place", "replaced", "of the defaults", "a list"])
def test_a_request_gets_the_generation_config_as_it_is_now(change, is_idle, either_path):
    model, own = zoo.tiny_model("llama"), GenerationConfig()
    model.generation_config.eos_token_id = [zoo.PAD]
    defaults = {"generation_config": own} if change == "of the defaults" else {}
    generator = ContinuousBatchGenerator(model, max_new_tokens=6, **defaults)
    if not is_idle:
        generator.submit(Request(OTHER, max_new_tokens=40))
    before = finish(generator, Request(PROMPT)).tokens
    if change == "replaced":
        model.generation_config = copy.deepcopy(model.generation_config)
    if change == "a list":
        model.generation_config.eos_token_id.append(before[2])
    else:
        defaults.get("generation_config", model.generation_config).eos_token_id = before[2]
    done = finish(generator, Request(PROMPT))
    assert [done.tokens] == alone(model, [PROMPT], 6, **defaults) and done.finish_reason == "eos"


@pytest.mark.parametrize("is_idle", [True, False])
def test_a_request_gets_the_vocabulary_as_it_is_now(is_idle, either_path):
    model = zoo.tiny_model("llama")
    generator = ContinuousBatchGenerator(model, max_new_tokens=4, repetition_penalty=1.2)
    if not is_idle:
        generator.submit(Request(OTHER, max_new_tokens=40))
    finish(generator, Request(PROMPT))
    model.resize_token_embeddings(zoo.VOCAB + 8, mean_resizing=False)
    prompt, bias = [*PROMPT, zoo.VOCAB + 7], {zoo.VOCAB + 1: 100}
    expected = alone(model, [prompt], 4, repetition_penalty=1.2)
    assert [finish(generator, Request(prompt)).tokens] == expected
    assert finish(generator, Request(prompt, logit_bias=bias)).tokens == [zoo.VOCAB + 1] * 4
    generator.reset()
    finish(generator, Request(prompt))
    model.resize_token_embeddings(zoo.VOCAB)
    with pytest.raises(ValueError, match=f"token id {zoo.VOCAB + 7}"):
        generator.submit(Request(prompt))


def test_a_stop_string_that_is_a_new_token():
    model, tokenizer = texts.text_model(), copy.deepcopy(texts.byte_level())
    generator = ContinuousBatchGenerator(model, tokenizer, max_new_tokens=3, stop_strings="<stop>")
    finish(generator, Request("a"))
    tokenizer.add_tokens(["<stop>"])
    done = finish(generator, Request("a", logit_bias={len(tokenizer) - 1: 100}))
    assert (done.text, done.finish_reason) == ("<stop>", "stop")


NO_IDS = [b"hello", bytearray(b"hi"), memoryview(b"hi"), {5, 6}, frozenset([5]), {5: 6}.keys()]
NO_IDS += [[True, False], np.array([True]), torch.tensor([True, True])]


@pytest.mark.parametrize("prompt", NO_IDS, ids=lambda prompt: type(prompt).__name__)
def test_what_only_looks_like_token_ids_is_refused(model, prompt):
    generator = ContinuousBatchGenerator(model)
    with pytest.raises(ValueError, match=f"needs one prompt.*this {type(prompt).__name__} is"):
        generator.submit(Request(prompt))
    with pytest.raises(ValueError, match="two flat lists of token ids"):
        generator.score([([5], prompt)])


def test_nothing_is_kept_of_ids_that_have_finished(model):
    generator = ContinuousBatchGenerator(model, max_new_tokens=1)

    for id in range(200):
        finish(generator, Request([5], id=10**12 + 7 * id))
    numbering = generator._started[1]
    assert len(pickle.dumps(numbering)) < 200 and len(generator._requests) <= 1
    assert generator.submit(Request([5])) == 200
