"""A real GRPOTrainer's rollouts are replayed, and a training step leaves nothing to do again."""

import pytest
import torch
import zoo
from datasets import Dataset
from helpers import continuous, make_prompts
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from hf_cb.api import call
from hf_cb.backends.cpu import halves, program
from hf_cb.core.stats import Stats
from hf_cb.model import host
from hf_cb.probe import choose
from hf_cb.replay.replayer import Replayer

SET_UP = {
    "probes": (choose, "_probe"),
    "proofs": (choose, "_fault_in_packing"),
    "recordings": (Replayer, "_record"),
    "compilations": (program, "compiled"),
}


@pytest.mark.parametrize(
    ("lora", "settings"),
    [(True, {}), (False, {}), (False, {"cast_lm_head_to_fp32": True})],
    ids=["lora", "all weights", "head in float32"],
)
def test_grpo(lora, settings, saved_model, tmp_path, monkeypatch):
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
        AutoModelForCausalLM.from_pretrained(saved_model),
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


def test_a_model_that_trains_is_put_into_eval_mode_once_for_many_steps(monkeypatch):
    model, visits, tell = zoo.tiny_model("llama").train(), [], host._tell_of_training
    monkeypatch.setattr(host, "_tell_of_training", lambda some: visits.append(some) or tell(some))

    def switches(budget):
        visits.clear()
        continuous(model, make_prompts(3, 5), max_new_tokens=budget, eos_token_id=None)
        return sum(map(bool, visits))

    _, few, many = map(switches, (2, 2, 66))  # the first has the probe
    assert many - few == 64 // call.STEPS_IN_A_TURN
    assert all(module.training for module in model.modules())
