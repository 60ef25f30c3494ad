"""Tools, thinking, choices and patterns: in requests, and in the two commands."""

import json
import math
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import trl
import zoo
from helpers import REAL_MODEL, teacher_forced
from jobs import generate, generated, instructions, read, request, responses, user
from openai.types import Completion
from openai.types.chat import ChatCompletion
from peft import LoraConfig, get_peft_model
from texts import byte_level, save_chat_model, saying, text_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.chat_template_utils import add_response_schema

import hf_cb
from hf_cb import Request

QWEN3 = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text(encoding="utf-8")
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Of a city", "parameters": CITY},
    },
    {"type": "function", "function": {"name": "time", "description": "Now"}},
]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PARSED = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@cache
def qwen_like(markers="special", parses=True):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    if markers != "plain":
        tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
    tokenizer.chat_template = QWEN3
    return add_response_schema(tokenizer) if parses else tokenizer


@cache
def wide_model():
    model = zoo.tiny_model("llama")
    model.resize_token_embeddings(49_216, mean_resizing=False)
    model.generation_config.eos_token_id = qwen_like().eos_token_id
    return model


def answer(prompt, tokenizer=None, **options):
    generator = hf_cb.ContinuousBatchGenerator(wide_model(), tokenizer or qwen_like())
    generator.submit(Request(prompt, **{"max_new_tokens": 1} | options))
    (job,) = generator._by_id.values()
    return list(iter(generator.step, []))[-1][0].completion, list(job.prompt.ids)


def scripted(text, tokenizer=None, **options):
    tokens = (tokenizer or qwen_like()).encode(text, add_special_tokens=False)
    return answer(user("Hi"), tokenizer, **saying(tokens) | options)[0]


def preferring(text, tokenizer):
    """As `saying`, but what a grammar has banned stays banned."""
    left = iter(tokenizer.encode(text, add_special_tokens=False))

    def prefer(ids, scores):
        return scores.index_add(
            1, ids.new_tensor([next(left, tokenizer.eos_token_id)]), scores.new_tensor([[99]])
        )

    return {"logits_processor": [prefer], "max_new_tokens": 80}


def test_prompts_have_the_ids_of_apply_chat_template():
    sent = {
        "id": "1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
    }
    result = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
    history = [*user("Hi"), {"role": "assistant", "content": None, "tool_calls": [sent]}, result]
    clean = [history[0], {"role": "assistant", "content": "", "tool_calls": [PARSED]}, result]
    begun = [*user("Hi"), {"role": "assistant", "content": "It is"}]
    off = {"add_generation_prompt": True, "enable_thinking": False}
    for chat, options, true, arguments in [
        (history, {"tools": TOOLS, **NO_THINKING}, clean, {"tools": TOOLS, **off}),
        (user("Hi"), {"reasoning_effort": "none"}, user("Hi"), off),
        (begun, {"continue_final_message": True}, begun, {"continue_final_message": True}),
    ]:
        assert (
            answer(chat, **options)[1]
            == qwen_like().apply_chat_template(true, **arguments)["input_ids"]
        )


def test_a_level_of_effort_reaches_a_template_that_has_levels():
    tokenizer = byte_level()
    tokenizer.chat_template = "{{ reasoning_effort }}: {{ messages[0].content }}"
    assert tokenizer.decode(answer(user("Hi"), tokenizer, reasoning_effort="low")[1]) == "low: Hi"


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
def test_calls_come_back_whole_and_half_a_call_not_at_all(markers):
    tokenizer, start = qwen_like(markers), f"<think>\nHm.\n</think>\n\nWait.\n{CALL}"
    message = scripted(f"{start}\n{CALL}<|im_end|>", tokenizer, tools=TOOLS).message
    assert message["tool_calls"] == [PARSED] * 2
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Wait.")
    cut = scripted(f"{start}\n{CALL[:-20]}", tokenizer, tools=TOOLS)
    assert cut.finish_reason == "length" and cut.message == message | {"tool_calls": [PARSED]}
    one = scripted(f"{start}\n{CALL}<|im_end|>", tokenizer, tools=TOOLS, parallel_tool_calls=False)
    assert one.message["tool_calls"] == [PARSED]


