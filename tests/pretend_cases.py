"""These run on the pretend device, in the process that test_pretend_device.py starts."""

import copy
import dataclasses
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import zoo
import zoo_media
from helpers import make_prompts, pad
from peft import LoraConfig, get_peft_model
from pretend_device import (
    DEVICE,
    Factories,
    PythonValues,
    Tally,
    fetched,
    moved,
    pinned_like,
    sent,
    tally,
)
from texts import byte_level, new_text_model

import hf_cb
from hf_cb.cache import memory
from hf_cb.decoding import Sampler
from hf_cb.engine import Engine

memory.COPIES_BEHIND.add("pretend")
memory._pinned_like = pinned_like


@contextmanager
def pretending():
    with PythonValues(), Factories(), torch.no_grad():
        yield


def tokens_on_both(kind, options):
    """The tokens on the CPU, those on the device, and the stats there."""
    if kind in zoo_media.VISION_TYPES or kind in ("t5", "bart"):
        model = zoo_media.tiny_model(kind)
        batch = zoo_media.collate(model, zoo_media.rows(model)[:4])
    else:
        model, batch = zoo.tiny_model(kind), pad(make_prompts(9, 3, 14, 5))
    if "adapter_names" in options:
        config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        model = get_peft_model(model, config, adapter_name="a").eval()
    options = {
        "max_new_tokens": 12,
        "max_batch_size": 3,
        "return_dict_in_generate": True,
        **options,
    }
    other = moved(copy.deepcopy(model))
    expected = model.generate(**batch, strategy="continuous", **options).sequences
    with pretending():
        output = other.generate(**sent(dict(batch)), strategy="continuous", **options)
    return expected.tolist(), fetched(output.sequences).tolist(), output.stats


def in_bursts(kind, options, is_a_run=False):
    """`tokens_on_both`, and then the bursts of a warm call, its waits, and those of them that stall."""
    bursts, send = [], Sampler.send
    with patch.dict(os.environ, HF_CB_ACCELERATORS="bursts,no-numba,no-products"):
        found = tokens_on_both(kind, options)
        model, prompts = moved(zoo.tiny_model("llama")), make_prompts(*range(3, 23))
        batch, budgets, options = (
            sent(pad(prompts)),
            range(20, 60, 2),
            {"max_batch_size": 6} | options,
        )
        generator = hf_cb.ContinuousBatchGenerator(model, **options if is_a_run else {})

        def call():
            if is_a_run:
                pairs = zip(prompts, budgets, strict=True)
                return list(generator.run(hf_cb.Request(p, max_new_tokens=n) for p, n in pairs))
            options.update(strategy="continuous", max_new_tokens=list(budgets))
            return model.generate(**batch, **options)

        tally_of(call)
        step, during = Engine.step, Tally()

        def counted(*arguments, **keywords):
            before = dataclasses.replace(tally)
            jobs = step(*arguments, **keywords)
            during.waits += tally.waits - before.waits
            during.stalls += tally.stalls - before.stalls
            return jobs

        with (
            patch.object(Engine, "step", counted),
            patch.object(Sampler, "send", lambda s: bursts.append(1) or send(s)),
        ):
            tally_of(call)
    return *found, len(bursts), during.waits, during.stalls


def tally_of(action):
    before = dataclasses.replace(tally)
    with pretending():
        action()
    return tally.operations - before.operations, tally.waits - before.waits


def never(ids, scores):
    return False


OPTIONS = {
    "equal": lambda row: {
        "presence_penalty": 0.5,
        "repetition_penalty": 1.1,
        "top_k": 5,
        "top_p": 0.9,
        "min_new_tokens": 20,
    },
    "own": lambda row: {
        "presence_penalty": row / 100,
        "frequency_penalty": row / 200,
        "logit_bias": {row: 1.0},
        "repetition_penalty": 1 + row / 100,
        "top_k": 1 + row,
        "top_p": 0.5 + row / 400,
        "min_new_tokens": 20 + row,
    },
    "criterion": lambda row: OPTIONS["equal"](row) | {"stopping_criteria": [never]},
}


def one_step(name, rows, ends_a_prompt=False):
    """The operations and the waits of a step of so many requests."""
    generator = hf_cb.ContinuousBatchGenerator(
        moved(zoo.tiny_model("llama")), do_sample=True, max_new_tokens=30
    )
    with pretending():
        for row, prompt in enumerate(make_prompts(*[6] * rows)):
            generator.submit(hf_cb.Request(prompt, **OPTIONS[name](row)))
        for _ in range(4):
            generator.step()
        if ends_a_prompt:
            generator.submit(hf_cb.Request([5, 6, 7], **OPTIONS[name](1)))
    return tally_of(generator.step)


def one_step_of_the_harness(rows):
    """It is the difference that one more token makes."""
    from lm_eval.api.instance import Instance

    from hf_cb.lm_eval import ContinuousLM

    model = new_text_model()
    harness = ContinuousLM(pretrained=model, tokenizer=byte_level())
    moved(model)
    harness._device = DEVICE

    def generate(budget):
        options = {"until": ["never met", "nor this"], "max_gen_toks": budget}
        requests = [
            Instance("generate_until", {}, (f"{row:03}", options), row) for row in range(rows)
        ]
        return tally_of(lambda: harness.generate_until(requests))

    _, short, long = map(generate, (2, 4, 5))  # the first has the probe
    return long[0] - short[0], long[1] - short[1]


def scoring(length):
    generator = hf_cb.ContinuousBatchGenerator(moved(zoo.tiny_model("llama")))
    pairs = [(one[:5], one[5:]) for one in make_prompts(*[5 + length] * 64)]
    tally_of(lambda: generator.score(pairs[:2]))  # the probe
    return tally_of(lambda: generator.score(pairs))


def runner_of_a_lone_prompt():
    from hf_cb.backends.cpu import target
    from hf_cb.probe import verdicts

    with pytest.MonkeyPatch.context() as patches, pretending():
        patches.delenv("HF_CB_ACCELERATORS", raising=False)
        patches.setattr(verdicts, "MIN_WEIGHTS", 0)
        patches.setattr(target, "MIN_SECONDS", 0)
        model, batch = moved(zoo.tiny_model("llama")), sent(pad(make_prompts(5)))
        model.generate(**batch, strategy="continuous", max_new_tokens=40)
    return hf_cb.last_stats(model).runner


def wrong_on_purpose():
    """The device must notice what it is there for."""
    with pretending(), pytest.raises(AssertionError, match="two devices"):
        sent(torch.ones(2)) + torch.ones(2)
    values = sent(torch.ones(2))
    with pretending():
        early = pinned_like(values).copy_(values, non_blocking=True)
        assert early.isnan().all()
        source = pinned_like(values).fill_(1)
        values.copy_(source, non_blocking=True)
        source.zero_()
        with pytest.raises(AssertionError, match="reused"):
            values.tolist()
        assert early.tolist() == [1, 1]
    return [
        tally_of(action)
        for action in (lambda: values + 1, lambda: values[[0]], lambda: bool(values[0]))
    ]
