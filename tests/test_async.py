"""AsyncBatchGenerator. Where order matters, a test holds the worker at a gate."""

import asyncio
import contextvars
import functools
import threading
from contextlib import aclosing

import pytest
import torch
import zoo
from helpers import alone, make_prompts, shared_model, snapshot, traced
from texts import byte_level, text_model

from hf_cb import AsyncBatchGenerator, ContinuousBatchGenerator, Request

PROMPTS, BUDGETS = make_prompts(4, 9, 2, 7, 5), [7, 6, 1, 2, 4]
ENDLESS = 10**6
PATIENCE = 60  # seconds, after which a test that hangs fails


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), PATIENCE))
        assert "hf-cb" not in [thread.name for thread in threading.enumerate()]

    return run


class Gate:
    """A logits processor that holds the worker at its nth call, until the event loop opens it."""

    def __init__(self, at=1):
        self.loop, self.at, self.calls = asyncio.get_running_loop(), at, 0
        self.reached, self.opened = asyncio.Event(), threading.Event()

    def __call__(self, ids, scores):
        self.calls += 1
        if self.calls == self.at:
            self.loop.call_soon_threadsafe(self.reached.set)
            assert self.opened.wait(PATIENCE)
        return scores


async def let_others_run():
    """Turns of the loop, and no time."""
    for _ in range(5):
        await asyncio.sleep(0)


async def all_are_read(generator):
    """Wait until the requests that have been made lie in the worker's inbox."""
    await let_others_run()
    is_done = threading.Event()
    generator._channel._readings.put(lambda _: is_done.set())
    assert await asyncio.to_thread(is_done.wait, PATIENCE)


def requests():
    return [Request(p, max_new_tokens=b) for p, b in zip(PROMPTS, BUDGETS, strict=True)]


def start(generator, prompt, **options):
    return asyncio.create_task(generator.complete(Request(prompt, **options)))


async def collect(updates):
    return [update async for update in updates]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@on_a_loop
async def test_coroutines_share_one_batch(kind, either_path):
    model = shared_model(kind)
    before, generator = snapshot(model), AsyncBatchGenerator(model, max_batch_size=3)
    assert generator.stats.generated_tokens == 0
    for _ in range(2):
        async with generator:
            done = await asyncio.gather(*map(generator.complete, requests()))
        assert [(c.id, c.tokens) for c in done] == list(enumerate(alone(model, PROMPTS, BUDGETS)))
        assert generator.stats.peak_batch_size == 3 and generator.stats.generated_tokens == 20
        assert snapshot(model) == before


@on_a_loop
async def test_a_late_request_joins_the_running_one_and_the_loop_is_free_meanwhile(model):
    gate = Gate(at=2)
    async with AsyncBatchGenerator(model, max_new_tokens=5) as generator:
        first = start(generator, PROMPTS[0], logits_processor=[gate])
        await gate.reached.wait()
        late = start(generator, PROMPTS[1])
        await all_are_read(generator)
        gate.opened.set()
        assert [(await first).tokens, (await late).tokens] == alone(model, PROMPTS[:2], 5)
        assert (generator.stats.peak_batch_size, generator.stats.decode_steps) == (2, 7)


@on_a_loop
async def test_a_request_that_is_slow_to_read_stalls_no_row(model):
    gate, is_read = Gate(at=2), threading.Event()

    def slowly():
        gate.opened.set()
        assert is_read.wait(PATIENCE)
        yield from PROMPTS[1]

    async with AsyncBatchGenerator(model, max_new_tokens=5) as generator:
        first = start(generator, PROMPTS[0], logits_processor=[gate])
        await gate.reached.wait()
        late = start(generator, slowly())
        await first
        is_read.set()
        assert [(await first).tokens, (await late).tokens] == alone(model, PROMPTS[:2], 5)


@on_a_loop
async def test_nothing_is_read_during_a_pause():
    model = zoo.tiny_model("llama")
    (tokens,) = alone(model, PROMPTS[:1], 5)
    async with AsyncBatchGenerator(model, max_new_tokens=5) as generator:
        async with generator.paused():
            waiting = start(generator, PROMPTS[0])
            await asyncio.sleep(0.05)
            model.generation_config.eos_token_id = tokens[0]
        assert (await waiting).tokens == tokens[:1]


