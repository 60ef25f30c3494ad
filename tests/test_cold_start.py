"""The probe runs once for a model, and its verdict lasts; `hf-cb warm-up`; the benchmark of all that."""

import configparser
import importlib
import json
import shutil
import subprocess
import sys

import pytest
import torch
import zoo
from datasets import Dataset
from helpers import assert_as_alone, continuous, make_prompts
from peft import LoraConfig
from programs import ROOT, run_here
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama
from trl import GRPOConfig, GRPOTrainer

from hf_cb.__main__ import main
from hf_cb.core import disk
from hf_cb.model.host import Host
from hf_cb.probe.choose import choose_runner

pytestmark = pytest.mark.filterwarnings("ignore:strategy=")
PROMPTS = make_prompts(12, 3, 7)


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """An empty cache folder, in which even a tiny model's verdict is kept."""
    monkeypatch.setenv("HF_CB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("hf_cb.probe.verdicts.MIN_WEIGHTS", 0)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("config", "trainer"),
    [
        ({"bf16": True, "gradient_checkpointing": True, "cast_lm_head_to_fp32": True}, {}),
        ({"bf16": True}, {"peft_config": LoraConfig(task_type="CAUSAL_LM")}),
    ],
)
def test_ten_grpo_steps_probe_once(config, trainer, saved_model, tmp_path, probes):
    arguments = GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=10,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=2,
        generation_kwargs={"strategy": "continuous", "allow_fallback": False},
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **config,
    )
    GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(saved_model),
        lambda completions, **_: [float(len(text)) for text in completions],
        arguments,
        Dataset.from_dict({"prompt": ["one", "two"]}),
        processing_class=AutoTokenizer.from_pretrained(saved_model),
        **trainer,
    ).train()
    assert len(probes) == 1


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "llama4_text", "zamba2", "bart", "rwkv"])
def test_a_verdict_from_the_disk_is_the_probes(kind, on_disk, probes):
    first, second = (choose_runner(Host(zoo.tiny_model(kind))) for _ in range(2))
    assert first == second and len(probes) == 1
    assert_as_alone(zoo.tiny_model(kind), PROMPTS, 10)


def test_a_damaged_verdict_is_made_again(on_disk, probes):
    continuous(zoo.tiny_model("llama"), PROMPTS, max_new_tokens=1)
    for path in disk.folder().iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert assert_as_alone(zoo.tiny_model("llama"), PROMPTS, 3).stats.runner == "packed"
    assert len(probes) == 2


class Subclass(modeling_llama.LlamaMLP):
    pass


def patch(name, holder=modeling_llama):
    def change(model, monkeypatch):
        original = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *args, **kwargs: original(*args, **kwargs))

    return change


CHANGES = {
    "dtype": lambda model, _: model.bfloat16(),
    "config": lambda model, _: setattr(model.config, "rms_norm_eps", 0.1),
    "attention": lambda model, _: model.set_attn_implementation("eager"),
    "attribute": lambda model, _: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "depth": lambda model, _: model.model.layers.pop(3),
    "subclass": lambda model, _: setattr(model.model.layers[1].mlp, "__class__", Subclass),
    "function": patch("apply_rotary_pos_emb"),
    "method": patch("forward", modeling_llama.LlamaAttention),
    "our version": lambda _, monkeypatch: monkeypatch.setattr(
        "hf_cb.model.identity._installation", list
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_verdict_on_disk_does_not_go_stale(change, on_disk, probes, monkeypatch):
    choose_runner(Host(zoo.tiny_model("llama")))
    model = zoo.tiny_model("llama")
    CHANGES[change](model, monkeypatch)
    choose_runner(Host(model))
    assert len(probes) == 2
    # Nothing says what the user's own code will do in the next process.
    assert len(list(disk.folder().iterdir())) == 2 - (change in ("subclass", "function", "method"))


def test_a_hook_and_each_autocast_have_a_verdict_of_their_own(on_disk, probes):
    model = zoo.tiny_model("llama")
    choose_runner(Host(model))
    with model.lm_head.register_forward_hook(lambda *_: None):
        choose_runner(Host(model))
        choose_runner(Host(model))
    choose_runner(Host(model))
    assert len(probes) == 2
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(zoo.DEVICE, dtype):
            choose_runner(Host(model))
    assert len(probes) == 4


def test_warm_up_spares_a_later_call_the_probe(saved_model, on_disk, probes, capsys, monkeypatch):
    monkeypatch.setenv("HF_CB_ACCELERATORS", "no-numba")
    assert main(["warm-up", "--model", saved_model, "--device", zoo.DEVICE]) is None
    printed = capsys.readouterr().out
    assert "float32" in printed and "runner: packed" in printed and str(disk.folder()) in printed
    model = AutoModelForCausalLM.from_pretrained(saved_model).to(zoo.DEVICE)
    assert not assert_as_alone(model, PROMPTS, 3).stats.accelerators and len(probes) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("model", "cannot load"),
        ("device", "cannot use the device 'abacus'"),
        ("folder", "cannot write to"),
        ("switch", "unknown word"),
    ],
)
def test_warm_up_fails_in_one_line(fault, message, saved_model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HF_CB_CACHE_DIR", str(tmp_path / ("file" if fault == "folder" else "new")))
    monkeypatch.setenv("HF_CB_ACCELERATORS", "of" if fault == "switch" else "off")
    model = str(tmp_path) if fault == "model" else saved_model
    said = main(["warm-up", "--model", model, "--device", "abacus" if fault == "device" else "cpu"])
    assert message in said and "\n" not in said


@pytest.mark.slow
def test_both_ways_to_run_the_command(tmp_path):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    name, target = setup["options.entry_points"]["console_scripts"].strip().split(" = ")
    module, function = target.split(":")
    assert name == "hf-cb" and getattr(importlib.import_module(module), function) is main
    command = [sys.executable, "-m", "hf_cb", "warm-up", "--model", str(tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 1 and process.stderr.splitlines()[-1].startswith("hf-cb warm-up:")


@pytest.mark.slow
def test_the_benchmark(saved_model, tmp_path, capsys):
    folder = shutil.copytree(saved_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    flags = "--chats", 2, "--new-tokens", 3, "--iterations", 1, "--json", tmp_path / "run.json"
    assert run_here("scripts/cold_start.py", "--model", folder, *flags) is None
    (result,) = json.loads((tmp_path / "run.json").read_text())["timings"]
    assert result["equal_answers"] == 2 and result["is_repeatable"]
    assert len(result["hf-cb"]["seconds"]) == 1 and "first run ever" in capsys.readouterr().out
