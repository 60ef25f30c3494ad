"""The check whether a call with `use_cache=False` may keep a cache all the same.

Trainers set that option out of habit, so we ignore it unless it changes the answer.
"""

from __future__ import annotations

from functools import partial

from ..cache.memory import is_out_of_memory
from ..core.fallback import Fallback
from ..core.job import Job
from ..engine import Engine
from ..model.compat import tensors_in
from ..model.hooks import find_hooks
from ..model.host import ChangedByTrial, Host
from ..model.rope import unscaled_length
from ..probe.choose import TOLERANCE, is_reduced_precision
from ..probe.verdicts import Choice, kept_or_made
from ..runners.cohorts import Cohort
from ..runners.kinds import STOCK_STEPS
from .reasons import USE_CACHE
from .settings import Settings


def check_no_cache(engine: Engine, settings: Settings, jobs: list[Job], is_lone: bool) -> None:
    """Raise a `Fallback` if `use_cache=False` is set, and would change the answers of these jobs."""
    if settings.config.use_cache is not False or any(job.prompt.embeds is not None for job in jobs):
        return  # stock too uses a cache for embeddings
    host, rope = engine.host, engine.host.rope
    if rope and rope.refill_length is None:  # past its switch, each pass turns all keys anew
        switch = min(unscaled_length(module.config) for module in rope.modules)
        if any(job.prompt.width + job.options.budget - 1 > switch for job in jobs):
            reason = f"`use_cache=False` changes this model's RoPE past {switch} tokens"
            raise Fallback(reason, USE_CACHE)
    if any(job.prompt.media and not job.prompt.media.is_marked for job in jobs):
        reason = "`use_cache=False` may let an answer attend both ways, as its prompt does"
        raise Fallback(reason, USE_CACHE)
    # The engine may give a lone row stock's steps, where a hook would miss the tokens in the cache.
    if engine.choice.fallback or (is_lone and find_hooks(host.modules)):
        reason = "`use_cache=False` changes what the model's hooks or its own code see"
        raise Fallback(reason, USE_CACHE, needs_batch=True)
    if cache_changes_logits(engine):
        raise Fallback("`use_cache=False` changes this model's logits", USE_CACHE)


def cache_changes_logits(engine: Engine) -> bool:
    """Return whether cached steps differ from one plain pass. The verdict is kept, as the probe's is.

    Where the packing is proven, only positions could differ, and those follow from no weight.
    """
    host, choice = engine.host, engine.choice

    def probe() -> Choice:
        differs = host.trial(partial(_changes_logits, host), has_hooks=not choice.fallback)
        return Choice(STOCK_STEPS, "it differs" if differs else None, is_proven=choice.is_proven)

    try:
        verdict = host.borrow(partial(kept_or_made, host, probe, "without a cache"))
    except ChangedByTrial:
        return True
    return bool(verdict.why_not_faster)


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
