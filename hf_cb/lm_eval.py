"""The model "hf-cb" of lm-evaluation-harness, which importing this module registers.

`python -m hf_cb.lm_eval` runs the harness's command with it.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from .api.fallback import Attempt
from .api.generator import ContinuousBatchGenerator
from .api.reasons import check_options
from .api.settings import Settings
from .core.fallback import Fallback
from .core.lazy import cached_property
from .core.request import Request
from .decoding.stop_strings import AnswerStop

__all__ = ["ContinuousLM"]
# That the harness hands over; its progress bar and its cache advance by this many.
REQUESTS_AT_ONCE = 2048
# The texts, if the harness's cache is to know them; the context's tokens; the continuation's.
Pair = tuple[tuple[str, str] | None, list[int], list[int]]
Options = dict[str, Any]


def _warn(words: str) -> None:
    warnings.warn(f"the model 'hf-cb' {words}", stacklevel=3)


@register_model("hf-cb")
class ContinuousLM(HFLM):
    """The harness's `hf` model, but with refill of rows, and one prefill of shared text.

    `rows` is our `max_batch_size`, a name that the harness uses. An encoder-decoder model runs as
    in `hf`.
    """

    has_own_max_length = False  # of the requests that are running

    def __init__(self, *args: Any, rows: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_ours = self.backend == "causal"
        if not self.is_ours:
            _warn("runs an encoder-decoder model as 'hf' does, by `batch_size` and not by `rows`")
            return
        if self.batch_size not in (1, "auto"):
            _warn("sizes its own batches, so `batch_size` has no effect; `rows` bounds them")
        self.batch_size_per_gpu = REQUESTS_AT_ONCE
        self.generator = ContinuousBatchGenerator(
            self.model, self.tokenizer, max_batch_size=rows, output_logprobs=False
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[Pair], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        """Score pairs for `loglikelihood` and `loglikelihood_rolling`, which tokenize and cut windows."""
        if not self.is_ours:
            return super()._loglikelihood_tokens(requests, disable_tqdm, override_bs)
        pairs, answers = [self._truncated(context, tokens) for _, context, tokens in requests], []
        is_quiet = disable_tqdm or self.rank != 0
        with tqdm(total=len(pairs), desc="Scoring", disable=is_quiet) as progress:
            for first in range(0, len(pairs), REQUESTS_AT_ONCE):
                with self._autocast():
                    scores = self.generator.score(pairs[first : first + REQUESTS_AT_ONCE])
                for at, score in enumerate(scores, first):
                    total = torch.tensor(score.logprobs, dtype=self._sum_dtype).sum().item()
                    answers.append((total, all(score.is_greedy)))
                    if texts := requests[at][0]:  # a window has none
                        self.cache_hook.add_partial("loglikelihood", texts, answers[-1])
                progress.update(len(scores))
        return answers

    def _truncated(self, context: list[int], tokens: list[int]) -> tuple[list[int], list[int]]:
        room = self.max_length + 1 - len(tokens)  # the last token is judged, and never read
        if room < 1:
            raise ValueError(
                f"a continuation has {len(tokens)} tokens, but `max_length` is {self.max_length}"
            )
        if len(context) > room:
            _warn(f"drops the start of each request that exceeds `max_length`, {self.max_length}")
        return context[-room:], tokens

    @cached_property
    def _sum_dtype(self) -> torch.dtype:
        """The harness rounds to it, and so has ties between choices that float32 would break."""
        one_token = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        return self.softmax_dtype or self._model_call(one_token).dtype

    def _autocast(self) -> torch.autocast:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Run the requests that have their own `max_length` apart, since `_model_generate` cannot tell."""
        if not self.is_ours:
            return super().generate_until(requests, disable_tqdm)
        texts: dict[int, str] = {}
        for has_own in (False, True):
            some = {i: r for i, r in enumerate(requests) if ("max_length" in r.args[1]) == has_own}
            if some:
                self.has_own_max_length = has_own
                answers = super().generate_until(list(some.values()), disable_tqdm)
                texts.update(zip(some, answers, strict=True))
        return [texts[i] for i in range(len(requests))]

    def tok_batch_encode(
        self, strings: Sequence[str], padding_side: str = "left", *args: Any, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Encode each context alone. The harness lets the first decide whether all get a BOS."""
        encode = super().tok_batch_encode
        if not self.is_ours:
            return encode(strings, padding_side, *args, **options)
        rows = [encode([string], padding_side, *args, **options)[0][0].long() for string in strings]
        pad = partial(pad_sequence, batch_first=True, padding_side=padding_side)
        ids = pad(rows, padding_value=self.tokenizer.pad_token_id)
        return ids, pad([torch.ones_like(row) for row in rows])

    def _model_generate(
        self,
        context: torch.Tensor,
        max_length: int,
        stop: list[str],
        attention_mask: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        if not self.is_ours:
            own = options | {"attention_mask": attention_mask}
            return super()._model_generate(context, max_length, stop, **own)
        prompts = [row[mask.bool()] for row, mask in zip(context, attention_mask, strict=True)]
        # The harness's own is the padded width plus the budget.
        widths = [len(p) if self.has_own_max_length else context.shape[1] for p in prompts]
        budgets = [max_length - width for width in widths]
        answers = self._answers(prompts, budgets, stop, options)
        width = max(map(len, answers))
        padded = [row + [self.tokenizer.pad_token_id] * (width - len(row)) for row in answers]
        return torch.cat([context, context.new_tensor(padded)], dim=1)

    def _answers(
        self, prompts: list[torch.Tensor], budgets: list[int], stop: list[str], options: Options
    ) -> list[list[int]]:
        with Attempt() as attempt:
            return self._together(prompts, budgets, stop, options)
        reason, cure = attempt.fallback.reason, attempt.fallback.cure
        advice = f". To run them together, {cure}" if cure else ""
        _warn(f"runs one prompt at a time, since {reason}{advice}")
        answers = []
        for prompt, budget in zip(prompts, budgets, strict=True):
            own = options | {"attention_mask": torch.ones_like(prompt[None])}
            row = super()._model_generate(prompt[None], len(prompt) + budget, stop, **own)[0]
            answers.append(row[len(prompt) :].tolist())
        return answers

    def _together(
        self, prompts: list[torch.Tensor], budgets: list[int], stop: list[str], options: Options
    ) -> list[list[int]]:
        options = options | {"use_cache": True}
        if not options.get("temperature") and not options.get("do_sample"):
            options |= {"do_sample": False, "temperature": None}  # the harness means "greedy"
        settings = Settings(self.generator.model, options | {"tokenizer": self.tokenizer})
        check_options(settings)
        if settings.has_beams:
            raise Fallback("the harness stops a search of several beams in a way of its own")
        own = settings.config.stop_strings or ()
        strings = [own] if isinstance(own, str) else list(own)
        strings += map(self._as_stop, filter(None, stop))
        # In stock, a checkpoint's own budget outranks `max_length`. An empty stop is met at once.
        budgets = [1 if "" in stop else settings.config.max_new_tokens or one for one in budgets]
        requests = [
            Request(prompt, **options | {"max_new_tokens": budget, "stop_strings": strings})
            for prompt, budget in zip(prompts, budgets, strict=True)
        ]
        try:
            with self._autocast():
                completions = list(self.generator.run(requests, ordered=True))
        except ValueError as refusal:
            if isinstance(refusal.__cause__, Fallback):
                raise refusal.__cause__ from None
            raise
        if error := next((one.error for one in completions if one.error), None):
            raise ValueError(error)
        return [completion.tokens for completion in completions]

    def _as_stop(self, text: str) -> AnswerStop:
        """Make a stop string that the harness's own criterion has to confirm."""

        def confirm(tokens: list[int]) -> bool:
            criteria = stop_sequences_criteria(self.tokenizer, [text], 0, 1)
            return bool(criteria(torch.tensor([tokens], device="cpu"), None))

        return AnswerStop(text, confirm, in_special_tokens=True)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
