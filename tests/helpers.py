"""Ways to call the product and its reference."""

import gc
import random
import sys
from functools import cache
from pathlib import Path

import torch
import zoo
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import hf_cb
from hf_cb.core.job import Job
from hf_cb.core.options import JobOptions
from hf_cb.core.prompt import Prompt

PACKAGE = str(Path(hf_cb.__file__).parent)
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
shared_model = cache(zoo.tiny_model)  # for tests that leave it as they found it


@cache
def real_tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL, padding_side="left")


def real_model(dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype)


def make_prompts(*widths, seed=0):
    draw = random.Random(seed)
    return [[draw.randrange(3, zoo.VOCAB) for _ in range(width)] for width in widths]


def make_job(id, ids, *options, tokens=(), **named):
    return Job(id, Prompt(f"row {id}", tuple(ids)), JobOptions(*options, **named), list(tokens))


def tensor(values):
    return torch.tensor(values, device=zoo.DEVICE)


def pad(prompts, side="left", value=zoo.PAD):
    width = max(map(len, prompts))

    def fill(row, filler):
        padding = [filler] * (width - len(row))
        return padding + row if side == "left" else row + padding

    ids, mask = [fill(p, value) for p in prompts], [fill([1] * len(p), 0) for p in prompts]
    return {"input_ids": tensor(ids), "attention_mask": tensor(mask)}


def continuous(model, prompts, **options):
    options = {"max_batch_size": 2, "return_dict_in_generate": True, **options}
    return model.generate(**pad(prompts), strategy="continuous", **options)


def completions(output):
    start = output.sequences.shape[1] - max(output.lengths)
    return [
        row[start : start + length]
        for row, length in zip(output.sequences.tolist(), output.lengths, strict=True)
    ]


def alone(model, prompts, max_new_tokens, **options):
    """The reference."""
    budgets = (
        max_new_tokens if isinstance(max_new_tokens, list) else [max_new_tokens] * len(prompts)
    )
    return [
        model.generate(**pad([prompt]), max_new_tokens=budget, **options)[0, len(prompt) :].tolist()
        for prompt, budget in zip(prompts, budgets, strict=True)
    ]


def assert_as_alone(
    model,
    prompts,
    max_new_tokens,
    max_batch_size=2,
    reference=None,
    equal_nan=False,
    ours=None,
    **options,
):
    """Tokens and scores, step by step. Rows may part only where the reference's top two scores are a near-tie."""
    options |= {"return_dict_in_generate": True, "output_scores": True}
    output = continuous(
        model,
        prompts,
        max_new_tokens=max_new_tokens,
        max_batch_size=max_batch_size,
        **options | (ours or {}),
    )
    budgets = (
        max_new_tokens if isinstance(max_new_tokens, list) else [max_new_tokens] * len(prompts)
    )
    for row, (prompt, answer) in enumerate(zip(prompts, completions(output), strict=True)):
        stock = (reference() if reference else model).generate(
            **pad([prompt]), max_new_tokens=budgets[row], **options
        )
        expected = stock.sequences[0, len(prompt) :].tolist()
        for step, (token, true) in enumerate(zip(answer, expected, strict=False)):
            scores = stock.scores[step][0]
            torch.testing.assert_close(
                output.scores[step][row], scores, atol=2e-3, rtol=1e-3, equal_nan=equal_nan
            )
            if token != true:
                assert scores[true] - scores[token] < 1e-4, (
                    f"row {row} parts from the reference at step {step}"
                )
                break
        else:
            assert answer == expected
    return output


def workspace_of(generator):
    return generator._started[0].engine._work


def assert_cache_is_a_fresh_prefill(generator):
    """The pieces and the span of each row hold its own job's keys and values."""
    engine, model = workspace_of(generator), generator.model
    for job, placement in engine.scheduler.running.items():
        fresh, known = DynamicCache(config=model.config), job.length - 1
        with torch.no_grad():
            model(tensor([job.history()[:known]]), past_key_values=fresh)
        with_keys = [one for one in fresh.layers if getattr(one, "keys", None) is not None]
        for (_, layer), theirs in zip(
            sorted(engine.runner.pools.layers.items()), with_keys, strict=False
        ):
            store = engine.scheduler.layout.stores[layer.pool]
            extents = (
                [*store.read(placement.pieces, 0, placement.span_start), placement.span]
                if placement.span
                else store.read(placement.pieces, 0, known)
            )
            slots = [slot + i for slot, _, size in extents for i in range(size)]
            for ours, true in (
                (layer.keys, theirs.keys),
                (layer.values, theirs.values),
            ):
                torch.testing.assert_close(ours[:, slots], true[0], atol=1e-3, rtol=1e-3)


def teacher_forced(model, prompt, tokens, temperature=1.0):
    with torch.no_grad():
        logits = model(tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1).gather(1, tensor(tokens)[:, None])[:, 0]


def traced(action, on_line):
    """Calls `on_line(frame)` before each line of ours that the action runs."""

    def trace(frame, event, _):
        if event == "line":
            on_line(frame)
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        return action()
    finally:
        sys.settrace(None)


def snapshot(model):
    """All that a call could leave changed."""
    return [
        (
            name,
            sorted(vars(m)),
            m.training,
            vars(m).get("forward"),
            len(m._forward_hooks),
            len(m._forward_pre_hooks),
        )
        for name, m in model.named_modules()
    ], (
        model.config._attn_implementation,
        model.config.to_dict(),
        model.generation_config.to_dict(),
    )


def alive(*kinds):
    """Hold on to the result, so that no later object takes one of its ids."""
    return {id(thing): thing for thing in gc.get_objects() if type(thing) in kinds}
