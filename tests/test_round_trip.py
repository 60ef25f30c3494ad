"""What a chat template writes comes back as the same message, whole or cut at any token."""

import json
import random
import re
from itertools import chain
from pathlib import Path

import pytest
from families import (
    ENDS,
    MARKERS,
    SPECIAL,
    TAGS,
    TEMPLATES,
    TOOLS,
    WITH_A_PARSER,
    call,
    family,
    model_for,
    said,
    tokens_of,
)
from jobs import user
from texts import byte_fallback
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from hf_cb import Request
from hf_cb.api.frontend import Frontend
from hf_cb.core.chat import reasoning_in
from hf_cb.decoding.messages import AnswerReader, message_of
from hf_cb.inputs.chats import for_template

pytestmark = pytest.mark.core

PIECES = [*"aé日🐐\"'\\\n{}&=7", "B c", "\\n", ", ", ", f(x)", "[1]", "< ", " > "]
EMPTY_THOUGHT = r"(<think>\s*)?(</think>\s*)?(<\|channel>thought\n<channel\|>)?"
# TRL's parsers for these leave escapes in a string, or end it at a quote.
REFUSED = [name for name in WITH_A_PARSER if name.startswith("lfm2")]
CURE = re.search(
    r"```json\n(.*?)```", (Path(__file__).parents[1] / "docs/chats.md").read_text(), re.DOTALL
)


def awkward(draw):
    return "".join(draw.choices(PIECES, k=draw.randint(1, 4))).strip() or "a"


def random_message(draw, name):
    # Gemma 4's earlier templates write null as `None`, which its parser takes for a malformed call.
    null = [] if name.startswith("gemma4") else [None]

    def arguments():
        values = {
            "text": draw.choice(["", "  ", "\n"]) + awkward(draw) + draw.choice(["", "\n"]),
            "count": draw.randint(-9, 99),
            "urgent": draw.random() < 0.5,
            "place": {"at": [1.5, *null, True], "name": "Å"},
            "tags": draw.sample(["a", "B, c", "é"], draw.randint(0, 2)),
        }
        return {key: values[key] for key in sorted(draw.sample(list(values), draw.randint(1, 3)))}

    calls = [
        call("note", **arguments()) if draw.random() < 0.8 else call("note_time")
        for _ in range(draw.randint(0, 3))
    ]
    message = {"role": "assistant", "content": "Well " + awkward(draw)}
    message |= {"content": ""} if calls and draw.random() < 0.5 else {}
    message |= {"reasoning_content": "Hm " + awkward(draw)} if draw.random() < 0.6 else {}
    return message | ({"tool_calls": calls} if calls else {})


def spoken(message, name, tokenizer, switches):
    """Return the text by which a model says the message, and as much of it as the format can hold."""
    calls = message.get("tool_calls", [])
    if name.startswith(("llama3", "gptoss")):  # a turn is content, or one call
        message = message | ({"content": "", "tool_calls": calls[:1]} if calls else {})
    if name.startswith("deepseek_r1"):
        message = {"role": "assistant", "content": "Well", "reasoning_content": "Hm"}

    def written(*turn):
        arguments = {
            "chat_template": TEMPLATES[name],
            "add_generation_prompt": not turn,
            **switches,
        }
        chat = for_template([*user("Hi"), *turn], tokenizer, arguments)
        return tokenizer.apply_chat_template(chat, tokenize=False, **arguments)

    prompt, whole = written(), written(message)
    bare = {key: value for key, value in message.items() if key != "reasoning_content"}
    header = re.sub(EMPTY_THOUGHT + r"\Z", "", prompt, count=1)
    answer = re.sub(EMPTY_THOUGHT, "", written(bare).removeprefix(header), count=1)
    is_opened = prompt.rstrip().endswith("<think>")
    if whole.startswith(prompt) and not (is_opened and "</think>" not in whole[len(prompt) :]):
        text = whole.removeprefix(prompt)
    elif is_opened:  # the history leaves out what the prompt opens
        text = message.get("reasoning_content", "") + "\n</think>\n\n" + answer
    else:
        text = answer
    text = re.match(rf".*?(?:{'|'.join(map(re.escape, ENDS))})", text + "<|user|>", re.DOTALL)[0]
    message = message if "Hm" in text else bare
    return text, message if "Well" in text else message | {"content": ""}


def parts(message):
    return reasoning_in(message) or "", message["content"].strip(), message.get("tool_calls", [])


