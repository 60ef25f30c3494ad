"""The chunks of a stream add up to the whole response, wherever the answer is cut."""

import random

import pytest
import texts
from families import TOOLS, WITH_A_PARSER, family, model_for, tokens_of
from jobs import user
from serving import folded
from test_round_trip import REFUSED, parts, random_message, spoken

from hf_cb.api.frontend import Frontend
from hf_cb.api.prepared import Progress
from hf_cb.decoding.messages import AnswerReader
from hf_cb.openai.bodies import ChatBody, CompletionBody
from hf_cb.openai.exchange import Exchange


def written(frontend, kind, given, said, sizes=None, prompt=None):
    """Return the choice of a model that wants to say these tokens. With `sizes`, they come in such bursts."""
    body = kind.read(given | {"stream": sizes is not None})
    exchange = Exchange(body, prompt or body.read_prompts(None), frontend, [0], None)
    prepared, response = frontend.read(exchange.requests[0], 0), exchange.response([], "a", "b")
    job, reason = prepared.job, None
    while not reason:
        job.tokens.append(said[len(job.tokens)])
        is_stopped = any(stopper([job]) for stopper in job.options.rules.stoppers)
        reason = "eos" if job.tokens[-1] in job.options.rules.eos else is_stopped and "stop"
        reason = reason or (len(job.tokens) == len(said) and "length")
    tokens, reader = job.tokens, prepared.format and AnswerReader(prepared.format)
    logprobs, count, chunks = [-float(at) for at in range(len(tokens))], 0, []
    while count < len(tokens):
        new = tokens[count : count + (sizes() if sizes else len(tokens))]
        is_last = (count := count + len(new)) == len(tokens)
        if reader:
            reader.read(new)
        if reader and is_last:
            reader.finish()
        message, end = reader.message if reader else None, reason if is_last else None
        progress = Progress(tokens[:count], logprobs, [], message, end, list(range(count)))
        if not sizes:
            return response.whole([progress])["choices"][0]
        chunks += response.chunks(0, progress)
    return folded(part for chunk in chunks for part in chunk["choices"])[0]


def assert_adds_up(frontend, kind, given, said, draw, **more):
    whole = written(frontend, kind, given, said, **more)
    for sizes in (lambda: 1, lambda: draw.randint(1, 9)):
        assert written(frontend, kind, given, said, sizes, **more) == whole, (given, said)
    return whole


def some_of(text, draw):
    """Return stop strings: one that the text has, and one that it only begins."""
    first, second = (
        text[(at := draw.randrange(len(text))) : at + draw.randint(1, 6)] for _ in "ab"
    )
    return [first, second + "~"]


@pytest.mark.parametrize("name", [name for name in WITH_A_PARSER if name not in REFUSED])
def test_the_round_trip_of_every_template(name):
    tokenizer, draw = family(name), random.Random(name)
    frontend = Frontend(model_for(tokenizer), tokenizer)
    text, message = spoken(random_message(draw, name), name, tokenizer, {})
    said, (reasoning, content, calls) = tokens_of(text, tokenizer), parts(message)
    # As ids, since DeepSeek's templates take no `tools`.
    prompt = [tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]]
    given = {"tools": TOOLS, "tool_choice": "none" if name.startswith("deepseek_r1") else None}
    whole = assert_adds_up(frontend, ChatBody, given, said, draw, prompt=prompt)["message"]
    assert (whole.get("reasoning", ""), (whole["content"] or "").strip()) == (reasoning, content)
    names = [one["function"]["name"] for one in whole.get("tool_calls", [])]
    assert names == [one["function"]["name"] for one in calls]
    given |= {"stop": some_of(text, draw), "logprobs": True}
    assert_adds_up(frontend, ChatBody, given, said, draw, prompt=prompt)
    assert_adds_up(
        frontend, ChatBody, given, said[: draw.randrange(1, len(said))], draw, prompt=prompt
    )


