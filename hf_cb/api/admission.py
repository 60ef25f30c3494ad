"""Admission: the one check, for rows, requests and pairs to score, that a run can take some jobs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from ..core.fallback import Fallback
from ..core.job import Job
from ..core.prompt import Prompt
from ..decoding.scores import force_by_steps, scorer_of
from ..engine import Engine
from ..inputs.model_inputs import quoted
from ..model.encoder import Encoder
from ..model.hooks import find_hooks
from ..model.monitor import Monitor
from ..probe.verdicts import repays_probe
from ..runners.kinds import STOCK_STEPS
from . import reasons
from .fallback import warn_of_no_refill, warn_of_unkept_cache
from .images import place_images
from .run import Run
from .settings import Settings
from .uncached import cache_changes_logits, check_no_cache
from .variant_maker import VariantMaker, VariantOptions


def admit(
    run: Run, jobs: list[Job], settings: Settings, variants: Sequence[VariantOptions]
) -> None:
    """Make jobs that arrive together ready for `run.submit`, each under its entry of `variants`.

    This completes what takes the weights: the size of a source, the places of images, and variants.

    Raises:
        ValueError: A job does not fit the model or its memory.
        Fallback: Only stock can give the right answer.
    """
    admission = _Admission(run, jobs, settings, variants)
    admission.check_options()
    admission.measure()
    if run.is_call:
        admission.start_engine()
    admission.fit_engine()
    if run.is_call:
        admission.announce()


class _Admission:
    """The stages of one admission. A call's jobs have a batch that the user's code may expect to see."""

    def __init__(
        self, run: Run, jobs: list[Job], settings: Settings, variants: Sequence[VariantOptions]
    ) -> None:
        self.run, self.jobs, self.settings, self.variants = run, jobs, settings, variants
        self.model = settings.model
        self.prompts = list({job.prompt: None for job in jobs})
        self.has_images = any(map(attrgetter("images"), self.prompts))
        self.is_scored = bool(jobs and jobs[0].options.rules.scorer)
        distinct = dict(zip(map(id, variants), variants, strict=True)).values()
        self.asked = {name for options in distinct for name in options.given}
        # Stock can do neither, so stock's steps on each prompt are then the last resort.
        self.steers_or_captures = bool(self.asked & {"steer", "capture"})

    def check_options(self) -> None:
        settings, model = self.settings, self.model
        if self.is_scored:  # the options of generation do not bear on a score
            if model.config.is_encoder_decoder:
                raise Fallback(f"{type(model).__name__} is an encoder-decoder model")
            return
        reasons.check_options(settings)
        if settings.has_beams:
            own = [name for job in self.jobs for name in job.options.callbacks]
            reasons.check_beam_options(settings, own + ["capture"] * ("capture" in self.asked))
        if self.has_images:
            reasons.check_image_options(settings)
        if self.asked and settings.has_guidance:
            raise Fallback("`guidance_scale` runs passes of its own", "pass `guidance_scale=1`")
        if self.run.is_call and model.config.is_encoder_decoder and self._hooks_need_stock():
            raise reasons.encoder_fallback(model, "it has a hook", "remove the hook")

    def measure(self) -> None:
        """Check the jobs against the model's positions, and find the size of each source."""
        if (positions := self.run.host.max_positions) is not None:
            for job in self.jobs:
                _check_positions(job, positions)
        if self.model.config.is_encoder_decoder:
            encoder = Encoder(self.run.host)
            for prompt in self.prompts:
                self._measure_source(prompt, encoder)

    def start_engine(self) -> None:
        """Start a call's engine, unless the user's code must see stock's batch."""
        run, settings, jobs = self.run, self.settings, self.jobs
        if len(jobs) == 1 and not jobs[0].options.rules.beams:
            run.is_lone = not run.batch or run.batch.width == jobs[0].prompt.decoder_width
        is_chunked = settings.config.prefill_chunk_size is not None
        has_stocks_passes = run.is_lone and not (
            is_chunked
            or run.host.ranks
            or settings.model_inputs.get("logits_to_keep") not in (None, 1)
        )
        watchers = [] if self.is_scored else settings.watchers
        # A callback may set a hook to act otherwise, and what it has seen cannot be taken back.
        if watchers and not has_stocks_passes and find_hooks(run.host.modules):
            reason = f"it has {quoted(watchers)}, and the model has a hook"
            raise Fallback(reason, "do without one or the other")

        needs_probe = (
            is_chunked or settings.keep_cache or (self.is_scored and self.steers_or_captures)
        )
        is_small = run.is_lone and not needs_probe and not repays_probe(run.host, jobs[0])
        run.start(Monitor(settings.keep_cache) if watchers and not is_small else None, is_small)
        if self.is_scored or self.steers_or_captures:
            return
        choice, batch = run.engine.choice, run.batch
        if choice.fallback and choice.fallback.needs_batch and not has_stocks_passes:
            raise Fallback(choice.fallback.reason, choice.fallback.cure, needs_batch=True)
        may_share = batch and len(batch.prompts) > 1 and batch.is_padding_harmless
        if may_share and choice.kind is STOCK_STEPS and not choice.fallback:
            raise reasons.encoder_fallback(self.model, str(choice.why_not_faster))

    def fit_engine(self) -> None:
        run, engine = self.run, self.run.engine
        if self.prompts:
            _check_memory(max(self.prompts, key=attrgetter("width")), engine)
        if self.is_scored:
            self._fit_scores()
        if self.has_images:
            work = self.jobs if run.is_call else []
            if why_alone := place_images(engine, self.prompts, work):
                if run.is_call and not run.is_lone and self._hooks_need_stock():
                    raise Fallback(f"{why_alone}, and has a hook")
                self._run_alone(why_alone)
        if self.asked:
            self._give_variants()
        if not self.is_scored:
            self._check_beams()
            check_no_cache(engine, self.settings, self.jobs, run.is_lone)

    def announce(self) -> None:
        """Tell the user what a call does without, now that it is sure to run."""
        run, settings = self.run, self.settings
        run.announce(*self._lock_steps())
        keeps = settings.keep_cache and not run.engine.status.why_not_kept
        if keeps and any(prompt.embeds is not None for prompt in self.prompts):
            reason = "the prompts are embeddings, and the store is searched by tokens"
            warn_of_unkept_cache(settings, reason)

    def _hooks_need_stock(self) -> bool:
        return not self.steers_or_captures and bool(find_hooks(self.run.host.modules))

    def _measure_source(self, prompt: Prompt, encoder: Encoder) -> None:
        run, source = self.run, prompt.source
        assert source
        if source.ids:
            if (limit := encoder.max_positions) and source.size > limit:
                raise ValueError(
                    f"{prompt.name} has {source.size} tokens, but the encoder has only {limit} "
                    "positions; shorten it, as the tokenizer does with `truncation=True`"
                )
            return
        shape = next(iter(source.inputs.values())).shape
        if shape not in run.source_sizes:
            encode = partial(encoder.run, source.inputs, [])
            if run.is_call and not self.asked:  # the model cannot change, so the pass can be used
                source.encoded = encoded = run.host.borrow(encode)
            else:
                encoded = run.host.trial(encode, has_hooks=False)
            run.source_sizes[shape] = encoded[0].shape[1]
        source.size = run.source_sizes[shape]
        prompt.count_positions()

    def _fit_scores(self) -> None:
        """Check that our passes give a plain pass's logits."""
        engine = self.run.engine
        if not engine.choice.kind.refills:
            if (self.run.is_call and not self.steers_or_captures) or engine.host.rope:
                raise Fallback(engine.choice.why_not_faster or "the call is small")
            for job in self.jobs:
                force_by_steps(job)
        if cache_changes_logits(engine):  # RoBERTa's plain pass counts positions from its pad token
            raise Fallback("a plain pass of this model differs from the steps of `generate`")

    def _give_variants(self) -> None:
        wants_states = "output_hidden_states" in self.asked
        maker = VariantMaker(self.run.engine, wants_states)
        if wants_states and not maker.site_map.has_hidden_states:
            raise Fallback("its hidden states are not one row for each token", "use `capture`")
        for job, options in zip(self.jobs, self.variants, strict=True):
            maker.give(job, options, len(scorer_of(job).context) if self.is_scored else None)
        mixed = (job for job in self.jobs if not job.options.runs_alone)
        if why_alone := next(filter(None, map(maker.why_no_mixing, mixed)), None):
            # Stock can run one adapter on a whole batch.
            has_one = self.settings.variants["adapter_names"] is None
            if self.is_scored or (self.run.is_call and has_one and not self.steers_or_captures):
                raise Fallback(why_alone)
            self._run_alone(why_alone)

    def _run_alone(self, reason: str) -> None:
        """Give the jobs stock's steps. In a generator, the other requests go on refilling."""
        run, settings = self.run, self.settings
        if settings.has_beams:
            raise Fallback(f"it sets `num_beams`, and {reason}")
        if run.is_call:
            run.engine.use_stock_steps(reason)
            return
        if settings.config.use_cache is False:
            raise Fallback(f"{reason}, and `use_cache=False` is set", reasons.USE_CACHE)
        notice = f"some requests run one at a time, since {reason}"
        warn_of_no_refill(settings, run.engine.stats, notice)
        for job in self.jobs:
            job.options.runs_alone = True

    def _check_beams(self) -> None:
        engine = self.run.engine
        if self.settings.has_beams and not engine.choice.kind.refills:
            raise Fallback(f"it sets `num_beams`, and {engine.choice.why_not_faster}")
        if self.settings.has_beams and engine.host.rope.refill_length:
            reason = "it sets `num_beams`, and the model drops its cache at one length"
            raise Fallback(reason, reasons.ONE_BEAM)

    def _lock_steps(self) -> list[str]:
        """Run all rows in lockstep if a callback may keep state by row, and return the reason."""
        engine = self.run.engine
        callbacks = " and ".join(f"`{name}`" for name in self.settings.callbacks.with_state())
        if not callbacks or len(self.jobs) <= 1 or self.is_scored:
            return []
        if engine.choice.kind.max_rows == 1:
            why = engine.choice.why_not_faster
            raise Fallback(
                f"{callbacks} must see all rows, but padding may change them, since {why}"
            )
        engine.run_all_at_once(len(self.jobs))
        return [
            f"{callbacks} may keep state by row, so all rows run in lockstep, whatever "
            "max_batch_size says (give each hf_cb.Request its own to keep refill)"
        ]


def _check_positions(job: Job, positions: int) -> None:
    prompt, options, width = job.prompt, job.options, job.prompt.decoder_width
    surely_needed = width if options.rules.can_end_early else width + options.budget - 1
    if surely_needed <= positions:
        return
    if options.rules.scorer:
        raise ValueError(
            f"{prompt.name} takes {width} positions, but the model has only {positions}"
        )
    raise ValueError(
        f"{prompt.name} has {width} tokens and a budget of {options.budget}, but the model has only "
        f"{positions} positions; shorten the prompt or lower max_new_tokens"
    )


def _check_memory(prompt: Prompt, engine: Engine) -> None:
    pools = engine.choice.costs.token_bytes.items()
    needed = sum(size * min(prompt.width, pool.size or prompt.width) for pool, size in pools)
    if needed > engine.free_bytes:
        raise ValueError(
            f"{prompt.name} does not fit in memory: its {prompt.width} tokens need a cache of "
            f"{needed >> 20} MiB, and {engine.free_bytes >> 20} MiB are free"
        )
