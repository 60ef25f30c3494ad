"""An adapter for each row, against stock on each prompt alone under `set_adapter`."""

import contextlib
from collections import Counter
from itertools import combinations, pairwise

import pytest
import torch
import zoo
import zoo_media
from helpers import (
    alone,
    completions,
    continuous,
    make_prompts,
    pad,
    snapshot,
    teacher_forced,
    traced,
)
from peft import (
    PEFT_TYPE_TO_CONFIG_MAPPING,
    IA3Config,
    LoraConfig,
    PromptLearningConfig,
    get_peft_model,
)
from torchao import quantization as ao

import hf_cb
from hf_cb.backends.cpu import lora
from hf_cb.replay.replayer import Replayer

pytestmark = pytest.mark.filterwarnings("error:the accelerator")
PROMPTS, BUDGETS = make_prompts(20, 3, 11, 1, 7, 5), [5, 8, 3, 6, 4, 7]
NAMES = ["b", "a", "__base__", "c", "b", "a"]


def adapted(model, kind=LoraConfig, **by_name):
    torch.manual_seed(0)
    common = (
        {"init_lora_weights": False, "target_modules": "all-linear"} if kind is LoraConfig else {}
    )
    (name, first), *others = ((name, kind(**common | own)) for name, own in by_name.items())
    model = get_peft_model(model, first, adapter_name=name)
    for name, config in others:
        model.add_adapter(name, config)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name or "magnitude" in name or "tokens_delta" in name:
            weight.data += torch.randn_like(weight) * weight.std() / 2
    return model.eval()


def three(kind="llama", **a):
    return adapted(zoo.tiny_model(kind), a={"r": 8} | a, b={"r": 13}, c={"r": 1, "lora_alpha": 1})


@contextlib.contextmanager
def using(model, name):
    active = model.active_adapter
    if name == "__base__":
        with model.disable_adapter():
            yield
    else:
        model.set_adapter(name or active)
        yield
        model.set_adapter(active)


def each_alone(model, prompts, budgets, names):
    answers = []
    for prompt, budget, name in zip(prompts, budgets, names, strict=True):
        with using(model, name):
            answers += alone(model, [prompt], budget)
    return answers


@pytest.mark.sample(10)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"lora_bias": True}),
        ("llama", {"modules_to_save": ["lm_head", "model.norm"]}),
        ("llama", {"target_modules": ["lm_head", "embed_tokens", "v_proj"]}),
        ("llama", {"trainable_token_indices": list(range(3, 60))}),
        ("gpt2", {}),
        ("bloom", {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|lora_bias)")
def test_each_row_is_as_alone_with_its_adapter(kind, settings, either_path):
    model = three(kind, **settings)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    continuous(model, PROMPTS, max_new_tokens=1)
    before = snapshot(model)
    options = {"max_batch_size": 4, "prefill_chunk_size": 16, "allow_fallback": False}
    output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, adapter_names=NAMES, **options)
    assert snapshot(model) == before
    assert all(tensor.equal(weights[name]) for name, tensor in model.state_dict().items())
    assert completions(output) == each_alone(model, PROMPTS, BUDGETS, NAMES)
    assert completions(output) != alone(model, PROMPTS, BUDGETS)
    if either_path == "always" and kind != "bloom" and zoo.DEVICE == "cpu":
        assert output.stats.live_reason is None


@pytest.mark.sample(2)
@pytest.mark.filterwarnings("ignore:strategy=")
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])  # tokens come before heads, or after
def test_a_saved_module_that_sees_heads(kind, either_path):
    model = three(kind, modules_to_save=["q_norm"], target_modules=["v_proj"])
    output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, adapter_names=NAMES)
    assert completions(output) == each_alone(model, PROMPTS, BUDGETS, NAMES)
    assert output.stats.runner == ("packed" if kind == "qwen3" else "alone")


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_two_adapters_on_the_head_in_generate_and_score(kind, either_path):
    head = {"target_modules": ["lm_head"], "lora_alpha": 32}
    model, names = adapted(zoo.tiny_model(kind), a=head, b=head), ["a", "b", "b", "__base__", "a"]
    output = continuous(model, PROMPTS[:5], max_new_tokens=BUDGETS[:5], adapter_names=names)
    assert completions(output) == each_alone(model, PROMPTS[:5], BUDGETS[:5], names)
    pairs = list(pairwise(PROMPTS))
    generator = hf_cb.ContinuousBatchGenerator(model, allow_fallback=False)
    for pair, name, score in zip(
        pairs, names, generator.score(pairs, adapter_names=names), strict=True
    ):
        with using(model, name):
            assert score.logprobs == pytest.approx(teacher_forced(model, *pair).tolist(), abs=1e-3)