@pytest.mark.parametrize("name", texts.FAMILIES)
def test_any_tokens_under_any_fields(name):
    """Random tokens are full of broken characters and special tokens."""
    tokenizer, draw = texts.FAMILIES[name](), random.Random(name)
    if name.startswith(("unigram", "few")):  # stock spells each token after these letters
        tokenizer.add_tokens(["abcdef"])
    tokenizer.chat_template = "{{ messages[0].content }}"
    frontend = Frontend(texts.text_model(), tokenizer, eos_token_id=texts.EOS)
    words = tokens_of("a" if name == "few words" else "a é. 日🐐 a", tokenizer)
    for _ in range(60):
        pieces = [words, words[: draw.randrange(9)], [0], [draw.randrange(3, len(tokenizer))]]
        said = [token for piece in draw.choices(pieces, k=5) for token in piece] + [words[0]]
        said += [texts.EOS] * draw.randint(0, 1)
        flags = "return_token_ids", "return_tokens_as_token_ids", "skip_special_tokens"
        given = {flag: draw.random() < 0.4 for flag in flags}
        stop = [one for one in some_of(tokenizer.decode(said), draw)] + ["aaaa"]
        given |= {"stop": draw.choice([None, stop]), "min_tokens": draw.choice([0, 0, 4])}
        chat = {"messages": user("a"), "logprobs": draw.random() < 0.5}
        assert_adds_up(frontend, ChatBody, given | chat, said, draw)
        text = {"prompt": words[: draw.randint(1, 5)], "logprobs": draw.choice([None, 0])}
        text["echo"] = text["logprobs"] is None and draw.random() < 0.5
        whole = assert_adds_up(frontend, CompletionBody, given | text, said, draw)
        if given["return_token_ids"] and whole["logprobs"]:
            assert len(whole["logprobs"]["tokens"]) == len(whole["token_ids"])


@pytest.mark.parametrize(
    ("text", "stop", "reasoning", "content"),
    [
        ("<think>\nHm\n</think>\n\nGo\nResult: 3", "\nResult: ", "Hm", "Go"),
        ("<think>\nHm\n</think>\n\nResult: 3", "\nResult:", "Hm", None),
        ("<think>\nHm. So\n</think>\n\nGo", ". ", "Hm", None),
        ("<think>\nHm\n</think>\n\nResults\nRes", "\nResult", "Hm", None),
        ("<think>\nHm\n</think>\n\nA Result\nRes", "\nResult", "Hm", "A Result\nRes"),
    ],
)
def test_a_stop_string_is_cut_though_the_parser_has_stripped_its_blanks(
    text, stop, reasoning, content
):
    tokenizer = family("qwen3")
    frontend, given = (
        Frontend(model_for(tokenizer), tokenizer),
        {"messages": user("Hi"), "stop": stop},
    )
    said = tokens_of(text, tokenizer)
    message = assert_adds_up(frontend, ChatBody, given, said, random.Random(0))["message"]
    assert (message["reasoning"], message["content"]) == (reasoning, content)


def test_text_is_held_back_only_while_a_stop_string_may_take_it():
    tokenizer = texts.byte_level()
    frontend, said = Frontend(texts.text_model(), tokenizer), tokens_of("xyxyz!", tokenizer)
    body = CompletionBody.read({"prompt": "a", "stop": "xyz?", "stream": True})
    response = Exchange(body, body.read_prompts(None), frontend, [0], None).response([], "a", "b")
    chunks = [response.chunks(0, Progress(said[:n], [], [], None, None)) for n in range(1, 7)]
    assert [chunk["choices"][0]["text"] for (chunk,) in chunks] == ["", "", "xy", "", "", "xyz!"]


def test_special_tokens_that_are_asked_for_stay_in_a_parsed_message():
    tokenizer = family("qwen3")
    tokenizer.add_tokens(["<|box|>"], special_tokens=True)
    frontend = Frontend(model_for(tokenizer), tokenizer)
    said = tokens_of("<think>\nHm\n</think>\n\nAt <|box|>1<|im_end|>", tokenizer)
    for skips, content in ((True, "At 1"), (False, "At <|box|>1")):
        given = {"messages": user("Hi"), "skip_special_tokens": skips}
        message = assert_adds_up(frontend, ChatBody, given, said, random.Random(0))["message"]
        assert (message["reasoning"], message["content"]) == ("Hm", content)
