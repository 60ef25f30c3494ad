"""A rollout function for TRL: `GRPOTrainer(..., rollout_func=hf_cb.trl.rollout_func)`."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

__all__ = ["rollout_func"]


def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """Generate a completion for each prompt with the trainer's settings, and return its log-probabilities too."""
    from trl.models import unwrap_model_for_generation

    if not hasattr(trainer, "generation_config"):
        raise ValueError(
            "hf_cb.trl.rollout_func generates with the trained model itself; set use_vllm=False"
        )
    config = copy.deepcopy(trainer.generation_config)
    config.strategy = "continuous"
    config.output_logprobs = config.return_dict_in_generate = True
    prompt_ids, inputs = _model_inputs(prompts, trainer)
    width = inputs["input_ids"].shape[1]

    wrapped, backend = trainer.model_wrapped, getattr(trainer, "_dist", None)
    gather = trainer.args.ds3_gather_for_generation
    with (
        unwrap_model_for_generation(
            wrapped,
            trainer.accelerator,
            gather_deepspeed3_params=gather,
            gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
        ) as model,
        backend.summon_full_params(wrapped, recurse=False) if backend else nullcontext(),
    ):
        output = model.generate(**inputs, generation_config=config)

    def cut(table: torch.Tensor) -> list[list[Any]]:
        return [row[:length] for row, length in zip(table.tolist(), output.lengths, strict=True)]

    # The trainer generates the turns after a tool call itself, and has no log-probabilities for them.
    has_tools = bool(getattr(trainer, "tools", None))
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": cut(output.sequences[:, width:]),
        "logprobs": None if has_tools else cut(output.logprobs),
    }


def _model_inputs(
    prompts: list[Any], trainer: Any
) -> tuple[list[list[int]], dict[str, torch.Tensor]]:
    """Return each prompt's ids, and the padded batch of all prompts with their images."""
    prompt_ids, images, *processed = trainer._tokenize_prompts(prompts)
    fields = {"input_ids": prompt_ids, "attention_mask": [[1] * len(ids) for ids in prompt_ids]}
    if images and processed:  # TRL 1.20 processes images with the text, and later versions apart
        fields |= processed[0]
    device = trainer.accelerator.device
    inputs = {name: _batched(value).to(device) for name, value in fields.items()}
    if images and not processed:
        inputs |= trainer._get_image_inputs(images, inputs["input_ids"])
    return prompt_ids, inputs


def _batched(value: Any) -> torch.Tensor:
    """Make a tensor of one of a processor's outputs, which the trainer has asked for as lists."""
    if not (isinstance(value, list) and isinstance(value[0], list)):
        return value if torch.is_tensor(value) else torch.as_tensor(np.array(value))
    rows = [torch.as_tensor(np.array(row)) for row in value]
    return pad_sequence(rows, batch_first=True, padding_side="left")
