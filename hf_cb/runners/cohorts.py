"""The fallback runners, which take stock's own steps, on stock's own cache, with no padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from ..core.job import Job
from ..core.lazy import cached_property
from ..core.options import JobOptions
from ..core.prompt import Prompt
from ..core.source import Source
from ..model import compat
from ..model.host import ChangedByTrial, Host
from ..model.patches import Patch, with_patches
from ..model.pictures import inputs_for_stock
from ..model.stock import stock_generate
from ..scheduling.plan import Plan, Segment, Traits
from ..scheduling.tree import Piece
from .base import Prefilled, Results, Runner, bytes_in

# Overrides whatever in the model's generation config would change how stock prepares a batch.
_PLAIN: dict[str, Any] = {
    "use_cache": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
} | dict.fromkeys(
    "cache_implementation prefill_chunk_size stop_strings token_healing max_length min_new_tokens".split()
)
_NOBODY = Job(None, Prompt("", (0,)), JobOptions(1))  # stands for a job that has left its cohort


class Cohort:
    """Some prompts of one width, stepped as stock `generate` steps them."""

    def __init__(
        self, host: Host, inputs: dict[str, Any], budget: int, patches: list[Patch]
    ) -> None:
        self.host = host
        # Stock prepares everything, then hands it to the decoding function, which hands it back.
        options = _PLAIN | {"max_new_tokens": budget, "custom_generate": _hand_back}
        prepare = partial(stock_generate, host.model, **inputs, **options)
        if host.model.config.is_encoder_decoder:  # that includes a pass of the encoder
            self.ids, self.config, self.kwargs = host.call(prepare, patches)
        else:
            shape = next(iter(inputs.values())).shape[:2]
            mask = torch.ones(shape, dtype=torch.long, device=host.device)
            self.ids, self.config, self.kwargs = prepare(attention_mask=mask)
        prefill = partial(compat.prefill, host.model, self.ids, self.config, self.kwargs)
        self._finish(host.call(prefill, patches))

    def feed(self, tokens: list[int], patches: Sequence[Patch] = ()) -> None:
        model = self.host.model
        newest = self.host.tensor(tokens)[:, None].to(self.ids.device)
        self.ids = torch.cat([self.ids, newest], dim=1)
        inputs = model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=1, **self.kwargs
        )
        self._finish(self.host.call(lambda: model(**inputs, return_dict=True), [*patches]))

    def _finish(self, outputs: ModelOutput) -> None:
        self.kwargs = compat.next_inputs(self.host.model, outputs, self.kwargs)
        self.logits: torch.Tensor = outputs.logits[:, -1].clone()


def _hand_back(
    model: compat.Model,
    input_ids: torch.Tensor,
    logits_processor: object,
    stopping_criteria: object,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> tuple[torch.Tensor, GenerationConfig, compat.ModelInputs]:
    return input_ids, generation_config, model_kwargs


def sourced_inputs(host: Host, source: Source, prompt: Sequence[int]) -> dict[str, Any]:
    """Make the inputs for a cohort of one row of an encoder-decoder model."""
    inputs: dict[str, Any] = {name: one.to(host.device) for name, one in source.inputs.items()}
    if source.encoded:
        inputs["encoder_outputs"], source.encoded = source.encoded, None
    ids = host.tensor([list(prompt)])
    return inputs | {"decoder_input_ids": ids, "decoder_start_token_id": prompt[0]}


def layers_in(cache: object) -> list[Any]:
    parts = (
        getattr(cache, name, None) for name in ("self_attention_cache", "cross_attention_cache")
    )
    return [layer for part in (cache, *parts) for layer in getattr(part, "layers", ())]


class CohortRunner(Runner):
    """A runner that makes a cohort of the jobs that start together and have one width.

    An ended row is computed until all have ended.
    """

    can_repeat = False

    def traits(self, costs: Traits) -> Traits:
        return costs

    @property
    def _patches(self) -> list[Patch]:
        """The patches of a pass. Nothing traces it, so it has the Hub kernels that stock would run."""
        return [*self.accelerators.patches, *self.host.hub_kernels]

    def forget_rows(self) -> None:
        self.cohorts: list[tuple[list[Job], Cohort]] = []

    def held_bytes(self, pieces: Iterable[Piece] | None) -> int:
        caches = (cohort.kwargs.get(self.host.cache_argument) for _, cohort in self.cohorts)
        return bytes_in([vars(layer) for cache in caches for layer in layers_in(cache)])

    def run(self, plan: Plan) -> Results:
        prompts = [Prefilled()] * len(plan.prompts)  # a cohort prefills when it starts
        if not plan.jobs:
            return Results(None, prompts)
        decoding = {segment.job for segment in plan.decoding}
        self.cohorts = [
            (jobs, cohort) for jobs, cohort in self.cohorts if decoding.intersection(jobs)
        ]
        logits: dict[Job, torch.Tensor] = {}
        for jobs, cohort in self.cohorts:
            rows = [job if job in decoding else _NOBODY for job in jobs]
            segments = [Segment(job, job.length - 1, job.length, []) for job in rows]
            newest = [job.tokens[-1] if job.tokens else 0 for job in jobs]
            self.variants.around(segments, partial(cohort.feed, newest, self._patches))
            logits.update(zip(jobs, cohort.logits, strict=True))
            self.stats.computed_tokens += sum(job not in decoding for job in jobs)
        alike = defaultdict(list)
        for job in plan.starting:
            is_embedded, alone = job.prompt.embeds is not None, job.prompt.media and job
            alike[job.prompt.width, job.length, is_embedded, alone].append(job)
        for jobs in alike.values():
            self.cohorts.append((jobs, cohort := self._start(jobs)))
            logits.update(zip(jobs, cohort.logits, strict=True))
        of_rows, starting = (
            torch.stack([logits[job] for job in jobs]) if jobs else None
            for jobs in ([segment.job for segment in plan.decoding], plan.starting)
        )
        return Results(of_rows, prompts, starting)

    def _start(self, jobs: list[Job]) -> Cohort:
        if source := jobs[0].prompt.source:  # only runners of one row get such jobs
            inputs = sourced_inputs(self.host, source, jobs[0].prompt.ids)
        else:
            prompts = [self.inputs_of(job, 0, job.prompt.width) for job in jobs]
            inputs = {name: torch.cat([prompt[name] for prompt in prompts]) for name in prompts[0]}
        if jobs[0].prompt.media:  # it is alone
            inputs |= inputs_for_stock(jobs[0].prompt.media, self.host.device)
        budget, width = max(job.options.budget for job in jobs), jobs[0].prompt.width
        start = partial(Cohort, self.host, inputs, budget, self._patches)
        segments = [Segment(job, job.prompt.source_size, width, []) for job in jobs]
        cohort = self.variants.around(segments, start)
        self.stats.prefill_tokens += sum(job.prompt.width for job in jobs)
        for at in range(width, jobs[0].length):  # the tokens of jobs that were evicted
            feed = partial(cohort.feed, [job.tokens[at - width] for job in jobs], self._patches)
            self.variants.around([Segment(job, at, at + 1, []) for job in jobs], feed)
        return cohort


class StatefulRunner(CohortRunner):
    """A runner of one job at a time, for a model that keeps state outside its cache."""

    def forget_rows(self) -> None:
        super().forget_rows()
        self._state: list[Patch] = []

    def run(self, plan: Plan) -> Results:
        """Put the job's state on the model for one step only: others may use the model between two."""
        places, step = self._state_attributes, super().run
        # Without the None, a one-token prompt would pass for a decode step.
        fresh: list[Patch] = [(attributes, name, None) for attributes, name in places]

        def with_state() -> Results:
            results = step(plan)
            self._state = [(attributes, name, attributes.get(name)) for attributes, name in places]
            return results

        return with_patches(self._state if plan.decoding else fresh, with_state)

    @cached_property
    def _state_attributes(self) -> list[tuple[dict[str, Any], str]]:
        """The tensors that a prefill leaves on the model's modules."""
        before = [dict(vars(module)) for module in self.host.modules]
        inputs = {"input_ids": self.host.tensor([[0, 0]])}
        with suppress(ChangedByTrial):
            self.host.trial(lambda: Cohort(self.host, inputs, 1, []), has_hooks=False)
        return [
            (vars(module), name)
            for module, old in zip(self.host.modules, before, strict=True)
            for name, value in vars(module).items()
            if torch.is_tensor(value) and value is not old.get(name)
        ]
