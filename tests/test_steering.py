"""`steer`, `capture` and `output_hidden_states`, against hooks on stock and plain forward passes."""

import random
from contextlib import ExitStack, contextmanager

import pytest
import torch
import zoo
import zoo_media
from helpers import alone, completions, continuous, make_prompts, pad, snapshot, tensor
from programs import run_here

import hf_cb
from hf_cb.replay.replayer import Replayer

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS, BUDGETS = make_prompts(20, 5, 11, 1, 7), [5, 8, 3, 6, 1]
LAYER, LATER = "model.layers.1", "model.layers.2"


def vector(seed, width=zoo.HIDDEN):
    return torch.randn(width, generator=torch.Generator().manual_seed(seed)).to(zoo.DEVICE)


@contextmanager
def as_hooks(model, steer, seen=None, capture=()):
    """The reference: the same edits as forward hooks, for one unpadded row."""

    def hook_for(name):
        done = 0

        def hook(_, inputs, output):
            nonlocal done
            hidden = output[0] if isinstance(output, tuple) else output
            rows, how = hidden[0], (steer or {}).get(name)
            positions = torch.arange(done, done := done + len(rows), device=rows.device)
            if how is not None:
                rows = how(rows.clone(), positions) if callable(how) else rows + how
            if name in capture:
                seen[name] = rows.cpu()
            return (rows[None], *output[1:]) if isinstance(output, tuple) else rows[None]

        return hook

    with ExitStack() as stack:
        for name in {*(steer or ()), *capture}:
            stack.enter_context(model.get_submodule(name).register_forward_hook(hook_for(name)))
        yield


def steered_alone(model, prompts, budgets, steers):
    answers = []
    for prompt, budget, steer in zip(prompts, budgets, steers, strict=True):
        with as_hooks(model, steer):
            answers += alone(model, [prompt], budget)
    return answers


def forward_pass(model, ids, capture, steer=None):
    with as_hooks(model, steer, seen := {}, capture), torch.no_grad():
        model(tensor([ids]), use_cache=False)
    return seen


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


def doubling(hidden, positions):
    hidden[positions % 3 == 0] *= 2
    return hidden


@pytest.mark.core
@pytest.mark.sample(6)
@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("llama", LAYER, "model.layers.2.self_attn"),
        ("gemma3_text", "model.embed_tokens", "model.norm"),
        ("lfm2", LAYER, LATER),
        ("bloom", "transformer.h.0", "transformer.h.2.mlp"),
        ("qwen3_moe", "model.layers.0.mlp", LATER),
    ],
)
def test_each_row_is_as_alone_under_the_same_edit_as_a_hook(kind, first, second, either_path):
    model = zoo.tiny_model(kind)
    steers = [
        {first: vector(0)},
        None,
        {first: doubling, second: vector(1)},
        {second: vector(2)},
        {first: vector(3), second: doubling},
    ]
    continuous(model, PROMPTS, max_new_tokens=1)
    before = snapshot(model)
    output = continuous(
        model, PROMPTS, max_new_tokens=BUDGETS, steer=steers, capture=[first, second],
        prefill_chunk_size=8, max_batch_size=3, allow_fallback=False,
    )  # fmt: skip
    assert snapshot(model) == before
    answers = completions(output)
    assert (
        answers == steered_alone(model, PROMPTS, BUDGETS, steers) != alone(model, PROMPTS, BUDGETS)
    )
    for row, (prompt, answer, steer) in enumerate(zip(PROMPTS, answers, steers, strict=True)):
        ours = {name: rows[row] for name, rows in output.activations.items()}
        assert_close(ours, forward_pass(model, prompt + answer[:-1], [first, second], steer))
    if either_path == "always" and kind in ("llama", "gemma3_text") and zoo.DEVICE == "cpu":
        assert output.stats.replayed_steps == output.stats.decode_steps


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_head_is_steered_and_captured_at_every_position(kind, either_path):
    model, steer = zoo.tiny_model(kind), {"lm_head": 3 * vector(0, zoo.VOCAB)}
    output = continuous(model, PROMPTS, max_new_tokens=4, steer=steer, capture=["lm_head"])
    assert completions(output) == steered_alone(model, PROMPTS, [4] * 5, [steer] * 5)
    expected = forward_pass(model, PROMPTS[0] + completions(output)[0][:-1], ["lm_head"], steer)
    assert_close(output.activations["lm_head"][0], expected["lm_head"])


