"""A real GRPOTrainer's rollouts are replayed, and a training step leaves nothing to do again."""

import pytest
import torch
import zoo
from datasets import Dataset
from helpers import continuous, make_prompts
from local_kernels import launches
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from hf_cb.api import call
from hf_cb.backends.cpu import halves, program
from hf_cb.core.stats import Stats
from hf_cb.model.host import Host
from hf_cb.probe import choose
from hf_cb.replay.replayer import Replayer

pytest_plugins = ["local_kernels"]
SET_UP = {
    "probes": (choose, "_probe"),
    "proofs": (choose, "_fault_in_packing"),
    "recordings": (Replayer, "_record"),
    "compilations": (program, "compiled"),
}


@pytest.mark.parametrize("how", ["lora", "all weights", "head in float32", "hub kernels", "qlora"])
def test_grpo(how, saved_model, tmp_path, monkeypatch, request):
    lora, settings = "lora" in how, {"cast_lm_head_to_fp32": how == "head in float32"}
    if how == "hub kernels":
        request.getfixturevalue("hub_kernels_on_the_cpu")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    loading = {"quantization_config": nf4, "device_map": "cpu"} if how == "qlora" else {}
    monkeypatch.setenv("HF_CB_ACCELERATORS", "always")
    counts, after_each_step, reasons = dict.fromkeys([*SET_UP, "copies"], 0), [], []

    def count(name, owner, attribute, how_many=lambda *_: 1):
        original = getattr(owner, attribute)

        def counting(*arguments):
            counts[name] += how_many(*arguments)
            return original(*arguments)

        monkeypatch.setattr(owner, attribute, counting)

    for name, place in SET_UP.items():
        count(name, *place)
    count("copies", halves, "room_for", len)
    step = Stats.count_step
    monkeypatch.setattr(Stats, "count_step", lambda s, why: reasons.append(why) or step(s, why))

    class Watch(TrainerCallback):
        def on_step_end(self, *_, **__):
            after_each_step.append(counts.copy())

    config = GRPOConfig(
        str(tmp_path),
        max_steps=3,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=6,
        learning_rate=1e-2,
        generation_kwargs={"strategy": "continuous"},
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(saved_model, **loading),
        lambda completions, **_: [float(i % 2) for i in range(len(completions))],
        config,
        Dataset.from_dict({"prompt": ["the first prompt", "and a second prompt"]}),
        processing_class=AutoTokenizer.from_pretrained(saved_model, padding_side="left"),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        if lora
        else None,
        callbacks=[Watch()],
    )
    before = [weight.clone() for weight in trainer.model.parameters()]
    trainer.train()
    assert config.bf16 and not all(map(torch.equal, before, trainer.model.parameters()))
    assert len(reasons) >= 12 and set(reasons) == {None}
    assert counts["probes"] == counts["recordings"] == 1
    assert after_each_step == [counts] * 3
    assert how != "hub kernels" or launches() == {"RMSNorm", "rope"}  # in training, as before


def test_a_model_that_trains_is_put_into_eval_mode_once_for_many_steps(monkeypatch):
    model, visits, prepare = zoo.tiny_model("llama").train(), [], Host._prepare_modules
    monkeypatch.setattr(Host, "_prepare_modules", lambda host: visits.append(host) or prepare(host))

    def switches(budget):
        visits.clear()
        continuous(model, make_prompts(3, 5), max_new_tokens=budget, eos_token_id=None)
        return len(visits)

    _, few, many = map(switches, (2, 2, 66))  # the first has the probe
    assert many - few == 64 // call.STEPS_IN_A_TURN
    assert all(module.training for module in model.modules())
