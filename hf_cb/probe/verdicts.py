"""The probe's findings, kept in memory and on disk for as long as they are sure to hold.

A verdict that comes with a proof holds for any weights. Any other holds only for the weights and
attributes on which it was made. What is kept only saves time: the runner follows from the call and
the model alone, since in half precision it decides the tokens.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.base import WorkEstimate
from ..backends.switches import read_switches
from ..core import disk
from ..core.fallback import Fallback
from ..core.job import Job
from ..core.window import Window
from ..model.checksum import Checksum
from ..model.host import Host
from ..model.identity import Identity, Key
from ..model.record import lru_put, record_of
from ..runners.accelerators import target_for
from ..runners.base import RunnerKind
from ..runners.kinds import BY_KEY
from ..scheduling.plan import Traits

MIN_WEIGHTS = 10_000_000  # a smaller model is probed in a blink, which is not worth avoiding
MIN_BUDGET = 32  # the probe takes about fifteen passes, and a fast runner saves part of each
MAX_UNPROBED_WIDTH = 512  # a longer prompt may need to go in pieces, if memory is short
MAX_VERDICTS = 16  # in memory, for one model


@dataclass(frozen=True)
class Choice:
    """The runner for a model, with what the scheduler needs to know of it."""

    kind: RunnerKind
    why_not_faster: str | None = None
    costs: Traits = field(default_factory=Traits)
    shares: dict[str, float] = field(default_factory=dict)  # of the cache, on each device
    is_proven: bool = False  # it holds for any weights
    fallback: Fallback | None = None  # if it is the user's code that needs this runner


class _Verdict(NamedTuple):
    choice: Choice
    key: Key
    content: Checksum | None  # of the weights on which an unproven choice was made

    def holds_for(self, identity: Identity) -> bool:
        if self.key != identity.key:
            return False
        if self.choice.is_proven:
            return True
        return bool(self.content and identity.content and self.content.equals(identity.content))


def repays_probe(host: Host, job: Job) -> bool:
    """Tell whether to probe for a call of one row, which has nothing to gain but the accelerators."""
    switches = read_switches()
    is_cheap = host.weights < MIN_WEIGHTS
    if "always" in switches.on or is_cheap or job.prompt.width > MAX_UNPROBED_WIDTH:
        return True
    if not (kind := target_for(host.device, switches)):
        return job.options.rules.may_draft
    work = WorkEstimate(host.weights)
    work.add([job], 1)
    return job.options.budget > MIN_BUDGET and kind.repays(work)


def kept_or_made(
    host: Host,
    probe: Callable[[], Choice],
    topic: str = "",
    prove: Callable[[], bool] = lambda: False,
) -> Choice:
    """Return the probe's verdict on the model as it is. Call it while the model is borrowed.

    `topic` tells apart the probes of one model. `prove` repeats the proof alone, which is enough if
    only floats have changed, as in a sweep over an adapter's scale.
    """
    identity, verdicts = host.identity, record_of(host.model).verdicts
    old: _Verdict | None = verdicts.get((topic, identity.key.layout))
    if old and old.holds_for(identity):
        return old.choice
    if old and old.choice.is_proven and identity.is_complete and prove():
        choice = old.choice
    else:
        choice = _from_disk_or_made(host, probe, topic)
    for one in (identity, host.identity):  # a first pass may have set some attributes
        verdict = _Verdict(choice, one.key, None if choice.is_proven else one.content)
        lru_put(verdicts, (topic, one.key.layout), verdict, MAX_VERDICTS)
    return choice


def _from_disk_or_made(host: Host, probe: Callable[[], Choice], topic: str) -> Choice:
    identity = host.identity
    is_worth_it = host.weights >= MIN_WEIGHTS and not host.ranks
    if not (name := identity.description() if is_worth_it else None):
        return probe()

    def weights() -> str | None:
        return identity.content.digest() if identity.content else None

    if kept := disk.load(name + topic):
        choice, digest = _decoded(kept)
        if choice.is_proven or (digest and digest == weights()):
            return choice
    choice = probe()
    disk.save(name + topic, _encoded(choice, None if choice.is_proven else weights()))
    return choice


def _encoded(choice: Choice, digest: str | None) -> bytes:
    costs: dict[str, object] = {
        name: value for name, value in vars(choice.costs).items() if isinstance(value, int)
    }
    costs["token_bytes"] = list(choice.costs.token_bytes.items())
    fields = choice.kind.key, choice.why_not_faster, costs, choice.shares, choice.is_proven
    return json.dumps([*fields, digest]).encode()


def _decoded(kept: bytes) -> tuple[Choice, str | None]:
    name, reason, costs, shares, is_proven, digest = json.loads(kept)
    costs["token_bytes"] = {Window(*window): size for window, size in costs["token_bytes"]}
    return Choice(BY_KEY[name], reason, Traits(**costs), shares, is_proven), digest
