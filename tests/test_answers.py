"""Thoughts, calls and constraints under the published templates of many families."""

import json
import re

import pytest
import torch
from families import MARKERS, TOOLS, call, family, model_for, said, tokens_of, tool
from jobs import user

import hf_cb
from hf_cb import Request
from hf_cb.decoding.sampler import needs_host

pytest.importorskip("llguidance")
pytestmark = pytest.mark.core

NOTE = call("note", text="a")
QWEN_CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call>'
LLAMA_CALL = '{"name": "note", "parameters": {"text": "a"}}'
NAMED = {"type": "object", "properties": {"name": {"enum": ["Bo"]}}, "required": ["name"]}
NAMED |= {"additionalProperties": False}
VALUE = '{"name": "Bo"}'
FEW = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = [tool("weather", FEW)]


def message(content="", *calls, **thought):
    return (
        {"role": "assistant", "content": content}
        | thought
        | ({"tool_calls": [*calls]} if calls else {})
    )


def after_a_call(**changes):
    sent = {"id": "call_" + "0" * 36, **NOTE} | changes
    result = {"role": "tool", "tool_call_id": sent["id"], "name": "note", "content": "Done"}
    return [*user("Hi"), {"role": "assistant", "content": "", "tool_calls": [sent]}, result]


def ids_of(tokenizer, chat, **arguments):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, **arguments)["input_ids"]


# Free answers


@pytest.mark.parametrize("end", ["<|eot_id|>", "<|eom_id|>"])
def test_the_eos_closes_llamas_call(end):
    done = said(LLAMA_CALL + end, family("llama3_1"), tools=TOOLS)
    assert done.message == message("", NOTE)


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_5_nothink"])
def test_half_a_call_is_none(name):
    half = "Wait.\n<tool_call>\n<function=note>\n<parameter=text>\nrm -"
    assert said(half, family(name), tools=TOOLS).message == message("Wait.")
    assert said(half + "<|im_end|>", family(name), tools=TOOLS).message == message(half)


def test_a_call_that_a_stop_string_or_a_stop_token_ends():
    tokenizer = family("qwen3")
    closing = tokenizer.convert_tokens_to_ids("</tool_call>")
    for ending in ({"stop_strings": "</tool_call>"}, {"eos_token_id": closing}):
        done = said(QWEN_CALL + " and on", tokenizer, tools=TOOLS, **ending)
        assert done.tokens[-1] == closing and done.message == message("", NOTE)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "nemotron_3_nano", "glm5"])
def test_an_answer_that_ends_within_its_thought(name):
    assert said("Let me see", family(name)).message == message(reasoning_content="Let me see")


@pytest.mark.parametrize(
    "options", [{}, {"tools": TOOLS, "tool_choice": "none"}], ids=["no", "none"]
)
def test_a_call_that_was_not_asked_for_is_text(options):
    text = f"Like this:\n{QWEN_CALL}\nSee?"
    done = said(f"<think>\nHm.\n</think>\n\n{text}<|im_end|>", family("qwen3"), **options)
    assert done.message == message(text, reasoning_content="Hm.")


def test_allowed_tools():
    def allowing(mode, name):
        names = [{"type": "function", "function": {"name": name}}]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": names}}
        options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        return said(QWEN_CALL + "<|im_end|>", family("qwen3"), max_new_tokens=99, **options).message

    assert allowing("auto", "note") == allowing("required", "note") == message("", NOTE)
    assert allowing("auto", "note_time") == message(QWEN_CALL)
    assert allowing("required", "note_time") == message("", call("note_time"))