def test_an_argument_that_spells_the_closing_marker_and_a_broken_call():
    tokenizer = qwen_like()
    before, after = (tokenizer.encode(part) for part in f"{CALL}<|im_end|>".split("Oslo"))
    spelt = qwen_like("plain").encode("a</tool_call>b")
    message = answer(user("Hi"), tools=TOOLS, **saying(before + spelt + after))[0].message
    assert message["tool_calls"][0]["function"]["arguments"] == {"city": "a</tool_call>b"}
    broken = scripted("<tool_call>{oops</tool_call><|im_end|>", tools=TOOLS).message
    assert broken == {"role": "assistant", "content": "{oops"}


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=str
)
def test_a_forced_call_follows_its_schema_with_no_parser(choice):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, **NO_THINKING}
    done, _ = answer(user("Hi"), qwen_like(parses=False), max_new_tokens=99, **options)
    ((name, arguments),) = (call["function"].values() for call in done.message["tool_calls"])
    assert done.finish_reason == "eos" and (choice == "required" or name == "weather")
    assert arguments in ([{"city": "Oslo"}, {"city": "Rome"}] if name == "weather" else [{}])


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
@pytest.mark.parametrize("is_opened", [False, True])
def test_a_constraint_applies_after_the_thought(markers, is_opened, monkeypatch):
    tokenizer = qwen_like(markers)
    if is_opened:
        monkeypatch.setattr(
            tokenizer, "chat_template", QWEN3 + "{{ '<think>\\n' if add_generation_prompt }}"
        )
    wanted = "<think>\n" * (not is_opened) + "Not billing, so.\n</think>\n\nnothing"
    done, _ = answer(
        user("Hi"), tokenizer, choices=["billing", "fault"], **preferring(wanted, tokenizer)
    )
    assert done.finish_reason == "eos" and done.message["reasoning_content"] == "Not billing, so."
    assert done.message["content"] in ("billing", "fault")


def test_choices_and_patterns_refill_together():
    generator = hf_cb.ContinuousBatchGenerator(
        text_model(), byte_level(), max_new_tokens=30, do_sample=True, temperature=9.0
    )
    labels, pattern = ["billing", "bill", 'a "fault"\n/é'], r"\d{4}/(?i:[a-c]+)x?"
    requests = [
        Request("Hi", seed=seed, **one)
        for seed in range(9)
        for one in ({"choices": labels}, {"regex": pattern})
    ]
    done = list(generator.run(requests, ordered=True))
    assert {one.text for one in done[::2]} <= {*labels} and len({one.text for one in done[::2]}) > 1
    assert all(
        re.fullmatch(pattern, one.text, re.ASCII)
        for one in done[1::2]
        if one.finish_reason == "eos"
    )
    assert generator.stats.peak_batch_size == 18 and all(
        one.text[:4].isdigit() for one in done[1::2]
    )


