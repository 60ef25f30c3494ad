"""`hf-cb batch`, held against the `openai` package's types and against stock."""

import json
import math
from collections import Counter

import pytest
import texts
import torch
from helpers import alone
from jobs import batch, names_in, request, responses, user
from openai.types import BatchError, Completion, completion_create_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_create_params
from transformers import AutoModelForCausalLM

TOKENIZER = texts.byte_level()
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its answers are in ASCII, so that a part of one can be a stop string."""
    path = texts.save_chat_model(tmp_path_factory.mktemp("chat"))
    model = AutoModelForCausalLM.from_pretrained(path)
    plain = {texts.EOS, *TOKENIZER.encode(bytes(range(32, 127)).decode())[1:]}
    model.generation_config.suppress_tokens = sorted({*range(texts.VOCABULARY)} - plain)
    model.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def bodies(folder, tmp_path, *given, flags=()):
    requests = [request(str(i), **body) for i, body in enumerate(given)]
    lines = responses(folder, tmp_path, requests, *flags)
    assert [line["error"] for line in lines] == [None] * len(given)
    assert [line["custom_id"] for line in lines] == [one["custom_id"] for one in requests]
    assert len({line["id"] for line in lines}) == len(given)
    parsed = []
    for body, line in zip(given, lines, strict=True):
        kind, response = ChatCompletion if "messages" in body else Completion, line["response"]
        assert response["status_code"] == 200 and response["request_id"]
        parsed.append(kind.model_validate(response["body"], strict=True, extra="forbid"))
    return parsed


def decode(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_greedy_answers_are_stocks(folder, model, tmp_path, capsys):
    parts = user([{"type": "text", "text": "Hi"}])
    chat, text = bodies(
        folder,
        tmp_path,
        {"messages": [{"role": "developer", "content": "No"}, *parts], "model": "gpt", **GREEDY},
        {
            "prompt": ["one", [5, 6, 7]],
            "n": 2,
            "echo": True,
            "user": "a",
            "stream": False,
            **GREEDY,
        },
    )
    messages = [{"role": "system", "content": "No"}, *user("Hi")]
    ids = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    prompts = [TOKENIZER.encode("one"), [5, 6, 7]]
    answer, *others = alone(model, [ids, *prompts], 8)
    assert (chat.choices[0].message.content, chat.model) == (decode(answer), folder)
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (len(ids), len(answer))
    expected = [decode(a + b) for a, b in zip(prompts, others, strict=True) for _ in range(2)]
    assert [(one.index, one.text) for one in text.choices] == list(enumerate(expected))
    assert text.usage.total_tokens == sum(map(len, prompts + others * 2))
    assert "requests name the model 'gpt'" in capsys.readouterr().out


def test_budgets_and_reasons(folder, tmp_path):
    endless = {"logit_bias": {str(texts.EOS): -100}}
    answers = bodies(
        folder,
        tmp_path,
        {"messages": user("a"), "max_completion_tokens": 3.0, **endless},
        {"prompt": "a", **endless},
        {"messages": user("a" * 220), **endless},
        {"prompt": [5] * 250, "max_tokens": 100, **endless},
        {"prompt": "a", "logit_bias": {str(texts.EOS): 100}, "logprobs": 0},
    )
    made = [answer.usage.completion_tokens for answer in answers]
    assert made == [3, 16, 256 - answers[2].usage.prompt_tokens, 6, 1]
    assert [one.choices[0].finish_reason for one in answers] == ["length"] * 4 + ["stop"]
    assert answers[4].choices[0].text == "" and answers[4].choices[0].logprobs.tokens == []


def test_seeds(folder, tmp_path):
    body = {"prompt": "a", "n": 3, "max_tokens": 8}
    given = body | {"seed": -1}, body | {"seed": -1}, body | {"seed": 2}, body, body
    samples = [[one.text for one in answer.choices] for answer in bodies(folder, tmp_path, *given)]
    assert samples[0] == samples[1] and len({text for some in samples for text in some}) == 12
    (again,) = responses(folder, tmp_path, [request("4", **body)], output="again.jsonl")
    assert [one["text"] for one in again["response"]["body"]["choices"]] == samples[4]


def test_a_stop_string_is_left_out_and_counts_only_in_the_answer(folder, model, tmp_path):
    whole = decode(alone(model, [TOKENIZER.encode("one")], 8)[0])
    stop, across = whole[3:5], "e" + whole[0]
    assert whole.index(stop) == 3 and across not in whole
    stops = stop, [across], [across, stop]
    given = ({"prompt": "one", "stop": one, "logprobs": 0, **GREEDY} for one in stops)
    choices = [answer.choices[0] for answer in bodies(folder, tmp_path, *given)]
    expected = [(whole[:3], "stop"), (whole, "length"), (whole[:3], "stop")]
    assert [(one.text, one.finish_reason) for one in choices] == expected
    assert "".join(choices[0].logprobs.tokens) == whole[:3]


def test_logprobs_are_teacher_forcing(folder, model, tmp_path):
    ids = TOKENIZER.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]
    chat, text = bodies(
        folder,
        tmp_path,
        {"messages": user("Hi"), "logprobs": True, "top_logprobs": 3, **GREEDY},
        {"prompt": ids, "logprobs": 3, **GREEDY},
    )
    (tokens,) = alone(model, [ids], 8)
    table = model(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
    expected = pytest.approx(table[range(8), tokens].tolist(), abs=1e-4)
    content, flat = chat.choices[0].logprobs.content, text.choices[0].logprobs
    assert [one.logprob for one in content] == expected and flat.token_logprobs == expected
    assert b"".join(bytes(one.bytes) for one in content).decode() == decode(tokens)
    tops = [other.logprob for one in content for other in one.top_logprobs]
    assert tops == pytest.approx(table.topk(3)[0].flatten().tolist(), abs=1e-4)
    for token, offset, top in zip(flat.tokens, flat.text_offset, flat.top_logprobs, strict=True):
        assert text.choices[0].text.startswith(token, offset) and token in top


def test_penalties_follow_the_published_formula(folder, model, tmp_path):
    ids, tokens, banned = TOKENIZER.encode("aaaa"), [], model.generation_config.suppress_tokens
    for _ in range(8):
        logits = model(torch.tensor([ids + tokens])).logits[0, -1].detach()
        logits[[*banned, texts.EOS]] = -math.inf
        for token, count in Counter(tokens).items():
            logits[token] -= count * -2 + -1.5
        tokens.append(int(logits.argmax()))
    assert tokens != alone(model, [ids], 8)[0]
    fields = {"frequency_penalty": -2, "presence_penalty": -1.5, "logit_bias": {"2": -100}}
    (answer,) = bodies(folder, tmp_path, {"prompt": "aaaa", **fields, **GREEDY})
    assert answer.choices[0].text == decode(tokens)


def test_response_formats(tmp_path):
    folder = texts.save_chat_model(tmp_path / "model")
    schema = {"name": "a", "strict": True, "schema": {"enum": [{"horns": True}, {"horns": False}]}}
    forms = {"type": "json_schema", "json_schema": schema}, {"type": "json_object"}
    given = ({"messages": user("a"), "response_format": form, "max_tokens": 30} for form in forms)
    first, second = (answer.choices[0] for answer in bodies(folder, tmp_path, *given))
    assert json.loads(first.message.content) in schema["schema"]["enum"]
    assert first.finish_reason == "stop" and second.message.content.startswith("{")


def test_a_continuation_keeps_its_first_space(tmp_path):
    texts.text_model().save_pretrained(tmp_path / "model")
    (tokenizer := texts.byte_fallback()).save_pretrained(tmp_path / "model")
    bias = {str(tokenizer.convert_tokens_to_ids("▁a")): 100}
    (answer,) = bodies(tmp_path / "model", tmp_path, {"prompt": "b", "logit_bias": bias, **GREEDY})
    assert answer.choices[0].text == " a" * 8


def image(url):
    return user([{"type": "image_url", "image_url": {"url": url}}])


CHAT = {"messages": user("a"), "max_tokens": 2}
WRONG_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "goat"}}}
BAD = [
    ('{"custom_id": "cut", "body": {', "not valid JSON"),
    ("[1]", "must be a JSON object"),
    ("[" * 100_000, "at most 100 deep"),
    (request("first", **CHAT), "line 1 has the same `custom_id`"),
    (request(7, **CHAT), "needs a `custom_id`"),
    (request("\ud83d", **CHAT), "half of a surrogate pair"),
    (request("get", **CHAT) | {"method": "GET"}, "must be POST"),
    (request("url", **CHAT) | {"url": "/v1/embeddings"}, "`url` must be"),
    (request("outside", **CHAT) | {"seed": 1}, "does it belong in `body`"),
    (request("body") | {"body": "a"}, "`body` must be"),
    *(
        (request(f"case {i}", **body), message)
        for i, (body, message) in enumerate(
            [
                ({}, "`prompt` must be"),
                ({"prompt": [9999]}, "the prompt has token id 9999"),
                ({"prompt": "a" * 300}, "the model's context 256"),
                ({"prompt": "a" * 2_000_000}, "the limit is 1,500,000"),
                ({"prompt": "\ud83d"}, "half of a surrogate pair"),
                ({"prompt": "a", "max_tokens": 0}, "`max_tokens` must be from 1"),
                ({"prompt": "a", "best_of": 3}, "cannot honour `best_of`"),
                ({"prompt": "a", "logprobs": True}, "`logprobs` has the wrong type"),
                (CHAT | {"tools": [{"type": "function"}]}, "cannot honour `tools`"),
                (CHAT | {"stream": True}, "cannot honour `stream`"),
                (CHAT | {"temprature": 0}, "cannot honour `temprature`"),
                (CHAT | {"temperature": "0"}, "wrong type"),
                (CHAT | {"temperature": math.nan}, "must be from 0 to 2"),
                (CHAT | {"n": 0}, "must be from 1 to"),
                (CHAT | {"max_completion_tokens": 3}, "differ"),
                (CHAT | {"top_logprobs": 2}, "needs `logprobs`"),
                (CHAT | {"stop": [""]}, "none empty"),
                (CHAT | {"logit_bias": {"9999": 1}}, "past this model's"),
                (CHAT | {"response_format": {"type": "xml"}}, "`response_format` must"),
                (CHAT | {"response_format": WRONG_SCHEMA}, "`json_schema` is wrong"),
                ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "`tool_calls`"),
                ({"messages": image("https://example.invalid/a.png")}, "none is opened"),
                ({"messages": image("data:image/png;base64,AAAA")}, "is none of PNG"),
            ]
        )
    ),
]


def test_a_bad_request_gets_an_error_line_and_the_rest_run(folder, tmp_path, capsys):
    given = [request("first", **CHAT), *(line for line, _ in BAD), request("last", **CHAT)]
    first, *failed, last = responses(folder, tmp_path, given)
    assert first["response"] and last["response"]
    for number, (line, (sent, message)) in enumerate(zip(failed, BAD, strict=True), 2):
        error = BatchError.model_validate(line["error"], strict=True, extra="forbid")
        assert error.message.startswith(f"line {number}: ") and message in error.message
        assert line["response"] is None and error.line == number and len(error.message) < 300
        assert line["custom_id"] == (None if isinstance(sent, str) else sent["custom_id"])
    assert f"{len(BAD)} failed" in capsys.readouterr().out


def test_no_published_field_is_passed_over_unless_it_has_no_bearing(folder, tmp_path):
    """None accepts this value, so a field that takes it is not read."""
    given = [
        request(f"{name} {len(body)}", **body | {name: [[[]]]})
        for body, module in (
            (CHAT, chat_create_params),
            ({"prompt": "a"}, completion_create_params),
        )
        for name in module.CompletionCreateParamsNonStreaming.__annotations__
    ]
    taken = {
        line["custom_id"][:-2] for line in responses(folder, tmp_path, given) if line["response"]
    }
    expected = """user metadata store service_tier safety_identifier prediction prompt_cache_key
        prompt_cache_options prompt_cache_retention parallel_tool_calls"""
    assert taken <= set(expected.split()) and len(given) > 50


def test_resumes_by_custom_id(folder, tmp_path, capsys):
    a, b, c, d = (request(name, prompt=name, max_tokens=4) for name in "abcd")
    responses(folder, tmp_path, [a, request("b", prompt="b", n=0), c])
    reordered = dict(reversed(c.items())) | {"body": dict(reversed(c["body"].items()))}
    whole = responses(folder, tmp_path, [d, reordered, b, a])
    assert "0 failed, 2 kept" in capsys.readouterr().out
    assert whole == responses(folder, tmp_path, [d, c, b, a], output="whole.jsonl")
    changed = request("b", prompt="b", max_tokens=5)
    assert "line 3: request 'b' has changed" in batch(folder, tmp_path, [d, c, changed, a])
    assert "out.jsonl, line 1 answers a request" in batch(folder, tmp_path, [c, b, a])
    assert "seed was 0, now 1" in batch(folder, tmp_path, [d, c, b, a], "--seed", 1)


@pytest.mark.parametrize("lines", [[], [{"prompt": "a"}], ["a,b", "1,2"], [[request("a")]]])
def test_another_kind_of_file_is_refused_whole(tmp_path, lines):
    assert "has no requests, one on each line" in batch("none", tmp_path, lines)
    assert names_in(tmp_path) == ["requests.jsonl"]
