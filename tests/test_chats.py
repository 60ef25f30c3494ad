"""Chats through their templates, in requests and in both commands."""

import pytest
import texts
from helpers import alone
from jobs import checkpoint, choices, generated, request, responses, user, write
from transformers import AutoTokenizer

from hf_cb import ContinuousBatchGenerator, Request
from hf_cb.data.job import encode

PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"
# For each way to read a message, what comes of the two parts "b" and "c".
TEMPLATES = {
    "prints": ("{{ m.content }}", "b\nc"),
    "trims": ("{{ m.content | trim }}", "b\nc"),
    "adds": ("{{ '' + m.content }}", "b\nc"),
    "skips lists": ("{% if m.content is string %}{{ m.content }}{% endif %}", "b\nc"),
    "dumps lists": ("{{ m.content if m.content is string else m.content | tojson }}", "b\nc"),
    "reads parts": (PARTS, "bc"),
    "reads a user's parts": (
        "{% if m.role == 'user' %}" + PARTS + "{% else %}{{ m.content }}{% endif %}",
        "bc",
    ),
}
THINKING = "{% if enable_thinking is false %}<think></think>{% endif %}"


def template_of(message):
    return "{% for m in messages %}{{ m.role }}:" + message + ";{% endfor %}"


def parts(*words):
    return [{"type": "text", "text": word} for word in words]


def assert_answered_as(prompts, chats, tokenizer, tmp_path):
    """As stock answers those ids, by a request and by each command."""
    model = texts.text_model()
    folder = checkpoint(tmp_path / "model", model, tokenizer)
    expected = alone(model, prompts, 6)
    generator = ContinuousBatchGenerator(model, tokenizer, max_new_tokens=6)
    done = generator.run(map(Request, chats), ordered=True)
    assert [one.error or one.tokens for one in done] == expected
    data = write(tmp_path / "in.jsonl", [{"instruction": chat} for chat in chats])
    assert [row.get("token_ids") for row in generated(folder, data, "--logprobs")] == expected
    bodies = [{"messages": chat, "temperature": 0, "max_tokens": 6} for chat in chats]
    said = [one["message"]["content"] for one in choices(folder, tmp_path, *bodies)]
    assert said == tokenizer.batch_decode(expected, skip_special_tokens=True)


def check_forms(kind, tmp_path):
    message, joined = TEMPLATES[kind]
    tokenizer = texts.byte_level(chat_template=template_of(message))
    chats = [
        [{"role": "system", "content": "a"}, *user("b")],
        [{"role": "system", "content": parts("a")}, *user(parts("b"))],
        [{"role": "system", "content": "a"}, *user(parts("b", "c"))],
    ]
    shown = [f"system:a;user:{text};" for text in ("b", "b", joined)]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in shown]
    assert_answered_as(prompts, chats, tokenizer, tmp_path)


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", list(TEMPLATES)[1:])
def test_a_template_gets_the_form_of_content_that_it_reads(kind, tmp_path):
    check_forms(kind, tmp_path)


def test_a_list_of_parts_is_never_printed(tmp_path, either_path):
    check_forms("prints", tmp_path)


def test_a_template_may_leave_a_message_out(tmp_path):
    message = "{% if m.role == 'user' %}{{ m.content }}{% endif %}"
    tokenizer = texts.byte_level(chat_template=template_of(message))
    chat = [{"role": "system", "content": parts("a")}, *user(parts("b", "c"))]
    prompt = tokenizer.encode("system:;user:b\nc;", add_special_tokens=False)
    assert_answered_as([prompt], [chat], tokenizer, tmp_path)


def test_a_control_token_in_a_message_is_sanitised_if_the_tokenizer_says_so(tmp_path, either_path):
    texts.byte_level(sanitize_control_tokens=True).save_pretrained(tmp_path)
    tokenizer, chat = AutoTokenizer.from_pretrained(tmp_path), user("a<eos>b")
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    if ids.count(texts.EOS) != 1:
        pytest.skip("this transformers has no `sanitize_control_tokens`")
    assert encode(tokenizer, "a<eos>b", chat=True) == ids
    assert_answered_as([ids, ids], [chat, user(parts("a<eos>b"))], tokenizer, tmp_path)


def test_reasoning_effort_none_turns_thinking_off(tmp_path, either_path):
    model, tokenizer = texts.text_model(), texts.byte_level(chat_template=texts.TEMPLATE + THINKING)
    prompts = [
        tokenizer.apply_chat_template(user("a"), add_generation_prompt=True, **more)["input_ids"]
        for more in ({}, {"enable_thinking": False})
    ]
    expected = tokenizer.batch_decode(alone(model, prompts, 6), skip_special_tokens=True)
    body = {"messages": user("a"), "temperature": 0, "max_tokens": 6}
    folder = checkpoint(tmp_path / "model", model, tokenizer)
    answers = choices(folder, tmp_path, body, body | {"reasoning_effort": "none"})
    assert [one["message"]["content"] for one in answers] == expected and len(set(expected)) == 2


@pytest.mark.parametrize("ending", ["<think>", "{# enable_thinking #}<think>"])
def test_reasoning_effort_is_refused_where_it_would_do_nothing(tmp_path, ending):
    tokenizer = texts.byte_level(chat_template=texts.TEMPLATE + ending)
    folder = checkpoint(tmp_path / "model", texts.text_model(), tokenizer)
    given = [
        request("none", messages=user("a"), reasoning_effort="none"),
        request("high", messages=user("a"), reasoning_effort="high"),
        request("text", prompt="a", reasoning_effort="none"),
    ]
    errors = [line["error"] for line in responses(folder, tmp_path, given)]
    assert {(one["code"], one["param"]) for one in errors} == {
        ("unsupported_parameter", "reasoning_effort")
    }
    assert "no `enable_thinking`" in errors[0]["message"]