def test_a_module_whose_output_has_heads(either_path):
    model, name = zoo.tiny_model("gemma3_text"), "model.layers.1.self_attn.q_norm"
    steer = vector(0)
    output = continuous(model, PROMPTS, max_new_tokens=4, steer={name: steer}, capture=[name])

    def hook(_, inputs, heads):
        seen.append(heads + steer.view(4, 1, 16))
        return seen[-1]

    seen = []
    with model.get_submodule(name).register_forward_hook(hook):
        assert completions(output) == alone(model, PROMPTS, 4)
    assert_close(output.activations[name][0][:20], seen[0][0].transpose(0, 1).flatten(1).cpu())


def test_only_the_last_prompt_token_is_edited_once_for_each_request(model, either_path):
    prompts, calls = make_prompts(20, 5), []

    def at(last):
        def edit(hidden, positions):
            calls.extend([last] * positions.tolist().count(last))
            return hidden + 5 * vector(0) * (positions == last)[:, None]

        return {LAYER: edit}

    output = continuous(
        model, prompts, max_new_tokens=4, steer=[at(19), at(4)], prefill_chunk_size=8
    )
    assert sorted(calls) == [4, 19]
    assert completions(output) == steered_alone(model, prompts, [4, 4], [at(19), at(4)])


@pytest.mark.sample(4)
@pytest.mark.parametrize("kind", ["llama", "bamba"])
@pytest.mark.parametrize("positions", ["all", "last_prompt", "answer"])
def test_every_position_is_captured_once_behind_a_shared_or_kept_prefix(
    kind, positions, either_path
):
    model, (prefix,) = zoo.tiny_model(kind), make_prompts(60)
    prompts = [prefix + prompt for prompt in PROMPTS[:3]] + [prefix] * 2
    options = {"max_new_tokens": 4, "keep_cache": True}
    continuous(model, prompts, **options)
    output = continuous(model, prompts, capture=[LAYER], capture_positions=positions, **options)
    assert (output.stats.reused_tokens > 0) == (positions != "all") or kind == "bamba"
    for prompt, answer, ours in zip(
        prompts, completions(output), output.activations[LAYER], strict=True
    ):
        width = len(prompt)
        part = {
            "all": slice(None),
            "last_prompt": slice(width - 1, width),
            "answer": slice(width, None),
        }
        assert_close(
            ours, forward_pass(model, prompt + answer[:-1], [LAYER])[LAYER][part[positions]]
        )


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_row_that_waits_and_is_prefilled_again(kind, watch, either_path):
    model, steer = zoo.tiny_model(kind), {LAYER: vector(0)}
    watch(model).fail(torch.OutOfMemoryError("out of memory"), lambda one: one.number in (6, 7))
    options = {"max_new_tokens": 9, "steer": steer, "capture": [LATER], "max_batch_size": 4}
    output = continuous(model, PROMPTS, **options)
    assert output.stats.out_of_memory_count and output.stats.prefill_tokens > sum(map(len, PROMPTS))
    for prompt, answer, ours in zip(
        PROMPTS, completions(output), output.activations[LATER], strict=True
    ):
        assert_close(ours, forward_pass(model, prompt + answer[:-1], [LATER], steer)[LATER])


def test_keys_are_shared_only_under_equal_vectors(model, either_path):
    (prompt,), mine = make_prompts(40), vector(0)
    steers = [{LAYER: mine}, {LAYER: vector(0)}, {LAYER: -mine}, {LATER: mine}, None]
    options = {"max_new_tokens": 4, "keep_cache": True}
    output = continuous(model, [prompt] * 5, steer=steers, **options)
    assert output.stats.prefill_tokens == 4 * 40
    assert completions(output) == steered_alone(model, [prompt] * 5, [4] * 5, steers)
    mine *= 3
    output = continuous(model, [prompt] * 2, steer=steers[:2], **options)
    assert completions(output) == steered_alone(model, [prompt] * 2, [4] * 2, steers[:2])
    assert output.stats.reused_tokens == 39


