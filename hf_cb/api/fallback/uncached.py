"""These functions decide whether a call with `use_cache=False` may keep a cache all the same.

Trainers set that option out of habit, so we ignore it unless it changes the answer.
"""

from __future__ import annotations

from functools import partial

from ...cache.memory import is_out_of_memory
from ...core.fallback import Fallback
from ...core.job import Job
from ...engine import Engine
from ...model.compat import tensors_in
from ...model.hooks import find_hooks
from ...model.host import ChangedByTrial, Host
from ...model.rope import unscaled_length
from ...probe.choose import TOLERANCE, is_reduced_precision
from ...probe.verdicts import Choice, kept_or_made
from ...runners.cohorts import Cohort
from ...runners.kinds import STOCK_STEPS
from ..settings import Settings

_CURE = "pass `use_cache=True`"


def fallback_for_no_cache(
    engine: Engine, settings: Settings, jobs: list[Job], is_lone: bool = False
) -> Fallback | None:
    """Say how `use_cache=False` would change the answers of these jobs, if it is set and would."""
    if settings.config.use_cache is not False or any(job.prompt.embeds is not None for job in jobs):
        return None  # stock too uses a cache for embeddings
    if fallback := fallback_for_uncached_rope(engine, settings, jobs):
        return fallback
    if any(job.prompt.media and not job.prompt.media.is_marked for job in jobs):
        return Fallback(
            "`use_cache=False` may let an answer attend both ways, as its prompt does", _CURE
        )
    host = engine.host
    # The engine may give a lone row stock's steps, where a hook would miss the tokens in the cache.
    if engine.choice.objection or (is_lone and find_hooks(host.modules)):
        return Fallback(
            "`use_cache=False` changes what the model's hooks or its own code see", _CURE
        )
    if differs_from_a_plain_pass(engine):
        return Fallback("`use_cache=False` changes this model's logits", _CURE)
    return None


def differs_from_a_plain_pass(engine: Engine) -> bool:
    """Whether a cache changes the logits.

    Where the packing is proven, only positions could differ, and those follow from no weight.
    """
    host, choice = engine.host, engine.choice

    def probe() -> Choice:
        differs = host.trial(partial(_changes_logits, host))
        return Choice(STOCK_STEPS, "it differs" if differs else None, is_proven=choice.is_proven)

    def look_up() -> Choice:
        return kept_or_made(host, probe, "without a cache")

    try:
        return bool(host.borrow(look_up).why_not_faster)
    except ChangedByTrial:
        return True


def fallback_for_uncached_rope(
    engine: Engine, settings: Settings, jobs: list[Job]
) -> Fallback | None:
    """Past its switch, a RoPE that depends on the length turns all earlier keys anew in each pass."""
    rope = engine.host.rope
    if settings.config.use_cache is False and rope and rope.refill_length is None:
        switch = min(unscaled_length(module.config) for module in rope.modules)
        if any(job.prompt.width + job.options.budget - 1 > switch for job in jobs):
            return Fallback(
                f"`use_cache=False` changes this model's RoPE past {switch} tokens", _CURE
            )
    return None


def _changes_logits(host: Host) -> bool:
    """Compare cached steps with one whole pass. They differ where tokens attend both ways."""
    text = [host.text_config.vocab_size // 4 + step for step in range(6)]
    ids = host.tensor([text])
    try:
        cohort = Cohort(host, {"input_ids": ids[:, :-2]}, 3, [])
        for token in text[-2:]:
            cohort.feed([token])
        whole = host.call(partial(host.model, input_ids=ids, use_cache=False), [])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return True
    layers = getattr(cohort.kwargs.get(host.cache_argument), "layers", ())
    seen = [whole.logits, *tensors_in([vars(layer) for layer in layers])]
    tolerance = TOLERANCE["reduced" if is_reduced_precision(host, seen) else "full"]
    cached, fresh = cohort.logits[0].float(), whole.logits[0, -1].float()
    usable = fresh.abs() < 1e4  # the others ban a token
    return not (cached - fresh)[usable].square().mean().sqrt() <= tolerance * fresh[usable].std()