def check_every_cut(format, tokens, message, draw):
    reasoning, content, calls = parts(message)
    reader = AnswerReader(format)
    for count, token in enumerate(tokens[:-1], 1):
        reader.read([token])
        told, cut = parts(reader.message), parts(message_of(format, tokens[:count]))
        assert not re.search(f"{SPECIAL}|{TAGS}", cut[0] + cut[1])
        for sooner, later in zip(told, cut, strict=True):
            assert later[: len(sooner)] == sooner
        assert reasoning.startswith(cut[0]) and calls[: len(cut[2])] == cut[2]
        assert content.startswith(cut[1])

    reader, deltas, left = AnswerReader(format), [], list(tokens)
    while left:  # in bursts
        size = draw.randint(1, 9)
        deltas.append(reader.read(left[:size]))
        del left[:size]
    thoughts, contents, lists = zip(*deltas, reader.finish(), strict=True)
    assert ("".join(thoughts), "".join(contents).strip(), [*chain(*lists)]) == parts(message)
    assert reader.message == message_of(format, tokens)


def round_trip(name, tokenizer, seed, with_model):
    draw = random.Random(f"{name} {seed}")
    switches = {
        key: True
        for key in ("enable_thinking", "thinking")
        if seed % 2 and re.search(rf"if (not )?{key}|{key} is", TEMPLATES[name])
    }
    text, message = spoken(random_message(draw, name), name, tokenizer, switches)
    # As ids, since DeepSeek's templates take no `tools`.
    prompt = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True, **switches)
    tools = {"tools": TOOLS, "tool_choice": "none" if name.startswith("deepseek_r1") else None}
    tokens = tokens_of(text, tokenizer)
    format = (
        Frontend(model_for(tokenizer), tokenizer)
        .read(Request(prompt["input_ids"], **tools), 0)
        .format
    )
    assert parts(message_of(format, tokens)) == parts(message), text
    check_every_cut(format, tokens, message, draw)
    if with_model:
        done = said(tokens, tokenizer, prompt["input_ids"], **tools)
        assert done.tokens == tokens and parts(done.message) == parts(message)


@pytest.mark.parametrize("name", [name for name in WITH_A_PARSER if name not in REFUSED])
def test_every_template(name):
    round_trip(name, family(name), seed=0, with_model=False)


@pytest.mark.sample(12)
@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("name", [name for name in WITH_A_PARSER if name not in REFUSED])
def test_more_messages_and_other_markers(name, markers):
    tokenizer = family(name, markers, is_real=markers == "plain")
    for seed in range(1, 7):
        round_trip(name, tokenizer, seed, with_model=seed == 1)


@pytest.mark.parametrize("name", REFUSED)
def test_a_parser_that_alters_arguments_is_refused(name):
    with pytest.raises(
        ValueError, match=f"of {name} reads the argument .* `tool_choice='required'`"
    ):
        said("a", family(name), tools=TOOLS)


@pytest.mark.skipif("python-call-list" not in CONTENT_PARSERS, reason="transformers is too old")
@pytest.mark.parametrize("name", ["lfm2_2_5_v3", "lfm2_2_5_v4", "lfm2_2_5_v5", "lfm2_2_5_vl"])
def test_the_manuals_cure_for_them(name):
    tokenizer = family(name)
    tokenizer.response_template = json.loads(CURE[1])
    for seed in range(6):
        round_trip(name, tokenizer, seed, with_model=False)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gemma4", "olmo3_instruct"])
def test_with_a_tokenizer_that_puts_a_space_before_a_text(name):
    tokenizer, like = byte_fallback(), family(name)
    tokenizer.add_tokens([*like.added_tokens_decoder.values()])
    tokenizer.chat_template, tokenizer.response_template = (
        like.chat_template,
        like.response_template,
    )
    done = said("a é b<eos>", tokenizer, tools=TOOLS)
    assert "".join(parts(done.message)[:2]) == done.text.strip() == "a é b"
    assert not done.message["content"].startswith(" ")


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_think",
        "llama3_1",
        "gptoss",
        "gemma4",
        "glm5",
        "minicpm5",
        "olmo3_instruct",
    ],
)
def test_a_garbled_answer_is_read_without_an_error_and_nothing_is_taken_back(name):
    tokenizer, draw = family(name), random.Random(name)
    format = (
        Frontend(model_for(tokenizer), tokenizer).read(Request(user("Hi"), tools=TOOLS), 0).format
    )
    for _ in range(60):
        *tokens, end = tokens_of(
            spoken(random_message(draw, name), name, tokenizer, {})[0], tokenizer
        )
        for _ in range(draw.randint(1, 4)):
            at, pool = draw.randrange(len(tokens) + 1), [*tokens, *range(3, 259, 16), 399]
            tokens[at : at + draw.randint(0, 9)] = draw.choices(pool, k=draw.randint(0, 3))
        reader = AnswerReader(format)
        deltas = [reader.read([token]) for token in [*tokens, end]]
        thoughts, contents, lists = zip(*deltas, reader.finish(), strict=True)
        whole = message_of(format, [*tokens, end])
        assert ("".join(thoughts), "".join(contents).strip(), [*chain(*lists)]) == parts(whole)
        assert not re.search("[\\ufdd0\\ufdd1]", json.dumps(whole, ensure_ascii=False))