@pytest.mark.parametrize(
    ("name", "begun", "text", "whole"),
    [
        ("qwen3", "It is", " late.<|im_end|>", message(" late.")),
        ("gptoss", "It is", " late.<|return|>", message(" late.")),
        ("llama3_1", 'Is {"na', "me ok?<|eot_id|>", message("me ok?")),
        ("qwen2_5", "<tool_call>", QWEN_CALL.removeprefix("<tool_call>"), message("", NOTE)),
        ("smollm3", "<think>\nSo", "on</think>\nYes", message("Yes", reasoning_content="on")),
    ],
)
def test_a_continued_message_has_only_the_new_text(name, begun, text, whole):
    chat, options = [*user("Hi"), message(begun)], {"continue_final_message": True}
    options |= {} if name == "smollm3" else {"tools": TOOLS}
    assert said(text, family(name), chat, **options).message == whole


def test_a_marker_in_a_users_text_opens_no_thought():
    for prompt in (user("What is <think>"), ids_of(family("qwen3"), user("What is <think>"))):
        assert said("A tag", family("qwen3"), prompt, tools=TOOLS).message == message("A tag")


def test_token_ids_that_end_in_a_tools_result_may_go_on_with_a_thought():
    for name, text in [
        ("mistral_medium_3_5", "[THINK]Hm[/THINK]Yes"),
        ("gemma4_v5", THOUGHTS["gemma4"] + "Yes"),
    ]:
        tokenizer = family(name)
        done = said(text, tokenizer, ids_of(tokenizer, after_a_call()), thinking_token_budget=9)
        assert done.message == message("Yes", reasoning_content="Hm")


def test_a_faulty_response_template_fails_only_its_request():
    tokenizer = family("qwen3")
    tokenizer.response_template = {"start_anchor": "a"}
    with pytest.raises(ValueError, match="fields must be"):
        said("a", tokenizer)


def test_text_that_the_parser_has_no_place_for_is_not_lost():
    done = said("<|channel|>commentary<|message|>Well<|return|>", family("gptoss"), tools=TOOLS)
    assert done.message == message("commentaryWell")


def test_a_response_template_of_ones_own():
    tokenizer = family("smollm2")
    fields = {
        "reasoning": {"open": "((", "close": "))"},
        "score": {"open": "<s>", "close": "</s>", "content": "int"},
        "content": {"open": "<a>", "close": "</a>"},
    }
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    done = said("((Hm)) <a>Yes</a><s>7</s><|im_end|>", tokenizer)
    assert done.message == message("Yes", reasoning="Hm", score=7)


# Constraints

THOUGHTS = {
    "qwen3": "<think>\nHm\n</think>\n\n",
    "qwen3_5_think": "Hm\n</think>\n\n",
    "deepseek_r1_distill": "Hm\n</think>\n\n",
    "olmo3_think": "Hm</think>\n\n",
    "smollm3": "<think>\nHm\n</think>\n",
    "glm4moe": "\n<think>Hm</think>\n",
    "gemma4": "<|channel>thought\nHm\n<channel|>",
    "gptoss": "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>",
    "mistral_medium_3_5": "[THINK]Hm[/THINK]",
    "muse_spark": " to=self<|message|>Hm<|eom|><|start|>assistant to=user<|message|>",
}


def thought_and_content(done):
    return done.message.get("reasoning_content", done.message.get("thinking")), done.message[
        "content"
    ]


@pytest.mark.sample(12)
@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("name", THOUGHTS)
def test_a_thought_is_free_under_a_schema(name, markers):
    tokenizer = family(name, markers, is_real=markers == "plain")
    tokenizer.add_tokens(["<quote>"])
    tokens = tokens_of(THOUGHTS[name].replace("Hm", "A <quote>, é") + VALUE + "<eos>", tokenizer)
    done = said(tokens, tokenizer, json_schema=NAMED, max_new_tokens=len(tokens) + 9)
    assert done.finish_reason == "eos" and thought_and_content(done) == ("A <quote>, é", VALUE)
    assert markers == "plain" or done.tokens == tokens


def test_a_token_that_runs_past_a_plain_marker_cannot_leave_the_constraint():
    tokenizer = family("olmo3_think", "plain", is_real=True)
    tokens = tokens_of("Hm</think>.", tokenizer)
    assert tokenizer.decode(tokens[-1]) == ">."
    wanted = [*tokens, *tokens_of("yes", tokenizer)]
    done = said(wanted, tokenizer, choices=["yes"], thinking_token_budget=9, max_new_tokens=30)
    assert done.finish_reason == "eos" and done.message["content"] == "yes"