def test_requests_in_training_mix_with_those_that_name_none(either_path):
    model, names = three(lora_dropout=0.5).train(), [None, "b", "__base__", None, "c", "a"]
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5, max_batch_size=4)
    requests = [hf_cb.Request(p, adapter_name=name) for p, name in zip(PROMPTS, names, strict=True)]
    answers = [done.tokens for done in generator.run(requests, ordered=True)]
    assert model.training and answers == each_alone(model.eval(), PROMPTS, [5] * 6, names)


def test_keys_are_shared_only_within_an_adapter_and_never_stale(either_path):
    model, (prompt,) = three(), make_prompts(40)
    names, options = ["a", "b", "a", "__base__", "b"], {"max_new_tokens": 4, "keep_cache": True}

    def check():
        output = continuous(model, [prompt] * 5, adapter_names=names, **options)
        assert completions(output) == each_alone(model, [prompt] * 5, [4] * 5, names)
        return output

    first = continuous(model, [prompt] * 5, adapter_names=names, **options)
    assert first.stats.prefill_tokens == 3 * 40 and check().stats.prefill_tokens == 3
    model.delete_adapter("b")
    model.add_adapter("b", LoraConfig(r=13, target_modules="all-linear", init_lora_weights=False))
    model.eval()
    assert completions(check())[1] != completions(first)[1]


def test_any_mix_and_any_weights_take_one_recording_and_no_probe(probes, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    model, made, record = three(), [], Replayer._record
    monkeypatch.setattr(Replayer, "_record", lambda *a: made.append(1) or record(*a))
    for names in (NAMES, NAMES[::-1], ["c"] * 6):
        for name, weight in model.named_parameters():
            weight.data *= 1.1 if "lora_B" in name else 1
        output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, adapter_names=names)
    assert len(made) == (zoo.DEVICE == "cpu") and len(probes) == 1
    assert completions(output) == each_alone(model, PROMPTS, BUDGETS, names)


def test_an_adapter_that_has_diverged_spoils_no_other(either_path):
    model = three()
    for name, weight in model.named_parameters():
        if ".b." in name:
            weight.data.fill_(torch.nan)
    output = continuous(
        model, PROMPTS, max_new_tokens=BUDGETS, adapter_names=NAMES, max_batch_size=6
    )
    rows = [row for row, name in enumerate(NAMES) if name != "b"]
    expected = each_alone(model, PROMPTS, BUDGETS, NAMES)
    assert [completions(output)[row] for row in rows] == [expected[row] for row in rows]


def test_with_steering_and_samples(either_path):
    model, name = three(), "base_model.model.model.layers.1"
    steer, options = (
        {name: torch.ones(zoo.HIDDEN, device=zoo.DEVICE)},
        {"do_sample": True, "top_k": 1},
    )
    output = continuous(
        model, PROMPTS[:2], max_new_tokens=4, adapter_names=["b", "c"], steer=steer,
        capture=[name, "model.layers.1"], num_return_sequences=2, **options,
    )  # fmt: skip
    with model.get_submodule(name).register_forward_hook(lambda *call: call[2] + 1):
        expected = each_alone(model, PROMPTS[:2], [4, 4], ["b", "c"])
    assert completions(output) == [answer for answer in expected for _ in "12"]
    assert output.activations[name][3].equal(output.activations["model.layers.1"][3])


def test_on_quantised_weights(either_path):
    model = zoo.tiny_model("llama")
    model = adapted(model, a={"r": 8}, b={"r": 13}, c={"r": 1, "lora_alpha": 1})
    ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer"))
    output = continuous(model, PROMPTS, max_new_tokens=BUDGETS, adapter_names=NAMES)
    assert completions(output) == each_alone(model, PROMPTS, BUDGETS, NAMES)
    assert either_path == "off" or zoo.DEVICE != "cpu" or output.stats.live_reason is None


def test_transformers_own_adapters(either_path):
    model = zoo.tiny_model("llama")
    for name in "ab":
        model.add_adapter(LoraConfig(target_modules="all-linear", init_lora_weights=False), name)
    output = continuous(model.eval(), PROMPTS[:2], max_new_tokens=5, adapter_names=["a", "b"])
    for name, prompt, answer in zip("ab", PROMPTS, completions(output), strict=False):
        model.set_adapter(name)
        assert [answer] == alone(model, [prompt], 5)


