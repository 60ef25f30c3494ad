"""The benchmark's workloads that are more than one call on text. Nothing here asserts a speed."""

import importlib
import json
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import benchmark
import pytest
import torch
import transformers
from bench import contenders, judge, processes, timing, workloads
from programs import run_here
from texts import EOS, VOCABULARY, byte_level, save_chat_model


@pytest.fixture(autouse=True)
def _workers_in_this_process(monkeypatch):
    """It spares importing torch for each. test_scripts.py starts real ones."""

    def run(command, **_):
        module, *files = map(str, command[2:])
        with patch.object(sys, "argv", [module, *files]):
            timing.serve(importlib.import_module(module).Contender)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(processes, "subprocess", SimpleNamespace(run=run))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    rows = [{"question": f"q{i}" * (1 + i % 3), "answer": f"{i} is it"} for i in range(20)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


def results(model, options, *more):
    arguments = benchmark.parse(["--model", str(model), *options.split(), *map(str, more)])
    return benchmark.run(arguments)["contenders"]


def equal_rows(runs):
    return {name: run["agreement"]["equal_rows"] for name, run in runs.items()}


def test_each_turn_goes_on_from_the_answer_as_far_as_its_end():
    work, seen = workloads.Workload([[7], [8]], [3, 2], replies=[[[10], [11]], [[20], [21]]]), []

    def run(fields):
        seen.append(fields["prompts"])
        return [[5, EOS, 0], [6, 6, 6]], {"computed_tokens": 6}

    rows, details = timing.in_calls(run, vars(work), {EOS})
    assert seen[1] == [[7, 5, EOS, 10], [8, 6, 6, 20]] and details == {"computed_tokens": 18}
    assert rows == [[5, EOS, 10, 5, EOS, 11, 5, EOS], [6, 6, 20, 6, 6, 21, 6, 6]]


def test_agent_reuses_its_own_turns_and_nothing_of_an_earlier_run(chat_model, prompts):
    options = f"--workload agent --prompts {prompts} --count 2 --budgets 3"
    runs = results(chat_model, options, "--warmup", 0)
    assert equal_rows(runs) == {"alone": 2, "padded": 2, "hf-cb": 2}
    assert runs["hf-cb"]["useful_tokens"] == runs["alone"]["computed_tokens"] <= 2 * 6 * 3
    again = results(chat_model, options, "--iterations", 2, "--contenders", "hf-cb")
    first, second = (one["hf-cb"]["stats"] for one in (runs, again))
    assert first["prefill_tokens"] == second["prefill_tokens"] < first["reused_tokens"] / 2


def test_choices_alternate_and_are_judged_by_their_scores(chat_model, prompts):
    runs = results(chat_model, f"--workload choices --prompts {prompts} --count 3 --rounds 2")
    assert equal_rows(runs) == {"alone": 12, "hf-cb": 12}
    assert [len(run["seconds"]) for run in runs.values()] == [2, 2]
    work = workloads.Workload([[5], [6]], [2, 2], continuations=[[7, 8], [7, 8]])
    same = judge.agreement([[-1.0, -2.0005], [-1.0, -2.002]], [[-1.0, -2.0]] * 2, work, None)
    assert (same["equal_rows"], same["near_ties"], same["equal_tokens"]) == (1, 0, 3)


@pytest.mark.filterwarnings("ignore:strategy=")
def test_seq2seq(prompts, tmp_path):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=EOS, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config)
    model.shared.weight.data *= 0.01  # or it only repeats its last token
    model.save_pretrained(tmp_path)
    byte_level(unk_token="<pad>").save_pretrained(tmp_path)
    options = f"--workload seq2seq --prompts {prompts} --column question --count 5 --budgets 4"
    assert equal_rows(results(tmp_path, options)) == {"alone": 5, "padded": 5, "hf-cb": 5}
    pytest.importorskip("ctranslate2")
    runs = results(tmp_path, options, "--contenders", "alone", "--ctranslate2")
    peer, trials = runs["ctranslate2"], runs["ctranslate2"]["seconds_by_batch_size"]
    assert equal_rows(runs)["ctranslate2"] == 5
    assert trials[str(peer["batch_size"])] == min(trials.values())


@pytest.mark.filterwarnings("ignore:strategy=")
def test_pictures(tmp_path):
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
    size = {"longest_edge": 32}
    images = transformers.Idefics3ImageProcessorPil(size=size, max_image_size=size)
    processor = transformers.Idefics3Processor(images, byte_level(), 4, chat_template=template)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.5}
    config = transformers.Idefics3Config(
        text_config={"vocab_size": VOCABULARY, "pad_token_id": 0, **sizes},
        vision_config={"image_size": 32, "patch_size": 8, **sizes},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    runs = results(tmp_path, "--workload pictures --count 2 --budgets 3 --warmup 1")
    assert equal_rows(runs) == {"alone": 8, "padded": 8, "hf-cb": 8}

    arguments = benchmark.parse(["--model", str(tmp_path), "--workload", "pictures"])
    work = workloads.load(arguments, processor.tokenizer, VOCABULARY)
    timed, warm_up = (
        [row["pixel_values"].sum().item() for row in one.media]
        for one in (work, work.for_warming_up(VOCABULARY))
    )
    assert timed == timed[:4] * 4 and len({*timed, *warm_up}) == 8


def test_an_encoders_batch_is_padded_on_the_right(model):
    work = workloads.Workload([[5], [6, 7]], [1, 1])
    assert contenders.model_inputs(model, work, 2)["input_ids"].tolist() == [[0, 5], [6, 7]]
    with patch.object(model.config, "is_encoder_decoder", True):
        assert contenders.model_inputs(model, work, 2)["input_ids"].tolist() == [[5, 0], [6, 7]]


def test_a_kept_reference_serves_only_its_own_workload(saved_model, tmp_path):
    def matches(start):
        options = f"--prompt-length 5 --budgets 3 3 --contenders hf-cb --start {start}"
        return equal_rows(results(saved_model, options, "--references", tmp_path))["hf-cb"]

    assert matches(0) == 2
    (path,) = tmp_path.iterdir()
    first, second = json.loads(path.read_text())
    path.write_text(json.dumps([first, [token ^ 1 for token in second]]))
    assert (matches(0), matches(1)) == (1, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--workload agent", "needs 96 rows"), ("--workload seq2seq", "needs an encoder-decoder")],
)
def test_data_or_a_model_that_does_not_fit(options, cause, saved_model, prompts):
    arguments = "--model", saved_model, "--prompts", prompts, *options.split()
    assert cause in run_here("scripts/benchmark.py", *arguments)