def test_a_sweep_over_layers_and_strengths_is_recorded_once(monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    model, made, record = zoo.tiny_model("llama"), [], Replayer._record
    monkeypatch.setattr(Replayer, "_record", lambda *a: made.append(1) or record(*a))
    for seed in range(2):
        steers = [{f"model.layers.{i % 4}": i * vector(seed)} for i in range(5)]
        output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, steer=steers)
        assert completions(output) == steered_alone(model, PROMPTS, BUDGETS, steers)
    assert len(made) == (zoo.DEVICE == "cpu")


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(12))
def test_requests_that_come_and_go_with_any_taps(seed, either_path):
    draw = random.Random(seed)
    model = zoo.tiny_model(["llama", "gemma2", "lfm2"][seed % 3])
    default = {LATER: vector(9)}
    generator = hf_cb.ContinuousBatchGenerator(
        model, max_batch_size=3, max_new_tokens=5, keep_cache=seed % 2 == 0, steer=default
    )
    (prefix,), requests, done = make_prompts(30), [], {}
    for _ in range(40):
        if len(requests) < 8 and draw.random() < 0.6:
            steer = draw.choice([None, {}, {LAYER: vector(draw.randrange(2))}, {LAYER: doubling}])
            prompt = prefix[: draw.choice([0, 30])] + draw.choice(PROMPTS)
            requests.append(
                hf_cb.Request(prompt, steer=steer, capture=draw.choice([None, [LATER]]))
            )
            generator.submit(requests[-1])
        done |= {update.id: update.completion for update in generator.step() if update.completion}
    for id, request in enumerate(requests):
        prompt, steer = request.prompt_ids, request.options["steer"]
        steer = default if steer is None else steer
        assert [done[id].tokens] == steered_alone(model, [prompt], [5], [steer])
        capture, ids = request.options["capture"], prompt + done[id].tokens[:-1]
        assert_close(done[id].activations, capture and forward_pass(model, ids, capture, steer))


@pytest.mark.parametrize("edit", [lambda h, p: 1 / 0, lambda h, p: h[:, :3], lambda h, p: None])
def test_a_function_that_fails_ends_only_its_request(edit, model, either_path):
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3, prefill_chunk_size=8)
    requests = [hf_cb.Request(PROMPTS[0], steer={LAYER: edit}), hf_cb.Request(PROMPTS[1])]
    bad, good = generator.run(requests, ordered=True)
    assert (bad.finish_reason, bad.tokens) == ("error", []) and "`steer` raised" in bad.error
    assert [good.tokens] == alone(model, PROMPTS[1:2], 3)
    with pytest.raises((ZeroDivisionError, ValueError)):
        continuous(model, PROMPTS, max_new_tokens=3, steer={LAYER: edit})


@pytest.mark.parametrize("positions", ["all", "last_prompt", "answer"])
def test_scores(positions, model, either_path):
    (context,), steers = make_prompts(30), [{LAYER: vector(0)}, {LAYER: doubling}, None]
    pairs = [(context, answer) for answer in PROMPTS[1:4]]
    generator = hf_cb.ContinuousBatchGenerator(model, capture=[LATER])
    scores = generator.score(pairs, steer=steers, capture_positions=positions)
    part = {"all": slice(None), "last_prompt": slice(29, 30), "answer": slice(30, None)}[positions]
    for (_, answer), steer, score in zip(pairs, steers, scores, strict=True):
        seen = forward_pass(model, context + answer[:-1], [LATER, "lm_head"], steer)
        expected = seen["lm_head"][29:].log_softmax(-1)[range(len(answer)), answer]
        assert_close(torch.tensor(score.logprobs), expected)
        assert_close(score.activations, {LATER: seen[LATER][part]})


@pytest.mark.core
@pytest.mark.sample(4)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "lfm2"])
def test_hidden_states_keep_refill_in_stocks_layout(kind, either_path):
    model = zoo.tiny_model(kind)
    options = {"output_hidden_states": True, "return_dict_in_generate": True}
    output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, allow_fallback=False, **options)
    assert len(output.hidden_states) == 8
    for row, (prompt, budget) in enumerate(zip(PROMPTS, BUDGETS, strict=True)):
        stock = model.generate(**pad([prompt]), max_new_tokens=budget, **options).hidden_states
        for layer in range(len(stock[0])):
            ours = torch.cat([step[layer][row] for step in output.hidden_states])
            real = slice(20 - len(prompt), 19 + budget)
            assert_close(ours[real], torch.cat([step[layer][0] for step in stock]))
            assert not ours[: real.start].any() and not ours[real.stop :].any()
    assert [len(step) for step in output.hidden_states] == [len(stock[0])] * 8
    if either_path == "always" and kind != "lfm2" and zoo.DEVICE == "cpu":
        assert output.stats.live_reason is None