def test_a_prompt_that_opens_a_thought_after_a_tools_result():
    options = {
        "tools": TOOLS,
        "tool_choice": "none",
        "chat_template_kwargs": {"enable_thinking": True},
    }
    text = f"Hm\n<channel|>{VALUE}<turn|>"
    done = said(text, family("gemma4_v5"), after_a_call(), json_schema=NAMED, **options)
    assert done.message == message(VALUE, reasoning_content="Hm")


def test_an_answer_with_no_thought():
    text, tokenizer = f"<|channel|>final<|message|>{VALUE}<|return|>", family("gptoss")
    done = said(text, tokenizer, json_schema=NAMED)
    assert done.tokens == tokens_of(text, tokenizer) and done.message == message(VALUE)


@pytest.mark.parametrize(
    ("name", "options"), [("qwen2_5", {}), ("qwen3", {"reasoning_effort": "none"})]
)
def test_no_thought_where_the_model_has_none(name, options):
    done = said("<think>Hm", family(name), choices=["yes"], **options)
    assert done.text == "yes"


@pytest.mark.parametrize(("name", "text"), [("qwen3", QWEN_CALL), ("llama3_1", LLAMA_CALL)])
def test_tools_together_with_a_schema(name, text):
    tokenizer, options = family(name), {"tools": TOOLS, "json_schema": NAMED, "max_new_tokens": 99}
    end = "<|im_end|>" if name == "qwen3" else "<|eot_id|>"
    assert said(text + end, tokenizer, **options).message == message("", NOTE)
    assert said(VALUE + end, tokenizer, **options).message == message(VALUE)
    with pytest.raises(ValueError, match="qwen3_coder does not write calls as JSON"):
        said(text, family("qwen3_coder"), **options)


def optional(count: int | None) -> None:
    """Count.

    Args:
        count: Any.
    """


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        (tool("f", {"$ref": "#/$defs/node", "$defs": {"node": NODE}}), {"next": {"next": {}}}),
        (tool("f", {"allOf": [FEW]}), {"city": "Rome"}),
        (tool("f", {"anyOf": [FEW, NAMED]}), {"name": "Bo"}),
        (optional, {"count": None}),
        (optional, {"count": 3}),
    ],
)
def test_a_forced_call_may_have_any_arguments_that_its_schema_allows(given, arguments):
    wanted = call("optional" if callable(given) else "f", **arguments)
    text = f"<tool_call>\n{json.dumps(wanted['function'])}\n</tool_call><|im_end|>"
    done = said(text, family("qwen3"), tools=[given], tool_choice="required")
    assert done.message == message("", wanted)


@pytest.mark.parametrize(
    "schema",
    [{"enum": [1234567890123456789]}, {"const": {"a": [2**53 + 1]}}, {"minimum": 2**60 + 1}],
    ids=str,
)
def test_an_integer_is_exact_or_refused(schema):
    with pytest.raises(ValueError, match="would round"):
        said("1", family("qwen2_5"), json_schema=schema)
    exact = {"const": 2**60, "maximum": 2**63 - 1}
    assert said("1" * 30, family("qwen2_5"), json_schema=exact).text == str(2**60)


# Forced calls

AS_JSON = (
    "qwen3 qwen2_5 llama3_1 llama3_2 gptoss mistral_7b_v0_3 mistral_nemo mistral_medium_3_5".split()
)


def next_turn(done, tokenizer, **options):
    calls = done.message["tool_calls"]
    results = [{"role": "tool", "content": "Rain", "tool_call_id": one.get("id")} for one in calls]
    chat = [*user("Hi"), done.message, *results]
    return said("a", tokenizer, chat, tool_choice="none", **options).prompt_tokens


