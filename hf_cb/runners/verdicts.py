"""Spares calls the probe: a small one needs none, and a verdict is kept, also on disk.

What is kept only saves time. The runner follows from the call and the model alone, since in half
precision it decides the tokens.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from ..backends.payoff import Work
from ..backends.switches import read_switches
from ..core import disk
from ..core.job import Job
from ..core.window import Window
from ..model.compat import Model
from ..model.fingerprint import description, fingerprint
from ..model.host import Host
from ..scheduling.plan import Traits
from .base import Runner

MIN_WEIGHTS = 10_000_000  # a smaller model is probed in a blink, which is not worth avoiding
MIN_BUDGET = 32  # the probe takes about fifteen passes, and a fast runner saves part of each
MAX_UNPROBED_WIDTH = 512  # a longer prompt may need to go in pieces, if memory is short


@dataclass(frozen=True)
class Choice:
    runner: type[Runner]
    why_not_faster: str | None = None
    costs: Traits = field(default_factory=Traits)
    shares: dict[str, float] = field(default_factory=dict)  # of the cache, on each device


_choices: weakref.WeakKeyDictionary[Model, dict[int, Choice]] = weakref.WeakKeyDictionary()


def repays_probe(host: Host, job: Job) -> bool:
    """For a call of one row, which has nothing to gain but the accelerators."""
    switches = read_switches()
    if "always" in switches or job.width > MAX_UNPROBED_WIDTH or host.weights < MIN_WEIGHTS:
        return True
    work = Work(host.weights)
    work.add([job], 1)
    return bool(switches) and job.budget > MIN_BUDGET and work.repays_accelerators


def kept_or_made(
    host: Host, probe: Callable[[], Choice], kinds: Sequence[type[Runner]], topic: str = ""
) -> Choice:
    """`topic` tells apart the probes of one model."""
    known, key = _choices.setdefault(host.model, {}), hash((fingerprint(host), topic))
    if key not in known:
        name = description(host) if host.weights >= MIN_WEIGHTS else None
        name = name and name + topic
        if name and (kept := disk.load(name)):
            choice = _decoded(kept, kinds)
        else:
            choice = probe()
            if name:
                disk.save(name, _encoded(choice))
        if len(known) >= 8:
            known.clear()
        known[key] = choice
    return known[key]


def _encoded(choice: Choice) -> bytes:
    costs = asdict(choice.costs) | {"token_bytes": list(choice.costs.token_bytes.items())}
    fields = choice.runner.__name__, choice.why_not_faster, costs, choice.shares
    return json.dumps(fields).encode()


def _decoded(kept: bytes, kinds: Sequence[type[Runner]]) -> Choice:
    name, reason, costs, shares = json.loads(kept)
    runner = next(kind for kind in kinds if kind.__name__ == name)
    costs["token_bytes"] = {Window(*window): size for window, size in costs["token_bytes"]}
    return Choice(runner, reason, Traits(**costs), shares)
