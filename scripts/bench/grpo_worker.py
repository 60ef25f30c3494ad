"""The process that trains with TRL's `GRPOTrainer` and LoRA, at their defaults, and times its generation."""

from __future__ import annotations

import dataclasses
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import GRPOConfig, GRPOTrainer

import hf_cb

from .models import load_model, load_tokenizer
from .timing import peak_memory, read_task, write_result


class TimedTrainer(GRPOTrainer):
    """A trainer that notes the seconds, the tokens and our stats of each generation, with its set-up."""

    generations: list[tuple[float, list[list[int]], hf_cb.Stats | None]]

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = super()._generate_single_turn(*args, **kwargs)
        seconds = time.perf_counter() - started
        self.generations.append((seconds, result[0], hf_cb.last_stats(self.model)))
        return result

    def compute_loss(self, model: Any, *_: Any, **__: Any) -> torch.Tensor:
        """Stand in for the loss, which is not timed, and takes minutes on a CPU that lacks bfloat16.

        The optimiser still changes every weight of the adapter in each step.
        """
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.stack([weight.sum() for weight in trained]).sum()


def load_in_4_bits(name: str, dtype: str, device: str) -> Any:
    """Load a model by the usual recipe of QLoRA."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, quantization_config=config, device_map=device
    )
    return prepare_model_for_kbit_training(model)


def train(task: dict[str, Any]) -> dict[str, Any]:
    """Train on the workload's one prompt, which each step samples again."""
    work, tokenizer = task["work"], load_tokenizer(task["model"])
    steps, is_ours = task["warmup"] + task["iterations"], task["contender"] == "hf-cb"
    load = load_in_4_bits if work["options"].get("qlora") else load_model
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            num_generations=len(work["prompts"]),
            per_device_train_batch_size=len(work["prompts"]),
            max_completion_length=max(work["budgets"]),
            generation_kwargs={"strategy": "continuous"} if is_ours else None,
            seed=task["seed"],
            use_cpu=task["device"] == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trainer = TimedTrainer(
            load(task["model"], task["dtype"], task["device"]),
            lambda completions, **_: [float(len(text)) for text in completions],
            config,
            Dataset.from_dict({"prompt": [tokenizer.decode(work["prompts"][0])] * steps}),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        )
        trainer.generations = []
        trainer.train()
    seconds = [seconds for seconds, *_ in trainer.generations]
    _, tokens, stats = trainer.generations[-1]
    result = {
        "warm_up_seconds": seconds[: task["warmup"]],
        "seconds": seconds[task["warmup"] :],
        "peak_memory_bytes": peak_memory(),
        "tokens": tokens,
        "computed_tokens": stats.computed_tokens if stats else len(tokens) * max(map(len, tokens)),
    }
    return result | ({"stats": dataclasses.asdict(stats)} if stats else {})


if __name__ == "__main__":
    write_result(train(read_task()))
