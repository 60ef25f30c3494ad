"""For lm-evaluation-harness: importing this adds the model "hf-cb", and `python -m hf_cb.lm_eval` is its command."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import stop_sequences_criteria

from .api.generator import ContinuousBatchGenerator
from .core.request import Request
from .model.patches import with_patches

__all__ = ["ContinuousLM"]
PROMPTS_AT_ONCE = (
    2048  # that the harness hands over; its progress bar and its cache advance by this many
)


@register_model("hf-cb")
class ContinuousLM(HFLM):
    """The stock `hf` model, whose `generate_until` refills rows and shares prefixes.

    `batch_size` still applies to log-likelihood tasks. `rows` is our `max_batch_size`, a name that the harness uses.
    """

    def __init__(self, *args: Any, rows: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.backend != "causal":
            raise ValueError("the model 'hf-cb' needs a decoder-only model; use 'hf' for this one")
        self.generator = ContinuousBatchGenerator(
            self.model, self.tokenizer, max_batch_size=rows, output_logprobs=False
        )

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        stock = partial(super().generate_until, requests, disable_tqdm)
        return with_patches([(self.__dict__, "batch_size_per_gpu", PROMPTS_AT_ONCE)], stock)

    def _model_generate(
        self,
        context: torch.Tensor,
        max_length: int,
        stop: list[str],
        attention_mask: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        if not options.get("temperature") and not options.get(
            "do_sample"
        ):  # the harness's way to say "greedy"
            options |= {"do_sample": False, "temperature": None}
        prompts = [
            row[mask.bool()].tolist() for row, mask in zip(context, attention_mask, strict=True)
        ]
        requests = [
            # The harness's criteria keep state for a whole batch, so each request gets a batch of one.
            Request(
                prompt,
                stopping_criteria=stop_sequences_criteria(
                    self.tokenizer, stop, len(prompt), batch_size=1
                ),
                **options | {"max_new_tokens": max_length - context.shape[1]},
            )
            for prompt in prompts
        ]
        dtype = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None):
            completions = list(self.generator.run(requests, ordered=True))
        if error := next(
            (completion.error for completion in completions if completion.error), None
        ):
            raise ValueError(error)
        width = max(len(completion.tokens) for completion in completions)
        padded = [
            c.tokens + [self.tokenizer.pad_token_id] * (width - len(c.tokens)) for c in completions
        ]
        return torch.cat([context, context.new_tensor(padded)], dim=1)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
