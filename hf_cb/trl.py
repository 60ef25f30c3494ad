"""For TRL: `GRPOTrainer(..., rollout_func=hf_cb.trl.rollout_func)`."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

__all__ = ["rollout_func"]


def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """One completion for each prompt, with the trainer's own sampling settings, and its tokens' log-probabilities."""
    from trl.models import unwrap_model_for_generation

    prompt_ids, images, others = trainer._tokenize_prompts(prompts)
    if images or any(torch.as_tensor(row).any() for rows in others.values() for row in rows):
        raise ValueError(
            "hf_cb.trl.rollout_func takes text prompts only; use generation_kwargs={'strategy': ...}"
        )
    if not hasattr(trainer, "generation_config"):
        raise ValueError(
            "hf_cb.trl.rollout_func generates with the trained model itself; set use_vllm=False"
        )
    config = copy.deepcopy(trainer.generation_config)
    config.strategy, config.output_logprobs, config.return_dict_in_generate = (
        "continuous",
        True,
        True,
    )
    rows = [torch.tensor(ids, device=trainer.accelerator.device) for ids in prompt_ids]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence(
        [torch.ones_like(row) for row in rows], batch_first=True, padding_side="left"
    )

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
        output = model.generate(input_ids=ids, attention_mask=mask, generation_config=config)

    def cut(table: torch.Tensor) -> list[list[Any]]:
        return [row[:length] for row, length in zip(table.tolist(), output.lengths, strict=True)]

    # The trainer generates the turns after a tool call itself, and has no log-probabilities for them.
    has_tools = bool(getattr(trainer, "tools", None))
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": cut(output.sequences[:, ids.shape[1] :]),
        "logprobs": None if has_tools else cut(output.logprobs),
    }
