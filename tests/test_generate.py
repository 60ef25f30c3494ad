"""`hf-cb generate`: what goes into a prompt, and what into a line."""

import datetime
import json
from decimal import Decimal

import pyarrow
import pytest
import texts
import torch
from helpers import alone
from jobs import generate, generated, instructions, names_in, user, write
from pyarrow import parquet
from transformers import AutoModelForCausalLM

TOKENIZER = texts.byte_level()
NOWHERE = "/no/such/model"  # an error that is not about it came before the model was needed


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return texts.save_chat_model(tmp_path_factory.mktemp("chat"))


def stock(folder, chats):
    ids = [TOKENIZER.apply_chat_template(c, add_generation_prompt=True)["input_ids"] for c in chats]
    answers = alone(AutoModelForCausalLM.from_pretrained(folder), ids, 6)
    return TOKENIZER.batch_decode(answers, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_chats_and_a_system_prompt(chat_model, tmp_path, kind):
    chats = [user("Hi"), [*user("Café?"), {"role": "assistant", "content": "No"}, *user("Why?")]]
    data = tmp_path / f"in.{kind}"
    if kind == "parquet":
        parquet.write_table(pyarrow.table({"messages": chats}), data)
    elif kind == "csv":
        write(data, ["Messages", *('"' + json.dumps(c).replace('"', '""') + '"' for c in chats)])
    else:
        write(data, [{"messages": chat} for chat in chats])
    rows = generated(chat_model, data, "--column", "messages", "--system", "Be brief")
    system = {"role": "system", "content": "Be brief"}
    assert [row["prompt"] for row in rows] == chats
    assert [row["completion"] for row in rows] == stock(chat_model, [[system, *c] for c in chats])


def test_a_template_takes_cells_as_typed(chat_model, tmp_path):
    lines = ['{"Task": "Price {x}", "the input": 1.10}', '{"Task": "None", "the input": null}']
    rows = generated(
        chat_model, write(tmp_path / "in.jsonl", lines), "--template", "{task}: {{{the input}}}"
    )
    prompts = ["Price {x}: {1.10}", "None: {}"]
    assert [row["prompt"] for row in rows] == prompts
    assert [row["completion"] for row in rows] == stock(chat_model, map(user, prompts))


def test_kept_columns_are_as_they_were(saved_model, tmp_path):
    cells = ['"007"', "7", "1.10", "1E400", "0.1234567890123456789012", '{"a": [true, null]}', '""']
    lines = [f'{{"instruction": "a", "id": {cell}, "completion": "=1+1"}}' for cell in cells]
    data = write(tmp_path / "in.jsonl", [*lines, {"instruction": "b"}])
    rows = generated(saved_model, data, "--keep", "id", "completion=reference")
    for cell, line in zip(cells, (tmp_path / "out.jsonl").read_text().splitlines(), strict=False):
        assert f'"id": {cell}, "reference": "=1+1"' in line
    assert "id" not in rows[-1]

    data = write(tmp_path / "in.csv", ["id;instruction", "007;a", " 1,0 ;b", ";c"])
    rows = generated(saved_model, data, "--keep", "id", output=tmp_path / "csv.jsonl")
    assert [row["id"] for row in rows] == ["007", " 1,0 ", ""]

    more = {"day": datetime.date(2024, 2, 1), "price": Decimal("1.10"), "gap": float("nan")}
    table = pyarrow.Table.from_pylist([{"instruction": "a", **more}])
    parquet.write_table(table, data := tmp_path / "in.parquet")
    for _ in range(2):  # nor do they seem to have changed
        generated(saved_model, data, "--keep", *more, output=tmp_path / "parquet.jsonl")
    assert '"2024-02-01", "price": 1.10, "gap": null' in (tmp_path / "parquet.jsonl").read_text()


def test_samples(saved_model, tmp_path):
    data = instructions(tmp_path, 3)
    rows = generated(saved_model, data, "--n", 4)
    assert [(row["row"], row["sample"]) for row in rows] == [divmod(i, 4) for i in range(12)]
    assert len({row["completion"] for row in rows}) > 9
    single = generated(saved_model, data, "--temperature", 1, output=tmp_path / "single.jsonl")
    assert [row | {"sample": 0} for row in single] == rows[::4]


def test_a_schema_and_the_summary(chat_model, tmp_path, capsys):
    schema = write(tmp_path / "schema.json", [{"enum": ["a", "longer than six tokens"]}])
    rows = generated(chat_model, instructions(tmp_path, 2), "--json-schema", schema, "--n", 12)
    whole = [json.loads(row["completion"]) for row in rows if row["finish_reason"] == "eos"]
    assert set(whole) == {"a"} and len(whole) < 24
    printed = capsys.readouterr()
    assert f"{24 - len(whole)} cut off at the token limit, 0 failed" in printed.out
    assert f"{sum(row['tokens'] for row in rows)} new tokens" in printed.out
    assert "24/24" in printed.err and "<00:00" in printed.err and "tokens/s" in printed.err


def test_logprobs_are_teacher_forcing_and_a_stop_string_stops(saved_model, tokenizer, tmp_path):
    data = instructions(tmp_path, 1)
    (row,) = generated(saved_model, data, "--top-logprobs", 2, "--temperature", 0.7)
    prompt, tokens = tokenizer.encode(row["prompt"]), row["token_ids"]
    logits = AutoModelForCausalLM.from_pretrained(saved_model)(
        torch.tensor([prompt + tokens])
    ).logits
    table = (logits[0, len(prompt) - 1 : -1] / 0.7).log_softmax(-1)
    assert row["logprobs"] == pytest.approx(table[range(len(tokens)), tokens].tolist(), abs=1e-4)
    assert [[one["id"] for one in top] for top in row["top_logprobs"]] == table.topk(2)[1].tolist()
    assert all(one["text"] == tokenizer.decode(one["id"]) for one in row["top_logprobs"][0])
    start = tokenizer.decode(tokens[:2])
    flags = "--temperature", 0.7, "--stop", start
    (row,) = generated(saved_model, data, *flags, output=tmp_path / "stopped.jsonl")
    assert (row["completion"], row["finish_reason"]) == (start, "stop")


def test_a_row_that_the_template_refuses_fails_alone_and_can_be_mended(tmp_path, capsys):
    folder = texts.save_chat_model(tmp_path / "model")
    texts.byte_level(chat_template=texts.TEMPLATE.replace("nobody", "tool")).save_pretrained(folder)
    chats = [user("a"), [{"role": "tool", "content": "b"}], user("c")]
    data = write(tmp_path / "in.jsonl", [{"instruction": chat} for chat in chats])
    assert "no such role" in generated(folder, data)[1]["error"]
    printed = capsys.readouterr()
    assert (
        "1 failed" in printed.out
        and "in.jsonl, line 2: the prompt cannot be tokenised" in printed.err
    )
    chats[1] = user("b")
    rows = generated(folder, write(data, [{"instruction": chat} for chat in chats]))
    assert [row["completion"] for row in rows] == stock(folder, chats)
    assert "0 failed, 2 kept" in capsys.readouterr().out


SYSTEM = [{"role": "system", "content": "a"}]
ADDRESS = user([{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}])
BAD_ROWS = {
    "surrogate": ('{"instruction": "a \\ud83d"}', (), "half of a surrogate pair"),
    "surrogate in a chat": ({"instruction": user("\ud83d")}, (), "half of a surrogate pair"),
    "surrogate kept": ({"instruction": "a", "id": ["\ud83d"]}, ("--keep", "id"), "'id' has half"),
    "deep": ('{"instruction": ' + "[" * 100_000 + "]" * 100_000 + "}", (), "at most 100 deep"),
    "deep at once": ("[" * 100_000, (), "at most 100 deep"),
    "just too deep": ('{"instruction": "a", "b": ' + "[" * 100 + "]" * 100 + "}", (), "100 deep"),
    "large": ({"instruction": "é" * 1_000_000}, (), "2,000,000 bytes; the limit is 1,500,000"),
    "large chat": ({"instruction": user("a" * 10**6) * 2}, (), "the limit is 1,500,000"),
    "empty": ({"instruction": " ", "id": 1}, (), "'instruction' is empty"),
    "missing value": ('{"instruction": NaN, "id": 1}', (), "'instruction' is empty"),
    "empty template": ({"instruction": "", "id": 1}, ("--template", "Q: {instruction}"), "empty"),
    "no chat": ({"instruction": ["a"]}, (), "message 0 must be an object"),
    "no messages": ({"instruction": []}, (), "a list of messages"),
    "role": ({"instruction": [{"role": "human", "content": "a"}]}, (), "the role 'human'"),
    "content": ({"instruction": user(None)}, (), "needs text"),
    "audio": ({"instruction": user([{"type": "audio"}])}, (), "neither text nor an image"),
    "address": ({"instruction": ADDRESS}, (), "is an address, and none is opened"),
    "two systems": ({"instruction": SYSTEM}, ("--system", "b"), "system message of its own"),
    "raw chat": ({"instruction": user("a")}, ("--raw",), "--raw leaves out"),
    "no image": ({"instruction": "a", "id": "b.png"}, ("--image-column", "id"), "no such file"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_is_named_before_the_model_loads(tmp_path, name):
    row, flags, message = BAD_ROWS[name]
    good = {"instruction": "a", "id": None}
    said = generate(NOWHERE, write(tmp_path / "in.jsonl", [good, "", good, row, good]), *flags)
    assert "in.jsonl, line 4: " in said and message in said and len(said) < 400
    assert names_in(tmp_path) == ["in.jsonl"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--keep", "ids"), "no column 'ids', only 'instruction', 'id'"),
        (("--keep", "id=prompt"), "give it another name"),
        (("--template", 'As {"a": 1}: {id}'), "{{ or }} for a brace"),
        (("--template", "{id"), "cannot be read"),
        (("--template", "a"), "names no column"),
        (("--template", "{id.upper}"), "no column 'id.upper'"),
        (("--n", 2, "--temperature", 0), "all samples are alike"),
        (("--n", 10**6), "at most 10,000"),
        (("--temperature", "nan"), "must be at least 0"),
        (("--top-p", 0.5), "only when sampling"),
        (("--raw", "--system", "a"), "--raw leaves out"),
        (("--json-schema", "none.json"), "no such file"),
        (("--json-schema", "{a}"), "not valid JSON"),
        ((), "cannot load '/no/such/model'"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flags, message):
    assert message in generate(NOWHERE, instructions(tmp_path, 2), *flags)
    assert names_in(tmp_path) == ["in.jsonl"]


def test_what_the_model_cannot_do_is_named_before_its_weights_load(saved_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(saved_model).config.save_pretrained(tmp_path / "model")
    texts.byte_level(chat_template=None).save_pretrained(folder := tmp_path / "model")
    data = write(tmp_path / "in.jsonl", [{"a": "a", "b": "b"}, {"a": "a", "b": user("b")}])
    assert "line 2: a chat needs a template" in generate(folder, data, "--column", "b")
    for flags, message in [
        (("--system", "a"), "--system: a chat needs a template"),
        (("--stop", ""), "--stop: "),
        (("--json-schema", '{"type": "goat"}'), "`json_schema` is wrong"),
        ((), "cannot load"),
    ]:
        assert message in generate(folder, data, "--column", "a", *flags)
