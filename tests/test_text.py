"""Text, chats and a tokenizer's output as prompts, and text in completions and updates."""

import random
from collections import defaultdict

import pytest
import torch
from helpers import alone, real_tokenizer, traced
from texts import (
    BOS,
    EOS,
    FAMILIES,
    TEMPLATE,
    VOCABULARY,
    byte_fallback,
    byte_level,
    new_text_model,
    saying,
    text_model,
    unigram,
)
from tokenizers import decoders
from transformers import ProcessorMixin

from hf_cb import Completion, ContinuousBatchGenerator, Request, Update
from hf_cb.decoding.text import Detokenizer, TextStream

pytestmark = pytest.mark.core
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A goat?"}]
CHAT_TEXT = "<bos>system: Be brief.<eos>user: A goat?<eos>assistant: "


class Processor(ProcessorMixin):
    """A real one whose only part is a tokenizer, since the others need an image library."""

    def __init__(self, tokenizer, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)


def answer(generator, prompt, **options):
    (completion,) = generator.run([Request(prompt, **options)])
    assert completion.error is None
    return completion


def drain(generator):
    return [update for updates in iter(generator.step, []) for update in updates]


def pieces_of(tokenizer, tokens):
    generator = ContinuousBatchGenerator(text_model(), tokenizer)
    generator.submit(Request([5], **saying(tokens)))
    updates = drain(generator)
    assert updates[-1].completion.text == tokenizer.decode(tokens, skip_special_tokens=True)
    return [update.text for update in updates]


def test_every_form_of_prompt_gets_stocks_answer():
    model, tokenizer, text = text_model(), byte_level(), "a café"
    ids, chat_ids = tokenizer.encode(text), tokenizer.encode(CHAT_TEXT, add_special_tokens=False)
    assert ids[0] == BOS and chat_ids.count(BOS) == 1
    padded = {"padding": "max_length", "max_length": 12}
    forms = [
        text,
        tokenizer(text),
        tokenizer([text]),
        tokenizer(text, return_tensors="pt"),
        tokenizer(text, return_tensors="np", return_token_type_ids=True),
        tokenizer(text, **padded, padding_side="right"),
        tokenizer(text, **padded, padding_side="left", return_tensors="pt"),
        tokenizer(text, **padded, return_attention_mask=False),
        {"input_ids": [EOS, *ids], "attention_mask": [0] + [1] * len(ids)},
    ]
    chats = [CHAT, tuple(CHAT), tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)]
    generator = ContinuousBatchGenerator(model, tokenizer, max_new_tokens=6)
    done = list(generator.run(map(Request, forms + chats), ordered=True))
    plain, of_chat = alone(model, [ids, chat_ids], 6)
    assert [c.error or c.tokens for c in done] == [plain] * len(forms) + [of_chat] * len(chats)
    assert done[0].text == tokenizer.decode(plain, skip_special_tokens=True) != ""


@pytest.mark.parametrize("has_template", [False, True])
def test_a_processor_serves_as_the_tokenizer(has_template):
    model, tokenizer = text_model(), byte_level()
    processor = Processor(tokenizer, TEMPLATE + "!" if has_template else None)
    generator = ContinuousBatchGenerator(model, processor, max_new_tokens=5)
    chat_ids = tokenizer.encode(CHAT_TEXT + "!" * has_template, add_special_tokens=False)
    plain, of_chat = alone(model, [tokenizer.encode("goat"), chat_ids], 5)
    in_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    assert answer(generator, CHAT).tokens == answer(generator, in_parts).tokens == of_chat
    for prompt in ("goat", processor(text="goat", return_tensors="pt")):
        assert answer(generator, prompt).text == tokenizer.decode(plain, skip_special_tokens=True)
    said = saying(tokenizer.encode("a:b"))
    assert answer(generator, "goat", stop_strings=":", **said).text == "a:"