@pytest.mark.parametrize("name", AS_JSON)
def test_the_turn_after_a_forced_call_extends_it(name):
    tokenizer, options = family(name), {"tools": WEATHER}
    generator = hf_cb.ContinuousBatchGenerator(
        model_for(tokenizer),
        tokenizer,
        do_sample=True,
        temperature=9.0,
        max_new_tokens=400,
        **options,
    )
    # A thought of random bytes would not come back as the same tokens.
    openings = ("<think>", "[THINK]", "<|channel|>")[: 2 if name == "gptoss" else 3]
    bans = [[token] for one in openings if (token := tokenizer.get_vocab().get(one))]
    bans += [tokens_of("<|channel|>a", tokenizer)] * (name == "gptoss")
    requests = [
        Request(user("Hi"), tool_choice="required", seed=i, bad_words_ids=bans) for i in range(3)
    ]
    ended = [done for done in generator.run(requests) if done.finish_reason == "eos"]
    assert ended
    for done in ended:
        turn = done.prompt_tokens + done.tokens
        assert next_turn(done, tokenizer, **options)[: len(turn)] == turn


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("qwen3", f"<think>\nHm\n</think>\n\n{QWEN_CALL}\n{QWEN_CALL}<|im_end|>", {}),
        ("qwen3_training", QWEN_CALL + "<|im_end|>", {"reasoning_effort": "none"}),
        ("llama3_1", LLAMA_CALL + "<|eot_id|>", {}),
    ],
)
def test_so_it_does_with_a_real_vocabulary(name, text, options):
    tokenizer, options = family(name, is_real=True), options | {"tools": TOOLS}
    tokenizer.add_tokens(["\n\n"])  # as in both families, it stays one token before a word
    done = said(text, tokenizer, tool_choice="required", **options)
    turn = done.prompt_tokens + done.tokens
    assert tokenizer.decode(done.tokens) == text
    assert next_turn(done, tokenizer, **options)[: len(turn)] == turn


@pytest.mark.parametrize("markers", MARKERS)
def test_a_forced_call_is_whole_or_absent_at_every_cut(markers):
    tokenizer, awkward = family("qwen3", markers), call("note", text="}\n</tool_call>")
    first = tokens_of(f"<tool_call>\n{json.dumps(awkward['function'])[:-15]}", tokenizer)
    first += byte_tokens("</tool_call>", tokenizer) + tokens_of('"}}\n</tool_call>', tokenizer)
    tokens = first + tokens_of(f"\n{QWEN_CALL}<|im_end|>", tokenizer)
    for size, calls in [
        (len(first) - 1, []),
        (len(first), [awkward]),
        (len(tokens) - 2, [awkward]),
    ]:
        done = said(tokens[:size], tokenizer, tools=TOOLS, tool_choice="required")
        assert done.message == message("", *calls)
    assert said(tokens, tokenizer, tools=TOOLS, tool_choice="required").message == message(
        "", awkward, NOTE
    )


def byte_tokens(text, tokenizer):
    return tokenizer.convert_tokens_to_ids(list(text))


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "smollm3"])
def test_elsewhere_a_forced_call_is_a_json_list(name):
    text = json.dumps([NOTE["function"]] * 2)
    done = said(text + "<eos>", family(name), tools=TOOLS, tool_choice="required")
    assert done.text == text and done.message == message("", NOTE, NOTE)


# Histories


def test_no_calls_are_as_if_absent():
    tokenizer, chat = family("llama3_1"), [*user("Hi"), message("Yes"), *user("So?")]
    for empty in ([], None):
        given = [chat[0], chat[1] | {"tool_calls": empty}, chat[2]]
        assert said("a", tokenizer, given).prompt_tokens == ids_of(tokenizer, chat)


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "mistral_nemo"])
@pytest.mark.parametrize("id", ["call_" + "0" * 36, None, "abcdefghi"])
def test_any_id_runs_under_mistral(name, id):
    tokenizer = family(name)
    prompt = tokenizer.decode(said("a", tokenizer, after_a_call(id=id)).prompt_tokens)
    first, second = re.findall(r'id": "(\w{9})"', prompt)
    assert first == second and (id != "abcdefghi" or first == id)


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v5"])
@pytest.mark.parametrize("arguments", ['{"text": "é"}', {"text": "é"}], ids=["text", "dict"])
def test_a_template_that_wants_arguments_as_text(name, arguments):
    tokenizer = family(name)
    given, true = (
        after_a_call(function={"name": "note", "arguments": one})
        for one in (arguments, '{"text": "é"}')
    )
    ids = said("a", tokenizer, given).prompt_tokens
    assert ids == ids_of(tokenizer, true) and '{"text": "é"}' in tokenizer.decode(ids)