def test_a_method_that_cannot_mix_runs_one_request_at_a_time(either_path):
    own = {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
    own |= {"init_ia3_weights": False}
    model, names = (
        adapted(zoo.tiny_model("llama"), IA3Config, a=own, b=own),
        ["b", None, "__base__"],
    )
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=5)
    requests = [
        hf_cb.Request(p, adapter_name=name) for p, name in zip(PROMPTS, names, strict=False)
    ]
    with pytest.warns(UserWarning, match="cannot mix adapters"):
        answers = [done.tokens for done in generator.run(requests, ordered=True)]
    assert answers == each_alone(model, PROMPTS[:3], [5] * 3, names)
    with pytest.warns(UserWarning, match="cannot mix adapters"):
        output = continuous(model, PROMPTS, max_new_tokens=5, adapter_name="b")
    assert completions(output) == each_alone(model, PROMPTS, [5] * 6, ["b"] * 6)
    with pytest.warns(UserWarning, match="cannot mix adapters"):
        scores = generator.score([PROMPTS[:2]] * 2, adapter_names=["b", "a"])
    with using(model, "b"):
        assert scores[0].logprobs == pytest.approx(
            teacher_forced(model, *PROMPTS[:2]).tolist(), abs=1e-3
        )


@pytest.mark.filterwarnings("ignore:strategy='continuous' falls back")
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_beams_and_encoders_are_as_stock(kind, beams):
    task = {"task_type": "SEQ_2_SEQ_LM" if kind == "t5" else "CAUSAL_LM"}
    model = adapted((zoo_media if kind == "t5" else zoo).tiny_model(kind), a=task, b=task, c=task)
    batch = pad(make_prompts(*[6] * 6)) | {"max_new_tokens": 5, "num_beams": beams}
    ours = model.generate(**batch, adapter_names=NAMES, strategy="continuous", max_batch_size=2)
    assert ours.equal(model.generate(**batch, adapter_names=NAMES))
    assert not ours.equal(model.generate(**batch))
    ours = model.generate(**batch, adapter_name="b", strategy="continuous")
    assert ours.equal(model.generate(**batch, adapter_names=["b"] * 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapter_names": ["a", "d"]}, "no adapter 'd'; the model has 'a', 'b', 'c'"),
        ({"adapter_name": ""}, "no adapter ''"),
        ({"adapter_names": "ab"}, "must be a list"),
        ({"adapter_names": ["a"]}, "1 entries for 2 prompts"),
        ({"adapter_names": ["a", "b"], "adapter_name": "a"}, "either"),
        (
            {"capture": ["model.layers.0.mlp.up_proj.base_layer"]},
            "name `model.layers.0.mlp.up_proj`",
        ),
    ],
    ids=str,
)
def test_wrong_names_are_errors_that_leave_no_hook(options, message):
    model = three()
    with pytest.raises(ValueError, match=message):
        continuous(model, PROMPTS[:2], max_new_tokens=2, **options)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_merged_a_missing_and_a_deleted_adapter(model):
    with pytest.raises(ValueError, match="the model has no PEFT adapters"):
        hf_cb.ContinuousBatchGenerator(model).submit(hf_cb.Request([5], adapter_name="a"))
    model = three()
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=4)
    for name in "bc":
        generator.submit(hf_cb.Request(PROMPTS[0], id=name, adapter_name=name))
    generator.step()
    model.delete_adapter("b")
    done = finished(generator)
    assert "'b' has been deleted" in done["b"].error
    assert [done["c"].tokens] == each_alone(model, PROMPTS[:1], [4], ["c"])
    model.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        generator.submit(hf_cb.Request([5], adapter_name="c"))


def finished(generator):
    return {u.id: u.completion for updates in iter(generator.step, []) for u in updates}


@pytest.mark.sample(2)
@pytest.mark.parametrize("build", [zoo.tiny_model, zoo.large_model])
def test_a_merge_while_requests_run(build, either_path):
    model, names = adapted(build("llama"), a={}, b={}), ["a", "b", "__base__", None]
    expected = each_alone(model, PROMPTS[:1], [6], ["a"])
    generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=6)
    for name in names:
        generator.submit(hf_cb.Request(PROMPTS[0], id=str(name), adapter_name=name))
    generator.step()
    model.merge_adapter()
    generator.submit(hf_cb.Request(PROMPTS[0], id="new"))
    generator.submit(hf_cb.Request(PROMPTS[0], id="named", adapter_name="a"))
    done = finished(generator)
    assert [done[id].tokens for id in ("a", "None", "new", "named")] == expected * 4
    assert all("'a' is merged" in done[id].error for id in ("b", "__base__"))
    assert alone(model, PROMPTS[:1], 6) == expected and model.get_layer_status()[0].merged_adapters


OURS = ("runners/variants.py", "ops/adapters.py", "ops/steering.py", "model/adapters.py")


