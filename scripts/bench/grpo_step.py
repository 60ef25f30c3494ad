"""Whole steps of TRL's `GRPOTrainer` with LoRA, and the generation within them, on a model with no tokenizer."""

from __future__ import annotations

import tempfile
import time
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from .worker import synchronize

SAMPLES, TOKENS, STEPS = 64, 192, 4


class _Trainer(GRPOTrainer):
    times: list[tuple[float, float]]  # at which each generation began and ended

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        synchronize(self.model.device)
        started = time.perf_counter()
        result = super()._generate_single_turn(*args, **kwargs)
        self.times.append((started, time.perf_counter()))
        return result


def _numbers_as_words(size: int) -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(size)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


def seconds_of_a_step(model: Any, is_ours: bool, scale: float) -> dict[str, float]:
    """Time the last step that another follows: from the start of its generation to that of the next."""
    samples, tokenizer = (
        max(int(SAMPLES * scale) // 8, 1) * 8,
        _numbers_as_words(model.config.vocab_size - 2),
    )
    prompts = [
        " ".join(str(3 + (row + at) % 99) for at in range(100)) for row in range(samples * STEPS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=samples // 8,
            max_completion_length=max(int(TOKENS * scale), 2),
            generation_kwargs={"strategy": "continuous"} if is_ours else None,
            use_cpu=model.device.type == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trainer = _Trainer(
            model,
            lambda completions, **_: [float(len(text)) for text in completions],
            config,
            Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, task_type="CAUSAL_LM", target_modules="all-linear"),
        )
        trainer.times = []
        trainer.train()
    (started, ended), (next_started, _) = trainer.times[-2:]
    return {"generation": ended - started, "whole step": next_started - started}