def test_penalties_as_openai_defines_them():
    model = text_model()
    own = [(0.0, 0.0, {17: 3.0}), (1.5, 0.0, {}), (-0.5, 0.7, {"18": -100})]
    generator = hf_cb.ContinuousBatchGenerator(
        model, max_new_tokens=12, eos_token_id=[], drafts=False
    )
    requests = [
        Request([5, 6], presence_penalty=p, frequency_penalty=f, logit_bias=b) for p, f, b in own
    ]
    for (presence, frequency, bias), done in zip(
        own, generator.run(requests, ordered=True), strict=True
    ):
        tokens = []
        for _ in range(12):
            scores = model(torch.tensor([[5, 6, *tokens]])).logits[0, -1].detach()
            for token in {*tokens}:
                scores[token] -= presence + frequency * tokens.count(token)
            for token, value in bias.items():
                scores[int(token)] += value
            tokens.append(int(scores.argmax()))
        assert done.tokens == tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_kwargs": {"enable_thinkin": False}}, "takes no argument 'enable_thinkin'"),
        ({"chat_template_kwargs": {"tokenize": False}}, "takes no argument"),
        ({"reasoning_effort": "high"}, "no levels of effort"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            "disagree",
        ),
        ({"tools": TOOLS, "tokenizer": lambda: qwen_like(parses=False)}, "response_template"),
        ({"tools": TOOLS, "tokenizer": byte_level}, "never reads them"),
        ({"tools": TOOLS, "tool_choice": "wether"}, "one of 'weather', 'time'"),
        ({"tools": [{"type": "function"}]}, "must be a function with a `name`"),
        ({"tool_choice": "required"}, "needs `tools`"),
        ({"prompt": "Hi", **NO_THINKING}, "must be a list of messages"),
        ({"choices": "ab"}, "list of strings"),
        ({"choices": ["a"], "regex": "a"}, "pass one"),
        ({"choices": list(map(str, range(10_001)))}, "at most 10,000"),
        ({"regex": "(a"}, "`regex` is wrong"),
        ({"regex": "a" * 10_001}, "the limit is 10,000"),
        ({"regex": "(" * 3000 + "a" + ")" * 3000}, "`regex` is wrong"),
        ({"logit_bias": {10**6: 1}}, "token ids are 0 to"),
        ({"presence_penalty": math.nan}, "finite number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_options_are_refused_on_arrival(options, message):
    options = dict(options)
    with pytest.raises(ValueError, match=message):
        answer(options.pop("prompt", user("Hi")), options.pop("tokenizer", qwen_like)(), **options)


# The commands


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """The folder of a model whose generation config scripts one answer: a thought, and a call."""
    folder, tokenizer = tmp_path_factory.mktemp("caller"), qwen_like()
    wide_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    start = tokenizer.encode("assistant\n")
    text = start + tokenizer.encode(f"<think>\nHm.\n</think>\n\n{CALL}<|im_end|>")
    path = folder / "generation_config.json"
    bias = [[text[:end], 50.0 + end] for end in range(len(start) + 1, len(text) + 1)]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sequence_bias": bias}))
    return folder


def test_a_batch_file_with_tools(caller, tmp_path):
    common = {"messages": user("Hi"), "temperature": 0, "max_tokens": 99, "tools": TOOLS}
    named = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    labels = {"structured_outputs": {"choice": ["yes", "no"]}, "tools": None}
    own = [{}, {"max_tokens": 20}, named, labels, labels | NO_THINKING, {"tool_choice": "none"}]
    lines = responses(
        caller, tmp_path, [request(str(i), **common | one) for i, one in enumerate(own)]
    )
    assert [line["error"] for line in lines] == [None] * len(own)
    whole, cut, forced, label, quick, text = (
        ChatCompletion.model_validate(line["response"]["body"], strict=True).choices[0]
        for line in lines
    )
    (call,) = whole.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert (whole.finish_reason, whole.message.content, whole.message.reasoning) == (
        "tool_calls",
        None,
        "Hm.",
    )
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert forced.finish_reason == "tool_calls" and forced.message.tool_calls[0].id != call.id
    assert {label.message.content, quick.message.content} <= {
        "yes",
        "no",
    } and label.message.reasoning == "Hm."
    assert (text.finish_reason, text.message.tool_calls) == ("stop", None)


def test_generate_with_tools_and_with_labels_behind_a_thought(caller, tmp_path):
    data, budget = instructions(tmp_path, 2), ("--max-new-tokens", 60)
    (line, _) = generated(caller, data, "--tools", json.dumps(TOOLS), *budget)
    assert line["parsed_message"]["tool_calls"] == [PARSED]
    flags = "--choices", "yes", "no", "--logprobs", *budget
    (line, _) = generated(caller, data, *flags, output=tmp_path / "labels.jsonl")
    assert (
        line["completion"] in ("yes", "no") and line["parsed_message"]["reasoning_content"] == "Hm."
    )
    assert sum(line["label_probabilities"].values()) == pytest.approx(1)
    said = generate(
        caller, data, "--chat-template-kwargs", '{"think": 0}', output=tmp_path / "no.jsonl"
    )
    assert "takes no argument 'think'" in said


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.mark.parametrize("labels", [["billing", "fault"], ["bill", "billing"]])
def test_each_labels_probability(labels, folder, tmp_path):
    tokenizer = byte_level()
    for line in generated(
        folder,
        instructions(tmp_path, 3),
        "--choices",
        *labels,
        "--logprobs",
        "--max-new-tokens",
        12,
    ):
        prompt = tokenizer.apply_chat_template(user(line["prompt"]), add_generation_prompt=True)[
            "input_ids"
        ]
        end = [tokenizer.eos_token_id] * ("bill" in labels)
        spelt = (tokenizer.encode(label, add_special_tokens=False) + end for label in labels)
        expected = torch.stack(
            [teacher_forced(text_model(), prompt, one).sum() for one in spelt]
        ).softmax(0)
        assert line["completion"] in labels
        assert line["label_probabilities"] == pytest.approx(
            dict(zip(labels, expected.tolist(), strict=True)), abs=1e-3
        )


def test_echo_with_logprobs_scores_the_prompt(folder, tmp_path):
    body, ids = (
        {"prompt": "a é b", "echo": True, "logprobs": 1, "temperature": 0},
        byte_level().encode("a é b"),
    )
    lines = responses(folder, tmp_path, [request(str(n), **body, max_tokens=n) for n in (0, 1)])
    expected = teacher_forced(text_model(), ids[:1], ids[1:]).tolist()
    for new, line in enumerate(lines):
        (choice,) = Completion.construct(**line["response"]["body"]).choices
        found = choice.logprobs
        assert {len(column) for column in dict(found).values()} == {len(ids) + new}
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=1e-3)
        assert max(found.top_logprobs[1].values()) >= found.token_logprobs[1]
        assert found.text_offset[len(ids) - 1 :] == [4, 5][: 1 + new] and choice.text.startswith(
            "a é b"
        )


def test_the_folder_of_an_adapter(folder, tmp_path):
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    byte_level().save_pretrained(tmp_path / "merged")
    data = instructions(tmp_path, 3)
    ours, merged, base = (
        generated(one, data, output=tmp_path / f"{i}.jsonl")
        for i, one in enumerate([tmp_path / "adapter", tmp_path / "merged", folder])
    )
    assert ours == merged != base


def test_a_larger_budget_redoes_only_what_was_cut_off(saved_model, tmp_path, capsys):
    data = instructions(tmp_path, 60)
    sampled = "--temperature", 5, "--seed", 2
    kept = sum(line["finish_reason"] == "eos" for line in generated(saved_model, data, *sampled))
    capsys.readouterr()
    generated(saved_model, data, *sampled, "--max-new-tokens", 20)
    assert 0 < kept < 60 and f"{kept} kept" in capsys.readouterr().out
    generated(saved_model, data, *sampled, "--max-new-tokens", 20, output=tmp_path / "fresh.jsonl")
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "fresh.jsonl").read_bytes()
    for flags in [("--max-new-tokens", 19), ("--max-new-tokens", 30, "--seed", 1)]:
        assert "other settings" in generate(saved_model, data, *sampled, *flags)
    assert read(tmp_path / "out.jsonl") == read(tmp_path / "fresh.jsonl")