@pytest.mark.parametrize("name", ["deepseekv3_v3", "deepseek_r1_distill", "gemma3"])
def test_calls_that_a_template_would_drop_are_an_error(name):
    with pytest.raises(ValueError, match="would leave them out"):
        said("a", family(name), after_a_call())


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_a_thought_in_a_history_under_any_name(name, field):
    tokenizer, chat = family(name), after_a_call()
    chat[1][field] = "Pondered"
    assert "Pondered" in tokenizer.decode(said("a", tokenizer, chat).prompt_tokens)


# The budget for thought


def begun(name):
    return THOUGHTS[name].partition("Hm")[0].rstrip("\n")


@pytest.mark.sample(12)
@pytest.mark.parametrize("labels", [None, ["yes", "no"]], ids=["free", "labels"])
@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("name", THOUGHTS)
def test_a_thought_ends_at_its_budget(name, markers, labels):
    tokenizer = family(name, markers)
    for budget in (0, 5):
        options = {"thinking_token_budget": budget, "choices": labels, "max_new_tokens": 80}
        done = said(begun(name) + "m" * 80, tokenizer, **options)
        thought, content = thought_and_content(done)
        assert (thought or "") == "m" * budget
        assert content in labels if labels else {*content} == {"m"}


def test_a_thought_within_its_budget_is_left_alone():
    tokenizer, text = family("qwen3"), THOUGHTS["qwen3"] + "Yes, and more<|im_end|>"
    assert said(text, tokenizer, thinking_token_budget=5).tokens == tokens_of(text, tokenizer)


@pytest.mark.both_paths
@pytest.mark.parametrize("accelerators", ["off", "always", "always,bursts"])
def test_budgets_share_a_batch_and_the_tokens_before_them_are_stocks(accelerators, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)
    tokenizer = family("qwen3_thinking_2507")
    model, closing = model_for(tokenizer), tokens_of("\n</think>", tokenizer)
    banned = [*model.generation_config.eos_token_id, closing[-1]]
    generator = hf_cb.ContinuousBatchGenerator(
        model, tokenizer, max_new_tokens=20, suppress_tokens=banned
    )
    budgets = [None, 0, 3, 11]
    requests = [Request(user("Hi"), thinking_token_budget=budget) for budget in budgets]
    requests += [Request(tokenizer.decode(ids_of(tokenizer, user("Hi"))), thinking_token_budget=4)]
    assert needs_host(generator._frontend.read(requests[1], 0).job.options.rules)

    def stock(ids, count):
        options = {"max_new_tokens": count, "suppress_tokens": banned, "do_sample": False}
        return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()

    for budget, done in zip([*budgets, 4], generator.run(requests, ordered=True), strict=True):
        start = stock(done.prompt_tokens, 20)[:budget] + closing * (budget is not None)
        rest = stock(done.prompt_tokens + start, 20 - len(start)) if len(start) < 20 else []
        assert done.tokens == start + rest
    assert generator.stats.peak_batch_size == 5


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("llama3_1", {}, "llama3_1 has no markers for a thought"),
        ("qwen3", {"thinking_token_budget": -1}, "at least 0"),
        ("qwen3", {"num_beams": 2}, "beams cannot follow a budget"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(name, options, error):
    with pytest.raises(ValueError, match=error):
        said("a", family(name), **{"thinking_token_budget": 5} | options)