def test_stocks_steps_are_steered_too(model):
    """A hook that collects costs refill, and sees the module's output before it is steered."""
    seen, steer = [], {LAYER: vector(0)}
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4)
    request = hf_cb.Request(PROMPTS[0], steer=steer, capture=[LATER])
    with model.model.norm.register_forward_hook(lambda *call: seen.append(call[2].shape[1])):
        with pytest.warns(UserWarning, match="`capture` and `steer`"):
            (done,) = generator.run([request])
        assert seen == [20, 1, 1, 1]
    assert [done.tokens] == steered_alone(model, PROMPTS[:1], [4], [steer])
    assert_close(
        done.activations, forward_pass(model, PROMPTS[0] + done.tokens[:-1], [LATER], steer)
    )


def test_the_decoder_of_an_encoder_decoder_model(either_path):
    model, name = zoo_media.tiny_model("t5"), "decoder.block.1"
    steer = {name: 3 * vector(0, model.config.d_model)}
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    batch = pad(PROMPTS, "right") | {"strategy": "continuous", "return_dict_in_generate": True}
    output = model.generate(**batch, steer=steer, capture=[name], **options)
    for row, prompt in enumerate(PROMPTS):
        with as_hooks(model, steer):
            assert output.sequences[row].equal(model.generate(tensor([prompt]), **options)[0])
        with as_hooks(model, steer, seen := {}, [name]), torch.no_grad():
            model(tensor([prompt]), decoder_input_ids=output.sequences[row : row + 1, :-1])
        assert_close(output.activations[name][row], seen[name])
    with pytest.raises(ValueError, match="does not run just once on each token"):
        model.generate(**batch, capture=["encoder.block.0"], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steer": {"model.layer.1": vector(0)}}, "did you mean `model.layers.1`"),
        ({"steer": {LAYER: vector(0, 63)}}, r"shape \[63\], but .* has 64"),
        ({"steer": {LAYER: [1.0] * 64}}, "float tensor or a function, not list"),
        ({"steer": "model"}, "must map the names"),
        ({"steer": [{}, {}]}, "2 entries for 5 prompts"),
        ({"capture": LAYER}, "must be a list"),
        ({"capture": [3]}, "takes the names of modules"),
        ({"capture": ["model.layers"]}, "does not run just once"),
        ({"capture": [LAYER], "capture_positions": "last"}, "must be one of"),
        ({"capture_positions": "answer"}, "needs `capture`"),
        ({"capture": [LAYER], "return_dict_in_generate": False}, "return_dict_in_generate=True"),
        ({"steer": {LAYER: vector(0)}, "output_attentions": True}, "cannot honour `steer`"),
        ({"capture": [LAYER], "guidance_scale": 2.0}, "`capture`.*guidance_scale=1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_option_is_an_error_before_work_starts(options, message, model):
    hf_cb.release(model)
    with pytest.raises(ValueError, match=message):
        continuous(model, PROMPTS, max_new_tokens=2, **options)
    assert hf_cb.last_stats(model) is None


def test_the_example(saved_model, capsys):
    flags = "--model", saved_model, "--strengths", -9, 0, 9, "--max-new-tokens", 6
    assert run_here("examples/steer.py", *flags) is None
    assert len({line.partition(":")[2] for line in capsys.readouterr().out.splitlines()}) == 3


def narrow(model):
    mlp = model.model.layers[1].mlp
    for weight in mlp.up_proj.weight, mlp.gate_proj.weight:
        weight.data = weight.data[:48].clone()
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :48].clone()


def bypass(model):
    model.model.layers[1].mlp = identity = torch.nn.Identity()
    identity.up_proj = torch.nn.Identity()


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("change", "option", "words"),
    [
        (lambda model: setattr(model.model.layers[1], "mlp", torch.nn.Tanh()), "steer", "deleted"),
        (narrow, "steer", "changed its width"),
        (narrow, "capture", "changed its width"),
        (bypass, "capture", "no longer runs"),
    ],
)
def test_only_its_request_fails_when_a_tapped_module_goes(change, option, words, either_path):
    model, name = zoo.tiny_model("llama"), f"{LAYER}.mlp.up_proj"
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5)
    tap = {"steer": {name: vector(0, 96)}} if option == "steer" else {"capture": [name]}
    generator.submit(hf_cb.Request(PROMPTS[0], **tap))
    generator.step()
    change(model)
    steer = {name: vector(1, 48)} if change is narrow else {LATER: vector(1)}
    old, new = generator.run([hf_cb.Request(PROMPTS[1], steer=steer)], ordered=True)
    assert old.finish_reason == "error" and words in old.error and name in old.error
    assert [new.tokens] == steered_alone(model, PROMPTS[1:2], [5], [steer])
