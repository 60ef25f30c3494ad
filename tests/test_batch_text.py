"""The text of a choice in `hf-cb batch`: its echo, its stop strings and its tokens' places."""

import random

import pytest
import texts
import torch
from jobs import checkpoint, choices, user

BYTES, FALLBACK = texts.byte_level(), texts.byte_fallback()
GREEDY = {"temperature": 0, "logprobs": 0}


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def raw(text):
    return FALLBACK.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in text.encode()])


def scripted(folder, tokenizer, *scripts):
    """A checkpoint that says the rest of each list of tokens after its first."""
    bias = [[script[:end], 100.0 * end] for script in scripts for end in range(2, len(script) + 1)]
    return checkpoint(folder / "model", texts.text_model(), tokenizer, sequence_bias=bias)


@pytest.mark.parametrize("flags", [(), ("--num-beams", 2)])
def test_no_stop_string_ends_within_min_tokens(tmp_path, either_path, flags):
    folder = scripted(tmp_path, BYTES, ids(BYTES, "Q,a,b,c,d,e,f"))
    body = {"prompt": "Q", "max_tokens": 12, **GREEDY}
    cases = [(8, ","), (9, ","), (8, "d,"), (8, ",d")]
    given = [body | {"min_tokens": least, "stop": stop} for least, stop in cases]
    answers = choices(folder, tmp_path, *given, flags=flags)
    expected = [",a,b,c,d", ",a,b,c,d,e", ",a,b,c,", ",a,b,c,d,e,f"]
    assert [one["text"] for one in answers] == expected
    assert ["".join(one["logprobs"]["tokens"]) for one in answers] == expected
    assert [one["finish_reason"] for one in answers[-2:]] == ["stop", "length"]


def test_a_special_token_takes_no_room(tmp_path, either_path):
    answer = [*ids(BYTES, "x"), texts.BOS, *ids(BYTES, "yzw")]
    folder = scripted(tmp_path, BYTES, ids(BYTES, "Q") + answer, ids(BYTES, " ") + answer)
    body = {"prompt": "Q", "max_tokens": 5, **GREEDY}
    whole, inside, across, after, chat = choices(
        folder,
        tmp_path,
        body,
        body | {"stop": ["bos", "<bos>", "x<"]},
        body | {"stop": "xy", "max_tokens": 4},
        body | {"stop": "z"},
        {"messages": user("a"), "max_tokens": 5, "temperature": 0, "logprobs": True},
    )
    assert (whole["text"], whole["finish_reason"]) == ("xyzw", "length") and inside == whole
    assert whole["logprobs"]["text_offset"] == [0, 1, 1, 2, 3]
    assert (across["text"], across["finish_reason"]) == ("", "stop")
    assert after["text"] == "xy" and after["logprobs"]["tokens"] == ["x", "<bos>", "y"]
    assert b"".join(bytes(one["bytes"]) for one in chat["logprobs"]["content"]) == b"xyzw"


def test_a_stop_string_misses_the_space_that_a_chat_drops(tmp_path):
    tokenizer = texts.byte_fallback()
    tokenizer.chat_template = "{{ messages[0].content }}"
    folder = scripted(tmp_path, tokenizer, ids(tokenizer, "g a b a c"))
    body = {"stop": " a", "max_tokens": 4, "temperature": 0}
    chat, text = choices(folder, tmp_path, body | {"messages": user("g")}, body | {"prompt": "g"})
    assert (chat["message"]["content"], text["text"]) == ("a b", "")


def test_echo_is_the_prompt_as_it_was_sent(tmp_path, either_path):
    tokenizer = texts.byte_level()
    tokenizer.backend_tokenizer.normalizer = texts.normalizers.NFC()
    folder = scripted(tmp_path, tokenizer, ids(tokenizer, "Q!"))
    prompts = ["a<eos>Q", "cafe\N{COMBINING ACUTE ACCENT}Q", tokenizer.encode("a<eos>Q")]
    body = {"echo": True, "max_tokens": 1, "temperature": 0}
    answers = choices(folder, tmp_path, *(body | {"prompt": prompt} for prompt in prompts))
    expected = [prompts[0] + "!", prompts[1] + "!", "<bos>a<eos>Q!"]
    assert [one["text"] for one in answers] == expected


def test_bytes_on_both_sides_of_the_prompts_end_make_whole_characters(tmp_path, either_path):
    """The prompt's last eight tokens begin inside a character."""
    start, rest = raw("€€€") + raw("日")[:1], raw("日")[1:] + raw("本")
    folder = scripted(tmp_path, FALLBACK, raw("€")[-1:] + raw("語é"), start[-1:] + rest)
    body = {"max_tokens": 5, "temperature": 0}
    text, split, echoed = choices(
        folder,
        tmp_path,
        body | {"prompt": "a€€€", "logprobs": 0},
        body | {"prompt": start},
        body | {"prompt": start, "echo": True},
    )
    assert text["text"] == "語é" and text["logprobs"]["text_offset"] == [0, 0, 0, 1, 1]
    assert (split["text"], echoed["text"]) == ("日本", "€€€日本")


@pytest.mark.parametrize("family", ["byte-level", "byte fallback", "python"])
def test_a_stop_string_cuts_any_answer_where_its_text_has_it(tmp_path, family):
    """On the samples of a random model, which are full of broken characters and special tokens."""
    folder = checkpoint(tmp_path / "model", texts.text_model(), texts.FAMILIES[family]())
    bias = dict.fromkeys(["0", "1"], 3)
    bodies = [
        {"prompt": "a", "seed": seed, "temperature": 2, "logprobs": 0, "logit_bias": bias}
        for seed in range(8)
    ]
    draw, cases = random.Random(0), []
    for body, whole in zip(bodies, choices(folder, tmp_path, *bodies), strict=True):
        text, offsets = whole["text"], whole["logprobs"]["text_offset"]
        assert offsets == sorted(offsets) and offsets[-1] <= len(text)
        if letters := [one for one in text if one.isascii()]:
            stop = draw.choice(letters)
            cases.append((body | {"stop": stop}, text[: text.index(stop)]))
    answers = choices(folder, tmp_path, *(body for body, _ in cases))
    assert cases and [one["text"] for one in answers] == [text for _, text in cases]


def test_of_two_alternatives_with_one_spelling_the_likelier_wins(tmp_path, either_path):
    model, letter, (byte,) = texts.new_text_model(), FALLBACK.convert_tokens_to_ids("a"), raw("a")
    prompt = FALLBACK.encode("b")
    with torch.no_grad():
        best = model(torch.tensor([prompt])).logits[0, -1].argmax()
        head = model.lm_head.weight
        head[letter], head[byte] = head[best] * 1.2, head[best] * 1.1
        table = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    folder = checkpoint(tmp_path / "model", model, FALLBACK)
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 3}
    given = body, body | {"logit_bias": {str(byte): 100}}
    for token, one in zip((letter, byte), choices(folder, tmp_path, *given), strict=True):
        assert one["logprobs"]["token_logprobs"] == pytest.approx([table[token].item()], abs=1e-4)
        assert one["logprobs"]["top_logprobs"][0]["a"] == pytest.approx(
            table[letter].item(), abs=1e-4
        )