def test_the_loop_runs_nothing_but_the_messages():
    files = set()

    async def use():
        async with AsyncBatchGenerator(text_model(), byte_level(), max_new_tokens=3) as generator:
            assert (await generator.complete(Request([{"role": "user", "content": "Hi"}]))).text
            await collect(generator.stream(Request("goat", stop_strings="#", top_k=3)))

    traced(lambda: asyncio.run(use()), lambda frame: files.add(frame.f_code.co_filename))
    names = {file.rpartition("/")[2] for file in files}
    assert names == {"asynchronous.py", "worker.py", "request.py"}


@on_a_loop
async def test_streams_add_up_to_the_completions():
    model, tokenizer, texts = text_model(), byte_level(), ["a goat", "café"]
    async with AsyncBatchGenerator(model, tokenizer, max_new_tokens=12) as generator:
        streams = await asyncio.gather(*(collect(generator.stream(Request(t))) for t in texts))
    expected = alone(model, list(map(tokenizer.encode, texts)), 12)
    for updates, tokens in zip(streams, expected, strict=True):
        assert [update.token for update in updates] == tokens
        assert [bool(update.completion) for update in updates] == [False] * 11 + [True]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        assert "".join(update.text for update in updates) == updates[-1].completion.text == text


@pytest.mark.parametrize("how", ["cancel", "close", "break"])
@on_a_loop
async def test_giving_up_frees_the_row_and_the_id(model, how):
    gate = Gate(at=3)
    endless = Request(PROMPTS[0], id="one", max_new_tokens=ENDLESS, logits_processor=[gate])
    async with AsyncBatchGenerator(model, max_batch_size=1, max_new_tokens=4) as generator:
        if how == "cancel":
            task = asyncio.create_task(generator.complete(endless))
            await gate.reached.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        elif how == "close":
            async with aclosing(generator.stream(endless)) as updates:
                await anext(updates)
                await gate.reached.wait()
        else:
            async for _ in generator.stream(endless):
                await gate.reached.wait()
                break
        await let_others_run()
        again = start(generator, PROMPTS[1], id="one")
        await all_are_read(generator)
        gate.opened.set()
        assert [(await again).tokens] == alone(model, PROMPTS[1:2], 4)
        assert gate.calls == 3 and generator.stats.generated_tokens == 3 + 4


@on_a_loop
async def test_a_task_that_is_cancelled_before_its_turn_costs_nothing(model):
    gate, never = Gate(), Gate(at=None)
    async with AsyncBatchGenerator(model, max_new_tokens=2) as generator:
        first = start(generator, PROMPTS[0], logits_processor=[gate])
        await gate.reached.wait()
        second = start(generator, PROMPTS[1], logits_processor=[never])
        await let_others_run()
        second.cancel()
        await let_others_run()
        gate.opened.set()
        await first
        assert never.calls == 0 and generator.stats.prefill_tokens == len(PROMPTS[0])


def broken(*_):
    raise KeyError("grammar")


@on_a_loop
async def test_one_failing_request_fails_alone(model):
    bad = {
        "token id 999": Request([999]),
        "tokenizer": Request("text"),
        "temprature": Request([4], temprature=1.0),
        "ids must differ": Request([4], id=0),
        "hf_cb.Request": [4],
        "grammar": Request([4], logits_processor=[broken]),
    }
    async with AsyncBatchGenerator(model, max_new_tokens=2) as generator:
        unreadable = Request(map(broken, [4]))
        asked = map(generator.complete, [*requests(), *bad.values(), unreadable])
        *done, raised = await asyncio.gather(*asked, return_exceptions=True)
        (update,) = await collect(generator.stream(Request([])))
    assert [completion.tokens for completion in done[:5]] == alone(model, PROMPTS, BUDGETS)
    for message, completion in zip(bad, done[5:], strict=True):
        assert completion.finish_reason == "error" and message in completion.error
    assert isinstance(raised, KeyError) and "empty" in update.completion.error


