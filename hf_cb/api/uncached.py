"""`use_cache=False`. Trainers set it out of habit, so we keep a cache unless that changes the answer."""

from __future__ import annotations

import weakref
from functools import partial

import torch

from ..cache.memory import is_out_of_memory
from ..core.job import Job
from ..engine import Engine
from ..model.fingerprint import fingerprint
from ..model.host import Host
from ..model.rope import unscaled_length
from ..model.stock import NeedsStock
from ..runners.base import tensors_in
from ..runners.cohorts import Cohort
from ..runners.probe import TOLERANCE, is_reduced_precision
from .settings import Settings

# For each model, what was found for each arrangement of its layers.
_found: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, bool]] = weakref.WeakKeyDictionary()


def require_harmless_cache(engine: Engine, settings: Settings, jobs: list[Job]) -> None:
    """Raises `NeedsStock`."""
    if settings.config.use_cache is not False or any(job.embeds is not None for job in jobs):
        return  # stock too uses a cache for embeddings
    require_short_enough(engine, settings, jobs)
    if any(job.media and not job.media.is_marked for job in jobs):
        raise NeedsStock("`use_cache=False` may let an answer attend both ways, as its prompt does")
    host = engine.host
    # The engine may give a lone row stock's steps, where a hook would miss the tokens in the cache.
    if engine.call and engine.call.lone_job and host.hooks.find():
        raise NeedsStock("`use_cache=False` changes what the model's hooks see")
    if differs_from_a_plain_pass(host):
        raise NeedsStock("`use_cache=False` changes this model's logits")


def differs_from_a_plain_pass(host: Host) -> bool:
    known, key = _found.setdefault(host.model, {}), fingerprint(host)
    if key not in known:
        known[key] = host.borrow(partial(_changes_logits, host))
    return known[key]


def require_short_enough(engine: Engine, settings: Settings, jobs: list[Job]) -> None:
    """Past its switch, a RoPE that depends on the length turns all earlier keys anew in each pass."""
    rope = engine.host.rope
    if settings.config.use_cache is False and rope and rope.refill_length is None:
        switch = min(unscaled_length(module.config) for module in rope.modules)
        if any(job.width + job.budget - 1 > switch for job in jobs):
            raise NeedsStock(f"`use_cache=False` changes this model's RoPE past {switch} tokens")


def _changes_logits(host: Host) -> bool:
    """As it does where tokens attend both ways."""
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
