"""For lm-evaluation-harness: importing this adds the model "hf-cb", and `python -m hf_cb.lm_eval` is its command."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import stop_sequences_criteria

from .api.generator import ContinuousBatchGenerator
from .api.reasons import reason_for_stock
from .api.settings import Settings
from .core.request import Request
from .decoding.stopping import OnHost
from .model.patches import with_patches
from .model.stock import NeedsStock

__all__ = ["ContinuousLM"]
# That the harness hands over; its progress bar and its cache advance by this many.
PROMPTS_AT_ONCE = 2048


@register_model("hf-cb")
class ContinuousLM(HFLM):
    """The stock `hf` model, whose `generate_until` refills rows and shares prefixes.

    `batch_size` still applies to log-likelihood tasks. `rows` is our `max_batch_size`, a name that the harness uses.
    """

    has_own_max_length = False  # of the requests that are running

    def __init__(self, *args: Any, rows: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.backend != "causal":
            raise ValueError("the model 'hf-cb' needs a decoder-only model; use 'hf' for this one")
        self.generator = ContinuousBatchGenerator(
            self.model, self.tokenizer, max_batch_size=rows, output_logprobs=False
        )

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """`_model_generate` cannot tell a request's own `max_length` from the harness's, so they go apart."""
        texts: dict[int, str] = {}
        for has_own in (False, True):
            some = {i: r for i, r in enumerate(requests) if ("max_length" in r.args[1]) == has_own}
            values = {"batch_size_per_gpu": PROMPTS_AT_ONCE, "has_own_max_length": has_own}
            stock = partial(super().generate_until, list(some.values()), disable_tqdm)
            patches = [(self.__dict__, name, value) for name, value in values.items()]
            texts.update(zip(some, with_patches(patches, stock) if some else (), strict=True))
        return [texts[i] for i in range(len(requests))]

    def _model_generate(
        self,
        context: torch.Tensor,
        max_length: int,
        stop: list[str],
        attention_mask: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        prompts = [row[mask.bool()] for row, mask in zip(context, attention_mask, strict=True)]
        # The harness's own is the padded width plus the budget.
        widths = [len(p) if self.has_own_max_length else context.shape[1] for p in prompts]
        budgets = [max_length - width for width in widths]
        try:
            answers = self._together(prompts, budgets, stop, options)
        except NeedsStock as need:
            warnings.warn(
                f"the model 'hf-cb' runs one prompt at a time, since {need}", stacklevel=2
            )
            answers = []
            for prompt, budget in zip(prompts, budgets, strict=True):
                own = options | {"attention_mask": torch.ones_like(prompt[None])}
                row = super()._model_generate(prompt[None], len(prompt) + budget, stop, **own)[0]
                answers.append(row[len(prompt) :].tolist())
        width = max(map(len, answers))
        padded = [row + [self.tokenizer.pad_token_id] * (width - len(row)) for row in answers]
        return torch.cat([context, context.new_tensor(padded)], dim=1)

    def _together(
        self,
        prompts: list[torch.Tensor],
        budgets: list[int],
        stop: list[str],
        options: dict[str, Any],
    ) -> list[list[int]]:
        options = options | {"use_cache": True}
        if not options.get("temperature") and not options.get("do_sample"):
            options |= {
                "do_sample": False,
                "temperature": None,
            }  # the harness's way to say "greedy"
        settings = Settings(self.generator.model, options | {"tokenizer": self.tokenizer})
        if reason := reason_for_stock(settings):
            raise NeedsStock(reason)
        requests = [
            Request(
                prompt,
                # The harness's criteria keep state for a whole batch, so each gets a batch of one.
                stopping_criteria=[
                    OnHost(stop_sequences_criteria(self.tokenizer, stop, len(prompt), 1))
                ],
                # In stock, a checkpoint's own budget outranks `max_length`.
                **options | {"max_new_tokens": settings.config.max_new_tokens or budget},
            )
            for prompt, budget in zip(prompts, budgets, strict=True)
        ]
        dtype = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None):
            completions = list(self.generator.run(requests, ordered=True))
        if error := next((one.error for one in completions if one.error), None):
            raise ValueError(error)
        return [completion.tokens for completion in completions]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