IMAGE = {"type": "image", "path": "goat.png"}


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (["one", "two"], "needs one prompt"),
        ([CHAT, CHAT], "needs one prompt"),
        (CHAT[0], "a chat is a list"),
        ([{"content": "Hi"}], "message 0 .* `role`"),
        ([*CHAT, "Hi"], "message 2 .* `role`"),
        ([{"role": "user", "text": "Hi"}], "`content`"),
        ([{"role": "nobody", "content": "Hi"}], "cannot be tokenised: no such role"),
        ([{"role": "user", "content": [IMAGE]}], "must hold its image, loaded"),
        ({"input_ids": [4], "pixel_values": torch.ones(1, 3)}, "`pixel_values`.*only text"),
        ({"input_ids": [4], "token_type_ids": [1]}, "`token_type_ids`"),
        ({"inputs_embeds": torch.ones(1, 2, 64)}, "`inputs_embeds`"),
        ({"attention_mask": [1]}, "no `input_ids`"),
        ({"input_ids": []}, "empty"),
        ({"input_ids": [4.5]}, "token ids"),
        ({"input_ids": [[4], [5]]}, "one row"),
        ({"input_ids": [[4], [5, 6]]}, "one row"),
        ({"input_ids": [4, 5], "attention_mask": [1]}, "shape"),
        ({"input_ids": [4, 5], "attention_mask": [0, 0]}, "empty"),
        ({"input_ids": [4, 5, 6], "attention_mask": [1, 0, 1]}, "hole"),
        ({"input_ids": [4, 5], "position_ids": [3, 4]}, "position_ids"),
    ],
)
def test_a_bad_prompt_is_refused_by_name(prompt, message):
    generator = ContinuousBatchGenerator(text_model(), byte_level(), max_new_tokens=2)
    with pytest.raises(ValueError, match=message):
        generator.submit(Request(prompt))
    bad, good = generator.run([Request(prompt), Request("goat")], ordered=True)
    assert (bad.finish_reason, bad.text, good.finish_reason) == ("error", "", "length")


def test_token_types_are_refused_where_the_model_would_read_them():
    generator = ContinuousBatchGenerator(text_model("gpt2"), byte_level())
    with pytest.raises(ValueError, match="token_type_ids"):
        generator.submit(Request({"input_ids": [4], "token_type_ids": [0]}))


def test_without_a_tokenizer_or_a_template():
    model, tokenizer = text_model(), byte_level(chat_template=None)
    generator = ContinuousBatchGenerator(model, max_new_tokens=2)
    for prompt in ("goat", CHAT):
        with pytest.raises(ValueError, match="needs a tokenizer"):
            generator.submit(Request(prompt))
    with pytest.raises(ValueError, match=r"chat.template"):
        generator.submit(Request(CHAT, tokenizer=tokenizer))
    generator.submit(Request(tokenizer("goat")))
    updates = drain(generator)
    assert [update.text for update in updates] == [None, None]
    own = answer(generator, "goat", tokenizer=tokenizer)
    assert updates[-1].completion.text is None and own.tokens == updates[-1].completion.tokens
    assert own.text == tokenizer.decode(own.tokens)


def test_what_is_no_tokenizer_gives_no_text_and_spoils_no_other_request():
    generator = ContinuousBatchGenerator(text_model(), byte_level(), max_new_tokens=2)
    asked = [Request(prompt, tokenizer="a name") for prompt in ([5], "goat")] + [Request("goat")]
    ids, text, other = generator.run(asked, ordered=True)
    assert (len(ids.tokens), ids.text) == (2, None) and "tokenised" in text.error and other.text


def test_records_are_made_and_compared_without_their_text():
    generator = ContinuousBatchGenerator(text_model(), byte_level(), output_logprobs=False)
    generator.submit(Request([5], **saying([70, 71])))
    completion = Completion(0, [70, 71], None, "length")
    updates = drain(generator)
    assert updates == [Update(0, 70, None), Update(0, 71, completion)]
    assert updates[0].text and hash(updates[0]) == hash(Update(0, 70, None))


@pytest.mark.parametrize("family", [*FAMILIES, "real"])
@pytest.mark.filterwarnings("error")
def test_the_pieces_add_up_to_the_tokenizers_own_text(family):
    """Of any tokens, cut off anywhere: special ones, unknown ones and stray bytes too."""
    tokenizer, draw = FAMILIES.get(family, real_tokenizer)(), random.Random(0)
    decoder, size = Detokenizer(tokenizer), len(tokenizer)
    texts = ["a goat . do n't  ' s , café 🐐🐐\n日本 'v"] * (family != "few words")
    real = [id for text in texts for id in tokenizer.encode(text, add_special_tokens=False)]
    for length in [*range(1, 30), 150, 300]:
        tokens = []
        while len(tokens) < length:
            start = draw.randrange(len(real) or 1)
            others = [draw.randrange(size)], [draw.randrange(size)], [EOS], [size + 3]
            tokens += draw.choice([*[real[start : start + 9]] * 4, *others])
        stream, told = TextStream(decoder), ""
        for count in range(1, len(tokens) + 1):
            known = [token for token in tokens[:count] if token < size]
            whole = tokenizer.decode(known, skip_special_tokens=True)
            assert stream.whole(tokens[:count]) == told + stream.rest_of(whole) == whole
            told += stream.delta(tokens[:count])
            stream.acknowledge()
        assert len(told) >= len(whole) - 40


