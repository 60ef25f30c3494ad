"""What the commands make of a checkpoint: its generation config, its context, and changes to it."""

import json
import os
import shutil

import pytest
import sources
import texts
import torch
from helpers import alone, teacher_forced
from jobs import (
    batch,
    checkpoint,
    choices,
    generate,
    generated,
    instructions,
    read,
    request,
    responses,
    write,
)
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Gemma3TextConfig, LlamaConfig, MptConfig

from hf_cb.data import checkpoint as digests
from hf_cb.data.model import JobModel
from hf_cb.model.limits import context_length

TOKENIZER = texts.byte_level(chat_template=None)
PROMPTS = ["one", "a longer one", "x"]


def saved(tmp_path, **generation):
    return checkpoint(tmp_path / "model", texts.text_model(), TOKENIZER, **generation)


def rows_of(folder, tmp_path, prompts, *flags, output="rows.jsonl"):
    data = write(tmp_path / "in.jsonl", [{"instruction": prompt} for prompt in prompts])
    return generated(folder, data, *flags, output=tmp_path / output)


def decode(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_greedy_logprobs_are_not_scaled_by_the_checkpoints_temperature(tmp_path, either_path):
    folder = saved(tmp_path, do_sample=True, temperature=0.6)
    (row,) = rows_of(folder, tmp_path, ["one"], "--logprobs")
    body = {"prompt": "one", "temperature": 0, "logprobs": 1, "max_tokens": 6}
    (answer,) = choices(folder, tmp_path, body)
    own = teacher_forced(texts.text_model(), TOKENIZER.encode("one"), row["token_ids"]).tolist()
    assert row["logprobs"] == pytest.approx(own, abs=1e-4)
    assert answer["logprobs"]["token_logprobs"] == pytest.approx(own, abs=1e-4)


def test_a_request_that_turns_an_option_off_wins(tmp_path, either_path):
    sampled = {"prompt": "one", "seed": 1, "max_tokens": 6}
    ends = sampled | {"logit_bias": {str(texts.EOS): 100}}
    says_a = sampled | {"logit_bias": {str(TOKENIZER.convert_tokens_to_ids("a")): 100}}
    off = {"min_p": 0, "min_tokens": 0, "stop": []}
    bodies = sampled, ends, says_a
    plain = choices(saved(tmp_path, eos_token_id=texts.EOS), tmp_path, *bodies)
    own = {"do_sample": True, "min_p": 0.99, "min_new_tokens": 4, "stop_strings": ["aa"]}
    folder = saved(tmp_path, eos_token_id=texts.EOS, **own)
    answers = choices(folder, tmp_path, *(body | off for body in bodies), *bodies)
    assert answers[:3] == plain
    assert all(theirs != one for theirs, one in zip(answers[3:], plain, strict=True))


@pytest.mark.parametrize("owner", ["request", "checkpoint"])
def test_min_p_comes_before_top_p(tmp_path, either_path, owner):
    prompt, temperature = TOKENIZER.encode("one"), 1.5
    logits = texts.text_model()(torch.tensor([prompt])).logits[0, -1].detach()
    odds = (logits / temperature).softmax(-1).topk(5).values
    # It leaves four tokens, and `top_p` two of those. In the other order, all four would stay.
    min_p = float((odds[3] + odds[4]) / 2 / odds[0])
    top_p = float((odds[0] + odds[1] / 2) / odds[:4].sum())
    assert odds[:3].sum() < top_p
    folder = saved(
        tmp_path, **({"do_sample": True, "min_p": min_p} if owner == "checkpoint" else {})
    )
    body = {"prompt": prompt, "temperature": temperature, "top_p": top_p, "n": 60, "logprobs": 0}
    body |= {"max_tokens": 1, "min_p": min_p if owner == "request" else None}
    (line,) = responses(folder, tmp_path, [request("a", **body)])
    drawn = {one["logprobs"]["token_logprobs"][0] for one in line["response"]["body"]["choices"]}
    expected = sorted({round(value, 3) for value in odds[:2].log().tolist()})
    assert sorted({round(value, 3) for value in drawn}) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_scaled_rope_stretches_the_context(tmp_path, either_path, kind):
    folder = saved(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": kind, "factor": 4.0}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32}))
    prompts = ["x" * 39, "x" * 29, "x" * 128]
    answers = alone(
        AutoModelForCausalLM.from_pretrained(folder), [*map(TOKENIZER.encode, prompts[:2])], 6
    )
    *rows, refused = rows_of(folder, tmp_path, prompts)
    given = [request(one, prompt=one, temperature=0, max_tokens=6) for one in prompts]
    *lines, failed = responses(folder, tmp_path, given)
    expected = [*map(decode, answers)]
    assert [line["response"]["body"]["choices"][0]["text"] for line in lines] == expected
    assert [row["completion"] for row in rows] == expected
    assert "context 128" in refused["error"] and "context 128" in failed["error"]["message"]


def test_a_limit_that_is_already_scaled_is_not_scaled_again():
    def llama(**rope):
        rope |= {"rope_theta": 1e4, "factor": 4.0}
        return context_length(LlamaConfig(max_position_embeddings=128, rope_parameters=rope))

    assert llama(rope_type="yarn", original_max_position_embeddings=32) == 128
    assert llama(rope_type="dynamic") == 512
    frequencies = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    assert llama(rope_type="llama3", original_max_position_embeddings=64, **frequencies) == 128
    gemma = Gemma3TextConfig(max_position_embeddings=128)
    gemma.rope_parameters["full_attention"] |= {"rope_type": "linear", "factor": 8.0}
    assert context_length(gemma) == context_length(MptConfig(max_seq_len=128)) == 128


def test_a_prompt_past_the_context_fails_at_once_by_its_line(tmp_path, either_path, monkeypatch):
    folder, prompts = saved(tmp_path), ["one", "x" * 3000]
    good, bad = rows_of(folder, tmp_path, prompts)
    assert good["completion"] == decode(alone(texts.text_model(), [TOKENIZER.encode("one")], 6)[0])
    assert bad["error"] == "line 2: the prompt has 3,001 tokens, and the model's context 256"
    monkeypatch.delattr(JobModel, "weights")  # trying it again does not even load them
    assert rows_of(folder, tmp_path, prompts) == [good, bad]


@pytest.mark.sample(1)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_forced_eos_at_the_budget_is_a_cut(tmp_path, tokenizer, either_path, beams):
    model, own = sources.shared_model("bart"), {"eos_token_id": 2, "num_beams": beams}
    folder = checkpoint(tmp_path / "model", model, tokenizer, forced_eos_token_id=2, **own)
    ids = tokenizer("abc", return_tensors="pt")["input_ids"]
    tokens = model.generate(ids, max_new_tokens=6, forced_eos_token_id=2, **own)[0, 1:].tolist()
    assert len(tokens) == 6 and tokens[-1] == 2
    (row,) = rows_of(folder, tmp_path, ["abc"], "--logprobs")
    assert (row["token_ids"], row["finish_reason"]) == (tokens, "length")
    body = {"prompt": "abc", "temperature": 0, "max_tokens": 6, "logprobs": 0}
    cut, ended = choices(folder, tmp_path, body, body | {"logit_bias": {"2": 100}})
    assert (cut["text"], cut["finish_reason"]) == (row["completion"], "length")
    assert len(cut["logprobs"]["tokens"]) == 5 and ended["finish_reason"] == "stop"


def test_a_checkpoints_beams_are_searched(tmp_path, either_path):
    folder, model = saved(tmp_path, num_beams=3, num_return_sequences=2), texts.text_model()
    prompts = [*map(TOKENIZER.encode, PROMPTS)]
    expected, greedy = alone(model, prompts, 6, num_beams=3), alone(model, prompts, 6)
    assert expected != greedy
    rows = rows_of(folder, tmp_path, PROMPTS, "--top-logprobs", 2)
    assert [row["token_ids"] for row in rows] == expected
    for prompt, row in zip(prompts, rows, strict=True):
        own = teacher_forced(model, prompt, row["token_ids"]).tolist()
        assert row["logprobs"] == pytest.approx(own, abs=1e-4)
        assert all(
            a[0]["logprob"] >= b for a, b in zip(row["top_logprobs"], row["logprobs"], strict=True)
        )
    bodies = [{"prompt": prompt, "temperature": 0, "max_tokens": 6} for prompt in PROMPTS]
    for flags, answers in (((), expected), (("--num-beams", 1), greedy)):
        said = [one["text"] for one in choices(folder, tmp_path, *bodies, flags=flags)]
        assert said == [*map(decode, answers)]


def test_beams_with_stop_strings_seeds_and_bad_requests(tmp_path, tokenizer, saved_model):
    model = AutoModelForCausalLM.from_pretrained(saved_model)
    folder = checkpoint(tmp_path / "model", model, tokenizer)
    (folder / "generation_config.json").unlink()  # older checkpoints have their beams here
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_beams": 3}))
    prompts, stops = [*map(tokenizer.encode, PROMPTS)], list("abc")
    expected = alone(model, prompts, 6, num_beams=3, stop_strings=stops, tokenizer=tokenizer)
    rows = rows_of(folder, tmp_path, PROMPTS, "--logprobs", *(f"--stop={one}" for one in stops))
    assert [row["token_ids"] for row in rows] == expected
    assert "stop" in {row["finish_reason"] for row in rows}

    form = {"response_format": {"type": "json_object"}}
    bodies = [{"prompt": "a", "seed": seed, "temperature": 2} for seed in (1, 1, 2)]
    bodies += {"prompt": [9999]}, {"prompt": ""}, {"prompt": "a", **form}
    lines = responses(folder, tmp_path, [request(str(i), **one) for i, one in enumerate(bodies)])
    first, again, other = (line["response"]["body"]["choices"] for line in lines[:3])
    assert first == again != other
    for line, cause in zip(lines[3:], ("token id 9999", "is empty", "--num-beams 1"), strict=True):
        assert cause in line["error"]["message"]
    flags = tmp_path / "in.jsonl", "--json-schema", "{}"
    assert "pass --num-beams 1" in generate(folder, *flags, output=tmp_path / "json.jsonl")


def test_beams_end_where_a_table_of_positions_does(tmp_path):
    folder = checkpoint(tmp_path / "model", texts.text_model("gpt2"), TOKENIZER, num_beams=2)
    (row,) = rows_of(folder, tmp_path, ["x" * 253])
    assert (row["tokens"], row["finish_reason"]) == (3, "length")


def test_a_job_of_format_2_goes_on_without_beams_and_gains_digests(tmp_path):
    folder, path = saved(tmp_path, num_beams=3), tmp_path / "rows.jsonl.settings.json"
    greedy = rows_of(folder, tmp_path, PROMPTS, "--num-beams", 1)
    settings = json.loads(path.read_text()) | {"format_version": 2}
    del settings["checkpoint"], settings["num_beams"]
    path.write_text(json.dumps(settings))
    for _ in range(2):  # from format 2, and then from what that run has stored
        write(tmp_path / "rows.jsonl", greedy[2:])
        assert rows_of(folder, tmp_path, PROMPTS) == greedy
    assert "weights" in json.loads(path.read_text())["checkpoint"]


def nudge(path):
    """Changes the last bit of one weight, and neither the file's size nor its time."""
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 8 * 4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("kind", ["generate", "batch"])
def test_a_job_refuses_changed_weights_but_not_a_copy(saved_model, tmp_path, kind):
    folder = shutil.copytree(saved_model, tmp_path / "model")

    def run(count):
        if kind == "generate":
            return generate(folder, instructions(tmp_path, count))
        return batch(folder, tmp_path, [request(str(i), prompt="a") for i in range(count)])

    assert run(2) is None
    written = (tmp_path / "out.jsonl").read_bytes()
    nudge(folder / "model.safetensors")
    for count in (2, 3):
        assert f"the weights of the model {folder} changed" in run(count)
    shutil.rmtree(folder)
    shutil.copytree(saved_model, folder, copy_function=shutil.copyfile)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert "chat_template.jinja of the model" in run(3)
    assert (tmp_path / "out.jsonl").read_bytes() == written
    (folder / "chat_template.jinja").rename(folder / "notes.txt")
    assert run(3) is None and len(read(tmp_path / "out.jsonl")) == 3


def test_the_digest_covers_every_shard_and_an_adapters_base(saved_model, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK", 1 << 12)
    monkeypatch.setattr(digests, "_READ", 1 << 10)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    AutoModelForCausalLM.from_pretrained(saved_model).save_pretrained(base, max_shard_size="200KB")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig()).save_pretrained(
        adapter
    )
    files = [*base.glob("*.safetensors"), adapter / "adapter_model.safetensors"]
    seen = {digests.checkpoint_digests(str(adapter), False)["weights"]}
    for path in files:
        nudge(path)
        seen.add(digests.checkpoint_digests(str(adapter), False)["weights"])
    assert len(seen) == len(files) + 1 > 3