@pytest.mark.sample(2)
@pytest.mark.parametrize("first", range(6))
def test_ctrl_c_while_patches_are_built_leaves_nothing_half_built(first, either_path):
    model = zoo.tiny_model("llama", num_hidden_layers=2)
    model = adapted(model, a={"target_modules": ["v_proj"]}, b={"target_modules": ["up_proj"]})
    options = {"adapter_name": "b", "steer": {"model.layers.0": torch.ones(zoo.HIDDEN)}}

    def answers(on_line):
        hf_cb.release(model)
        generator = hf_cb.ContinuousBatchGenerator(model, max_new_tokens=3)
        generator.submit(hf_cb.Request(PROMPTS[1], id=0, **options))
        with contextlib.suppress(KeyboardInterrupt):
            traced(generator.step, on_line)
        later = continuous(model, PROMPTS[1:2], max_new_tokens=3, **options)
        return [finished(generator)[0].tokens, *completions(later)]

    visits = Counter()
    expected = answers(lambda frame: visits.update([(frame.f_code, frame.f_lineno)]))
    with using(model, "b"), model.model.model.layers[0].register_forward_hook(lambda *a: a[2] + 1):
        assert expected == alone(model, PROMPTS[1:2], 3) * 2
    lines = [line for line in visits if line[0].co_filename.endswith(OURS)]
    for line in lines[first :: 6 if either_path == "off" else 24]:
        due = iter(range(min(visits[line], 2) - 1, -1, -1))  # in a loop, it is halfway

        def interrupt(frame, line=line, due=due):
            if (frame.f_code, frame.f_lineno) == line and not next(due):
                raise KeyboardInterrupt

        assert answers(interrupt) == expected, line


# These act in PEFT's own `generate`, swap modules, route by task, or cannot have two adapters.
NOT_BY_ROW = "ADAPTION_PROMPT POLY XLORA ADALORA".split()
METHODS = [
    kind.value
    for kind, config in PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if kind.value not in NOT_BY_ROW and not issubclass(config, PromptLearningConfig)
]
SETTINGS = {
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": list(range(99))},
    "SHADOW": {"target_modules": None},
    "VBLORA": {"vector_length": 16, "num_vectors": 8},
    "C3A": {"block_size": 16},
    "WAVEFT": {"n_frequency": 64},
}


def with_two_adapters(method):
    settings = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    settings |= SETTINGS.get(method, {})
    model = adapted(
        zoo.tiny_model("llama"), PEFT_TYPE_TO_CONFIG_MAPPING[method], a=settings, b=settings
    )
    for name, weight in model.named_parameters():
        if {"a", "b"} & {*name.split(".")} and weight.is_floating_point():
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@pytest.mark.sample(3)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore")
def test_each_row_has_its_adapter_under_any_method(method, either_path):
    model, names, prompts = with_two_adapters(method), ["b", "a", "__base__"], PROMPTS[:1] * 3
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    rows = continuous(model, prompts, adapter_names=names, **options).logits[1]
    for name, row in zip(names, rows, strict=True):
        named = continuous(model, prompts[:1], adapter_name=name, **options).logits[1][0]
        with using(model, name):
            expected = model.generate(**pad(prompts[:1]), **options).logits[1][0]
        torch.testing.assert_close([row, named], [expected] * 2, atol=2e-3, rtol=1e-3)
    assert not any(one.allclose(other) for one, other in combinations(rows, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernel_against_its_definition(dtype):
    from hf_cb.backends.cpu.program import Program, Stage, float_bits, kernel

    torch.manual_seed(0)
    tokens, depth, width, ranks = 70, 48, 132, [0, 1, 8, 13, 34]
    x, choices = torch.randn(tokens, depth).to(dtype), torch.randint(len(ranks), (tokens,))
    factors = [(torch.randn(r, depth).to(dtype), torch.randn(width, r).to(dtype)) for r in ranks]
    out = torch.full((tokens + 1, width), 7, dtype=dtype)
    room = torch.full((4 * tokens * (34 + 3) + 64,), 7, dtype=torch.uint8)
    addresses = x.data_ptr(), depth, choices.data_ptr(), 1, out.data_ptr(), room.data_ptr()
    operands = lora.LoraOperands(*addresses, tokens, depth, width, 34, len(ranks))
    adapters = [
        lora.Adapter(a.data_ptr(), b.data_ptr(), len(a), float_bits(0.5)) for a, b in factors
    ]
    arguments = (*operands, *(number for adapter in adapters for number in adapter))
    stages = [Stage(kernel(body, dtype=dtype), arguments) for body in (lora._down, lora._up)]
    Program(stages).run({})
    pairs = (factors[choice] for choice in choices)
    expected = [
        up.float() @ (down.float() @ row.float()) / 2
        for row, (down, up) in zip(x, pairs, strict=True)
    ]
    torch.testing.assert_close(out[:-1], torch.stack(expected).to(dtype), atol=1e-3, rtol=1e-2)
    assert (out[-1] == 7).all() and (room[-64:] == 7).all()