def test_a_character_comes_as_soon_as_it_is_whole():
    for tokenizer in (byte_level(), byte_level(clean_up_tokenization_spaces=True)):
        tokens = tokenizer.encode("é 日 .🐐", add_special_tokens=False)
        assert pieces_of(tokenizer, tokens) == ["é", " ", "", "", "日", " .", "", "", "", "🐐"]
        assert pieces_of(tokenizer, [*tokens[:4], EOS]) == ["é", " ", "", "", "\ufffd"]


def test_spaces_and_bytes_of_sentencepiece():
    tokenizer = byte_fallback()
    tokens = tokenizer.encode("a b日 c", add_special_tokens=False)
    assert pieces_of(tokenizer, tokens) == ["a", " b", "", "", "", "日 c"]
    assert pieces_of(tokenizer, [tokens[0], EOS, BOS, tokens[1]]) == ["a", "", "", " b"]


def test_a_space_that_the_clean_up_takes_out_is_never_streamed():
    tokenizer = unigram(cleans_up=True)
    pieces = pieces_of(tokenizer, tokenizer.encode("a goat , a cat . a goat do n't ."))
    assert "".join(pieces) == "a goat, a cat. a goat don't." and len(pieces[-1]) < 10


def test_a_tokenizer_that_rewrites_its_past_gets_a_warning():
    tokenizer = byte_level()
    steps = [decoders.ByteLevel(), decoders.Replace("bc", "XYZ")]
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)
    with pytest.warns(UserWarning, match="rewrote"):
        pieces_of(tokenizer, tokenizer.encode("abcd"))


@pytest.mark.parametrize("family", ["byte-level", "unigram, clean-up"])
def test_a_step_decodes_only_the_last_tokens(family, monkeypatch):
    tokenizer, sizes = FAMILIES[family](), []
    decoder, tokens = Detokenizer(tokenizer), tokenizer.encode("a goat, " * 80)
    decode, stream = decoder.decode, TextStream(decoder)
    monkeypatch.setattr(decoder, "decode", lambda some: sizes.append(len(some)) or decode(some))
    for count in range(len(tokens)):
        stream.delta(tokens[:count])
    assert len(tokens) > 400 and max(sizes) < 80


def test_a_cancelled_request_gives_up_the_text_that_was_held_back():
    tokenizer = byte_fallback()
    generator = ContinuousBatchGenerator(text_model(), tokenizer)
    id = generator.submit(Request([5], **saying(tokenizer.encode("a日本語")[1:])))
    waiting = generator.submit(Request([5]))
    generator.cancel(waiting)
    updates = [update for _ in range(4) for update in generator.step()]
    generator.cancel(id)
    updates += drain(generator)
    assert [u.text for u in updates if u.id == id] == ["a", "", "", "", "日"]
    assert {u.id: u.completion.text for u in updates if u.completion} == {id: "a日", waiting: ""}
    assert not generator._requests


@pytest.mark.parametrize("family", ["byte-level", "unigram, clean-up"])
def test_ctrl_c_loses_no_text_and_repeats_none(family):
    """Before each line that handles text, at each time that it runs."""
    model, tokenizer = new_text_model(), FAMILIES[family]()
    tokens = tokenizer.encode("a café do n't 🐐 .")[1:]
    assert max(tokens) < VOCABULARY
    generator, seen, texts = ContinuousBatchGenerator(model, tokenizer), set(), defaultdict(str)
    for cut in (len(tokens), 7):
        generator.submit(Request([5], id=cut, **saying(tokens[:cut])))

    def interrupt(frame):
        line = frame.f_code, frame.f_lineno
        if frame.f_code.co_filename.endswith(("text.py", "generator.py")) and line not in seen:
            seen.add(line)
            raise KeyboardInterrupt

    updates, interruptions = None, 0
    while updates != []:
        try:
            updates = traced(generator.step, interrupt)
        except KeyboardInterrupt:
            interruptions += 1
            continue
        seen.clear()
        for update in updates:
            texts[update.id] += update.text
    expected = {cut: tokenizer.decode(tokens[:cut], skip_special_tokens=True) for cut in texts}
    assert texts == expected and len(texts) == 2 and interruptions > 20 * len(tokens)