@on_a_loop
async def test_an_error_of_the_model_reaches_every_waiter_and_later_requests_run(watch):
    model = zoo.tiny_model("llama")
    async with AsyncBatchGenerator(model, max_batch_size=2, max_new_tokens=3) as generator:
        watch(model).fail_next(KeyError())
        waiters = [*map(generator.complete, requests()), collect(generator.stream(Request([4])))]
        errors = await asyncio.gather(*waiters, return_exceptions=True)
        assert [type(error) for error in errors] == [KeyError] * 6
        after = await generator.complete(Request(PROMPTS[0]))
    assert [after.tokens] == alone(model, PROMPTS[:1], 3)


@pytest.mark.parametrize("is_cancelled", [False, True])
@on_a_loop
async def test_leaving_the_block_ends_the_worker_and_answers_those_who_wait(model, is_cancelled):
    gate, tasks = Gate(at=3), []
    generator = AsyncBatchGenerator(model, max_batch_size=1, max_new_tokens=ENDLESS)

    async def block():
        async with generator:
            tasks.append(start(generator, PROMPTS[1], logits_processor=[gate]))
            tasks.append(start(generator, PROMPTS[0]))
            await gate.reached.wait()

    leaving = asyncio.create_task(block())
    await gate.reached.wait()
    await let_others_run()
    while generator._channel._inbox.empty():  # the order to end goes through the reader
        await asyncio.sleep(0.001)
    if is_cancelled:
        leaving.cancel()
        await let_others_run()
    assert not leaving.done()  # the model is still in use
    gate.opened.set()
    await asyncio.wait([leaving])
    assert leaving.cancelled() == is_cancelled
    ends = [(c.finish_reason, c.tokens) for c in await asyncio.gather(*tasks)]
    assert ends == [("cancelled", alone(model, PROMPTS[1:2], 3)[0]), ("cancelled", [])]


@pytest.mark.parametrize(
    "bad",
    [{"max_batch_size": 0}, {"token_healing": True}, {"progress_bar": True}, {"json_schema": 3}],
)
@on_a_loop
async def test_bad_defaults_raise_on_entry(model, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        async with AsyncBatchGenerator(model, **bad):
            pytest.fail("entered")


@on_a_loop
async def test_it_serves_only_its_block_and_its_loop(model):
    generator, request = AsyncBatchGenerator(model, max_new_tokens=1), Request([4])
    with pytest.raises(RuntimeError, match="inside its `async with`"):
        await generator.complete(request)
    async with generator:
        with pytest.raises(RuntimeError, match="already"):
            await generator.__aenter__()
        with pytest.raises(RuntimeError, match="event loop"):
            await asyncio.to_thread(asyncio.run, generator.complete(request))
        assert (await generator.complete(request)).tokens
    with pytest.raises(RuntimeError, match="inside its `async with`"):
        await collect(generator.stream(request))


@pytest.mark.parametrize("is_on", [False, True])
@on_a_loop
async def test_the_worker_takes_on_the_modes_of_the_entry(model, is_on):
    seen, variable = set(), contextvars.ContextVar("variable")
    variable.set("the user's")

    def look(ids, scores):
        seen.add((torch.is_inference_mode_enabled(), variable.get()))
        return scores

    request, generator = Request(PROMPTS[0], logits_processor=[look]), AsyncBatchGenerator(model)
    (plain,) = ContinuousBatchGenerator(model).run([Request(PROMPTS[0])])
    with torch.inference_mode(is_on), torch.autocast(zoo.DEVICE, torch.bfloat16, enabled=is_on):
        (expected,) = ContinuousBatchGenerator(model).run([Request(PROMPTS[0])])
        await generator.__aenter__()
    try:
        completion = await generator.complete(request)
    finally:
        await generator.__aexit__()
    assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-5)
    assert (completion.logprobs != pytest.approx(plain.logprobs, abs=1e-5)) == is_on
    assert seen == {(is_on, "the user's")}
