"""What the server answers, over real sockets on loopback."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import pydantic
import pytest
import texts
import torch
import zoo
import zoo_media
from families import TOOLS, family, model_for, tokens_of
from helpers import alone, make_prompts, teacher_forced
from jobs import request, responses, user
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import (
    CHAT,
    TEXT,
    TOKENS,
    Gate,
    answer,
    call,
    client_of,
    folded,
    jobs_of,
    receive,
    send,
    serving,
    until,
)

import hf_cb
from hf_cb.model.record import record_of
from hf_cb.server import jobs

TOKENIZER, PROMPTS = texts.byte_level(), make_prompts(20, 9, 2, 31, 5)
GREEDY = {"temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_CB_ACCELERATORS", "off")
        with serving(max_new_tokens=6) as server:
            yield server


def choices_of(content):
    if isinstance(content, dict):
        return content["choices"]
    return folded(part for chunk in content for part in chunk["choices"])


def tokens(server, path=TEXT, **body):
    return [one["token_ids"] for one in choices_of(answer(server, path, **GREEDY | body))]


def close_to(value):
    """Round the log-probabilities in some JSON, which depend on the batch."""
    return json.loads(json.dumps(value), parse_float=lambda x: pytest.approx(float(x), abs=2e-3))


def saying(text, tokenizer, after):
    """The defaults of a server whose model says this text."""
    script = [after, *tokens_of(text, tokenizer)]
    return {"sequence_bias": [[script[:end], 100.0 * end] for end in range(2, len(script) + 1)]}


@pytest.mark.parametrize("accelerators", ["off", "always", "always,bursts"])
@pytest.mark.parametrize("kind", ["llama", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_greedy_tokens_are_those_of_stock_alone(kind, accelerators, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)
    model, budgets = texts.text_model(kind), [17, 1, 2, 11, 6] * 2
    bodies = [
        {"prompt": prompt, "max_tokens": budget, "stream": at % 2 == 0, "logprobs": 1} | GREEDY
        for at, (prompt, budget) in enumerate(zip(PROMPTS * 2, budgets, strict=True))
    ]
    with serving(model, max_batch_size=4, drafts=False) as server:
        with server.paused():
            sent = [send(server, TEXT, body) for body in bodies]
        done = [choices_of(receive(one)[1])[0] for one in sent]
        assert ("bursts" in server.stats.accelerators) == ("bursts" in accelerators)
    assert [one["token_ids"] for one in done] == alone(model, PROMPTS * 2, budgets)
    assert done[:5] == close_to(done[5:])  # of each pair, one was streamed
    for prompt, one in zip(PROMPTS, done, strict=False):
        expected = teacher_forced(model, prompt, one["token_ids"]).tolist()
        assert one["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


def test_the_openai_package_reads_every_kind_of_response(server):
    client, options = client_of(server), {"model": "tiny", "seed": 1, "n": 2}
    chat = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2, **options}
    whole = client.chat.completions.create(**chat)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    with client.chat.completions.stream(**chat, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        summed = stream.current_completion_snapshot
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert chunks[-1].choices == [] and summed.usage == whole.usage
    assert whole.usage.completion_tokens == 12 and whole.created > 0
    for ours, theirs in zip(whole.choices, summed.choices, strict=True):
        assert (ours.message.content, "assistant") == (theirs.message.content, theirs.message.role)
        assert ours.logprobs.to_dict() == close_to(theirs.logprobs.to_dict())

    text = client.completions.create(prompt=["a", "b"], **options)
    Completion.model_validate(text.to_dict(), strict=True)
    chunks = client.completions.create(prompt=["a", "b"], **options, stream=True)
    assert folded(one.choices[0].to_dict() for one in chunks) == text.to_dict()["choices"]
    (card,) = client.models.list().data
    assert Model.model_validate(card.to_dict(), strict=True).id == "tiny"
    assert card.max_model_len == texts.text_model().config.max_position_embeddings
    with pytest.raises(openai.NotFoundError, match="no model 'gpt'; there is 'tiny'"):
        client.completions.create(model="gpt", prompt="a")


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = answer(server, TEXT, prompt=[5, 6], stream=True, stream_options=options, **GREEDY)
    made = 0
    for chunk in chunks:
        made += sum(len(one["token_ids"]) for one in chunk["choices"])
        assert chunk["usage"] == {
            "prompt_tokens": 2,
            "completion_tokens": made,
            "total_tokens": 2 + made,
        }
    assert made == 6 and chunks[-1]["choices"] == []


def test_equal_requests_draw_different_samples_and_leave_torchs_generator_alone(server):
    state, body = torch.get_rng_state(), {"prompt": "a", "temperature": 2, "max_tokens": 12}
    assert tokens(server, **body) != tokens(server, **body)
    assert tokens(server, **body, seed=2**63 - 1) == tokens(server, **body, seed=2**63 - 1)
    assert torch.get_rng_state().equal(state)


def test_a_thought_and_calls_stream_to_the_openai_package():
    tokenizer = family("qwen3")
    tokenizer.response_template = None  # so it gets TRL's
    said = '<think>\nHm é\n</think>\n\nOK\n<tool_call>\n{"name": "note", "arguments": {"count": 3}}\n</tool_call>'
    script = saying(said + "<|im_end|>", tokenizer, tokens_of("\n", tokenizer)[0])
    with serving(model_for(tokenizer), tokenizer, **script) as server:
        chat = {"model": "tiny", "messages": user("Hi"), "tools": TOOLS, "temperature": 0}
        (whole,) = client_of(server).chat.completions.create(**chat).choices
        chunks = client_of(server).chat.completions.create(**chat, stream=True)
        (summed,) = folded(chunk.choices[0].to_dict() for chunk in chunks)
    for choice in (whole.to_dict(), summed):
        message, function = choice["message"], {"name": "note", "arguments": '{"count": 3}'}
        assert (message["reasoning"], message["content"]) == ("Hm é", "OK")
        assert [one["function"] for one in message["tool_calls"]] == [function]
        assert choice["finish_reason"] == "tool_calls"
    assert tokenizer.response_template is None


def test_a_pydantic_model_as_the_format():
    class Goat(pydantic.BaseModel):
        is_hungry: bool

    with serving(eos_token_id=texts.EOS) as server:
        done = client_of(server).chat.completions.parse(
            model="tiny", messages=user("Hi"), response_format=Goat, max_tokens=40
        )
    assert isinstance(done.choices[0].message.parsed, Goat)


def assert_are_prompt_logprobs(places, model, prompt, alternatives):
    with torch.no_grad():
        table = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert places[0] is None
    for place, token, row in zip(places[1:], prompt[1:], table[:-1], strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(map(int, place)) == list(dict.fromkeys([token, *order[:alternatives]]))
        for id, about in place.items():
            assert about["rank"] == order.index(int(id)) + 1
            assert about["logprob"] == pytest.approx(row[int(id)].item(), abs=1e-3)


@pytest.mark.parametrize("alternatives", [0, 3])
def test_prompt_logprobs_on_every_route(server, alternatives):
    model, body = texts.text_model(), {"prompt_logprobs": alternatives, **GREEDY}
    chat = answer(server, CHAT, messages=user("Hi"), **body)
    assert_are_prompt_logprobs(
        chat["prompt_logprobs"], model, chat["prompt_token_ids"], alternatives
    )
    ids = answer(server, TOKENS, token_ids=PROMPTS[1], sampling_params=body)
    assert_are_prompt_logprobs(ids["prompt_logprobs"], model, PROMPTS[1], alternatives)
    for stream in (False, True):
        done = choices_of(answer(server, TEXT, prompt=[[7], PROMPTS[0]], stream=stream, **body))
        for prompt, one in zip([[7], PROMPTS[0]], done, strict=True):
            assert_are_prompt_logprobs(one["prompt_logprobs"], model, prompt, alternatives)


def test_scores_share_the_batch_with_generation():
    with serving() as server:
        gate = Gate(server, at=2)
        running = send(server, TEXT, {"prompt": "a", "max_tokens": 9})
        gate.reached.wait()
        body = {"prompt": PROMPTS[0], "echo": True, "logprobs": 1, "max_tokens": 0}
        echoed = send(server, TEXT, body | {"stream": True})
        until(server._channel._inbox.qsize)
        gate.opened.set()
        (choice,), _ = choices_of(receive(echoed)[1]), receive(running)
        assert (server.stats.peak_batch_size, server.stats.decode_steps) == (3, 9)
    expected = teacher_forced(texts.text_model(), PROMPTS[0][:1], PROMPTS[0][1:]).tolist()
    assert choice["logprobs"]["token_logprobs"] == close_to([None, *expected])


@pytest.mark.filterwarnings("ignore:strategy='continuous' falls back")
def test_a_model_that_cannot_refill_is_served_and_scored():
    model, seen = texts.new_text_model(), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(1))
    with serving(model) as server:
        body = {"prompt": PROMPTS[1], "max_tokens": 3, "prompt_logprobs": 1, **GREEDY}
        (choice,) = answer(server, TEXT, **body)["choices"]
        assert server.stats.runner == "alone"
    assert [choice["token_ids"]] == alone(model, PROMPTS[1:2], 3)
    assert_are_prompt_logprobs(choice["prompt_logprobs"], model, PROMPTS[1], 1)


@pytest.mark.parametrize("accelerators", ["off", "always,bursts"])
def test_the_ends_that_a_request_names(accelerators, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)
    model = texts.new_text_model()
    (said,) = alone(model, PROMPTS[:1], 8)
    assert len(set(said)) == 8
    model.generation_config.update(eos_token_id=said[4], pad_token_id=None)
    with serving(model, max_new_tokens=8, drafts=False) as server:
        for body, count in (
            ({}, 5),
            ({"ignore_eos": True, "min_tokens": 2}, 8),
            ({"stop_token_ids": [said[6], said[2]]}, 3),
            ({"stop_token_ids": [said[6]]}, 5),
            ({"stop_token_ids": [said[6]], "ignore_eos": True}, 7),
        ):
            (one,) = answer(server, TEXT, prompt=PROMPTS[0], logprobs=0, **GREEDY, **body)[
                "choices"
            ]
            assert one["token_ids"] == said[:count] and len(one["logprobs"]["tokens"]) == count
            assert one["finish_reason"] == ("length" if count == 8 else "stop")
            assert one["text"] == TOKENIZER.decode(said[: count - (count < 8)])


def test_token_ids_in_and_out_as_trl_reads_them(server):
    from trl.generation.vllm_client import VLLMClient, parse_generate_logprobs, parse_logprobs

    model, sampling = texts.text_model(), {"n": 2, "top_k": 0, "logprobs": 1, "max_tokens": 4}
    ids = answer(server, TOKENS, token_ids=PROMPTS[1], sampling_params=sampling, request_id="r")
    flags = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    text = answer(server, TEXT, prompt=PROMPTS[1], **sampling, **flags)
    assert ids["request_id"] == "r" and text["choices"][0]["prompt_token_ids"] == PROMPTS[1]
    for done, parse in (
        (ids, parse_generate_logprobs),
        (ids, parse_logprobs),
        (text, parse_logprobs),
    ):
        parsed = parse([one["logprobs"] for one in done["choices"]])
        for one, logprobs, candidates in zip(done["choices"], *parsed, strict=True):
            steps = zip(one["token_ids"], logprobs, candidates, strict=True)
            own = [values[among.index(token)] for token, values, among in steps]
            expected = teacher_forced(model, PROMPTS[1], one["token_ids"]).tolist()
            assert own == pytest.approx(expected, abs=1e-3)
    (scored,) = answer(server, TEXT, prompt=PROMPTS[1], prompt_logprobs=2)["choices"]
    actual = VLLMClient._format_sequence_logprobs(scored, PROMPTS[1], 4, 2)["actual_logprobs"]
    assert actual == close_to(
        teacher_forced(model, PROMPTS[1][:4], PROMPTS[1][4:])[:, None].tolist()
    )
    greedy = {"token_ids": PROMPTS[1], "sampling_params": {"temperature": 0}}
    assert tokens(server, TOKENS, **greedy, stream=True) == alone(model, PROMPTS[1:2], 6)


def test_a_batch_file_gets_the_same_choices(server, tmp_path):
    body = {"prompt_logprobs": 1, "ignore_eos": True, "max_tokens": 5, "cache_salt": "a", **GREEDY}
    body |= {"return_tokens_as_token_ids": True, "skip_special_tokens": False}
    body |= {"logit_bias": {str(texts.BOS): 100}, "frequency_penalty": 2}
    text, chat = {"prompt": "a b", "logprobs": 2, "echo": True}, {"messages": user("a")}
    lines = [request(str(at), **body, **own) for at, own in enumerate([text, chat])]
    filed = responses(texts.save_chat_model(tmp_path / "model"), tmp_path, lines)
    for line, stored in zip(lines, filed, strict=True):
        served, stored = answer(server, line["url"], **line["body"]), stored["response"]["body"]
        assert served["choices"][0].pop("weight_versions") == [0] * 5
        for key in ("id", "created", "model"):
            del served[key], stored[key]
        assert served == close_to(stored) and "<bos>" * 5 in json.dumps(served)


def test_tokenize_and_detokenize(server):
    plain = answer(server, "/tokenize", prompt="é<eos>", return_token_strs=True)
    assert plain["tokens"] == TOKENIZER.encode("é<eos>") and plain["count"] == 3
    assert plain["token_strs"] == ["<bos>", "Ã©", "<eos>"] and plain["max_model_len"]
    bare = answer(server, "/tokenize", prompt="é<eos>", add_special_tokens=False)
    assert bare["tokens"] == plain["tokens"][1:]
    assert answer(server, "/detokenize", tokens=plain["tokens"]) == {"prompt": "<bos>é<eos>"}
    chat = answer(server, "/tokenize", messages=user("Hi"))
    assert chat["tokens"] == answer(server, CHAT, messages=user("Hi"), **GREEDY)["prompt_token_ids"]


def test_turns_are_kept_but_not_across_salts():
    with serving(max_new_tokens=4) as server:

        def reused(prompt, **salt):
            before = server.stats.reused_tokens
            return tokens(server, prompt=prompt, **salt)[0], server.stats.reused_tokens - before

        said, _ = reused(PROMPTS[0])
        prompt = PROMPTS[0] + said + PROMPTS[1]
        (expected,) = alone(texts.text_model(), [prompt], 4)
        assert reused(prompt) == (expected, 20 + 3)
        assert [reused(prompt, cache_salt=salt)[1] > 0 for salt in "abb"] == [False, False, True]
        assert reused(prompt, cache_salt="a")[0] == expected


def test_the_model_field_picks_an_adapter():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    model = get_peft_model(texts.new_text_model(), config, "one")
    with serving(model, max_new_tokens=5) as server:
        with server.paused():
            model.add_adapter("two", copy.deepcopy(config))
        cards = call(server, "/v1/models")[1]["data"]
        assert [(one["id"], one["parent"]) for one in cards] == [
            ("tiny", None),
            ("one", "tiny"),
            ("two", "tiny"),
        ]
        body = {"prompt": PROMPTS[0], "prompt_logprobs": 1, **GREEDY}
        names = "tiny", "one", "two", "__base__"
        done = {name: answer(server, TEXT, model=name, **body)["choices"][0] for name in names}
        assert call(server, TEXT, body | {"model": "three"})[0] == 404
    for name in ("one", "two"):
        model.set_adapter(name)
        assert [done[name]["token_ids"]] == alone(model, PROMPTS[:1], 5)
        assert_are_prompt_logprobs(done[name]["prompt_logprobs"], model, PROMPTS[0], 1)
    assert [done["__base__"]["token_ids"]] == alone(texts.text_model(), PROMPTS[:1], 5)
    assert done["tiny"]["token_ids"] == done["one"]["token_ids"] != done["two"]["token_ids"]


def test_the_keywords_are_defaults_that_a_body_overrides():
    tokenizer = texts.byte_level(chat_template="{{ messages[0].content }}{{ mood }}")
    defaults = {"do_sample": False, "max_new_tokens": 3, "chat_template_kwargs": {"mood": "!"}}
    with serving(None, tokenizer, **defaults, logit_bias={9: 100}, seed=1) as server:
        chat = answer(server, CHAT, messages=user("a"), return_token_ids=True)
        assert tokenizer.decode(chat["prompt_token_ids"]) == "a!"
        assert chat["choices"][0]["token_ids"] == [9] * 3
        plain = tokens(server, prompt=PROMPTS[0], temperature=None, logit_bias={}, max_tokens=7)
    assert plain == alone(texts.text_model(), PROMPTS[:1], 7)
    runs = []
    for _ in range(2):
        with serving(seed=1) as server:
            runs.append([tokens(server, prompt="a", temperature=2) for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize(
    "bad",
    [{"max_length": 9}, {"temperature": 9}, {"temprature": 1}, {"port": -1}, {"api_key": ""}],
    ids=str,
)
def test_a_bad_keyword_raises_and_leaves_no_thread(bad):
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match=next(iter(bad)).replace("api_key", "API key")):
        hf_cb.serve(texts.text_model(), TOKENIZER, **{"port": 0} | bad)
    assert set(threading.enumerate()) <= before


def test_an_encoder_decoder_model():
    model = zoo_media.tiny_model("t5")
    with serving(model) as server:
        ours = tokens(server, prompt=[5, 6, 7], max_tokens=4, stream=True)
        status, refusal = call(server, TEXT, {"prompt": [5, 6], "prompt_logprobs": 0})
    assert ours == model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)[:, 1:].tolist()
    assert (status, refusal["error"]["param"]) == (400, "prompt_logprobs")


# Training beside it


def test_many_streams_get_fewer_chunks_but_none_waits_long(monkeypatch):
    monkeypatch.setattr(jobs, "time", SimpleNamespace(monotonic=lambda: 7.0))
    pacer = jobs.Pacer()
    turns = [pacer.next_turn(1) - 7 for _ in range(1000)]
    assert turns[:2] == pytest.approx([0.002, 0.004]) and max(turns) == pytest.approx(0.1)


def test_tokens_that_wait_for_their_turn_come_though_no_step_follows(monkeypatch):
    monkeypatch.setattr(jobs, "time", SimpleNamespace(monotonic=lambda: 7.0))  # no turn comes
    with serving(drafts=False) as server:
        gate, seen = Gate(server, at=6), []
        body = {"prompt": PROMPTS[0], "max_tokens": 30, "stream": True, **GREEDY}
        with closing(send(server, TEXT, body)) as connection:
            for line in filter(bytes.strip, connection.getresponse()):
                seen += json.loads(line.removeprefix(b"data: "))["choices"][0]["token_ids"]
                if len(seen) == 5:
                    break
        gate.opened.set()
    assert [seen] == alone(texts.text_model(), PROMPTS[:1], 5)


@pytest.mark.parametrize("accelerators", ["off", "always,bursts"])
def test_a_pause_from_any_thread_drops_nothing_and_frees_the_model(accelerators, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)
    model = texts.new_text_model().train()
    (before,), optimizer = alone(model, PROMPTS[:1], 30), torch.optim.SGD(model.parameters(), 0.1)

    def train():
        with server.paused(), server.paused():
            steps, late = server.stats.decode_steps, send(server, TEXT, bodies[1])
            assert call(server, "/health")[0] == 200 and call(server, TEXT, {"n": 0})[0] == 400
            ids = torch.tensor(PROMPTS[:1])
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            own = model.generate(ids, max_new_tokens=40, strategy="continuous")[0, 20:50].tolist()
            assert server.stats.decode_steps == steps and model.training
            return late, own

    bodies = [
        {"prompt": PROMPTS[0], "max_tokens": 30, "stream": s, **GREEDY} for s in (True, False)
    ]
    with serving(model, drafts=False) as server, ThreadPoolExecutor(1) as other:
        gate = Gate(server, at=3)
        early = send(server, TEXT, bodies[0])
        gate.reached.wait()
        training = other.submit(train)
        until(server._channel._inbox.qsize)
        gate.opened.set()
        late, own = training.result()
        (early,), (late,) = choices_of(receive(early)[1]), choices_of(receive(late)[1])
    old = early["weight_versions"].count(0)
    assert 3 <= old < 30 and early["weight_versions"] == [0] * old + [1] * (30 - old)
    assert early["token_ids"][:old] == before[:old] and late["weight_versions"] == [1] * 30
    assert [late["token_ids"]] == alone(model, PROMPTS[:1], 30) == [own] != [before]


@pytest.mark.parametrize("accelerators", ["off", "always,bursts"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_pause_leaves_only_the_keys_of_running_rows(kind, accelerators, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", accelerators)
    model = texts.new_text_model(kind)
    model.config.max_position_embeddings = 1_000_000
    (said,) = alone(model, PROMPTS[3:4], 40)
    last = max(at for at, token in enumerate(said) if token not in said[:at])
    with serving(model, drafts=False) as server, ThreadPoolExecutor(1) as other:
        tokens(server, prompt=make_prompts(*[100] * 8, seed=1) + PROMPTS, max_tokens=2)
        gate = Gate(server, at=2)
        body = {
            "token_ids": PROMPTS[3],
            "sampling_params": GREEDY | {"stop_token_ids": [said[last]]},
        }
        running = send(server, TOKENS, body)  # it may take the whole context
        gate.reached.wait()
        pools = server._channel.worker._started[0].engine._work.runner.pools

        def slots():
            with server.paused():
                assert jobs_of(server)
                return max(layer.keys.shape[1] for layer in pools.layers.values())

        before, during = max(pools.sizes.values()), other.submit(slots)
        until(server._channel._inbox.qsize)
        gate.opened.set()
        assert during.result() < 400 < 800 < before < 20_000
        assert receive(running)[1]["choices"][0]["token_ids"] == said[: last + 1]
        assert record_of(model).store
        with server.paused():
            assert record_of(model).store is None


def test_memory_that_the_owner_takes_in_a_pause_is_not_counted_on(monkeypatch):
    with serving() as server:
        with server.paused():
            monkeypatch.setattr("hf_cb.engine.workspace.free_bytes", lambda device: 10_000)
        assert call(server, TEXT, {"prompt": [5]})[0] == 200
        status, refusal = call(server, TEXT, {"prompt": [5] * 200})
    assert status == 400 and "does not fit in memory" in refusal["error"]["message"]


def test_the_owner_may_pad_and_truncate_with_the_tokenizer_meanwhile():
    tokenizer, is_over = texts.byte_level(), threading.Event()

    def collate():
        while not is_over.is_set():
            tokenizer(["a", "a b c d"] * 50, padding="max_length", truncation=True, max_length=3)

    with serving(None, tokenizer) as server, ThreadPoolExecutor(1) as other:
        collating = other.submit(collate)
        counts = {answer(server, "/tokenize", prompt="x" * 50)["count"] for _ in range(20)}
        is_over.set()
        collating.result()
    assert counts == {51}


def test_closing_ends_open_requests_and_frees_the_port_and_the_threads():
    before, body = set(threading.enumerate()), {"prompt": "a", "max_tokens": 10**6}
    model = texts.new_text_model()
    model.config.max_position_embeddings = 10**6
    with serving(model) as server:
        whole, streamed = send(server, TEXT, body), send(server, TEXT, body | {"stream": True})
        until(lambda: sum(bool(job.tokens) for job in jobs_of(server)) == 2)
        with server.paused():
            unread = send(server, TEXT, body)
            until(lambda: server.open_choices == 3)
            server.close()
    assert receive(whole)[0] == receive(unread)[0] == 503
    assert receive(streamed)[1][-1]["error"]["code"] == "server_closed"
    assert set(threading.enumerate()) <= before
    port = int(server.url.split(":")[2].removesuffix("/v1"))
    with server.paused(), hf_cb.serve(model, TOKENIZER, port=port) as again:
        assert again.url == server.url and again.api_key != server.api_key
        with pytest.raises(OSError, match="in use"):
            hf_cb.serve(model, TOKENIZER, port=port)


def test_the_model_runs_in_the_modes_of_the_caller():
    model, body = (
        texts.text_model(),
        {"prompt": PROMPTS[0], "logprobs": 0, "max_tokens": 1, **GREEDY},
    )
    logprobs = []
    for is_on in (False, True):
        with torch.autocast(zoo.DEVICE, torch.bfloat16, enabled=is_on), serving(model) as server:
            logprobs += answer(server, TEXT, **body)["choices"][0]["logprobs"]["token_logprobs"]
    assert 1e-5 < abs(logprobs[0] - logprobs[1]) < 0.5
