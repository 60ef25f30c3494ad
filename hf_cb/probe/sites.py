"""The search for modules that can be steered or captured, by watching a prompt and a decode step.

The prompt's length is a prime that divides no other size, so that it shows the axis of tokens.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..core.job import Job
from ..core.options import JobOptions
from ..core.prompt import Prompt
from ..core.stats import Stats
from ..core.variant import Site
from ..model.host import Host
from ..model.record import lru_put, record_of
from ..ops.steering import around_call, first_tensor
from ..runners.base import RunnerKind
from .choose import drive
from .dummy import dummy_ids, dummy_source, token_counts

MAX_KEPT = 4  # site_maps of a model


class SiteMap(NamedTuple):
    """How a model's modules run under one kind of runner."""

    sites: dict[str, Site | None]  # of those that run in a pass over text; None if it is no site
    has_hidden_states: bool  # they were asked for, and each is `[rows, tokens, width]`


def site_map_of(host: Host, kind: RunnerKind, asks_for_hidden_states: bool) -> SiteMap:
    """Find the model's sites, or recall them. Call it while the model is borrowed."""
    known, topic = record_of(host.model).site_maps, (kind.key, asks_for_hidden_states)
    found: SiteMap | None = known.get((topic, host.identity.key))
    if found is None:
        found = host.trial(
            partial(_find_sites, host, kind, asks_for_hidden_states), has_hooks=False
        )
        recording = host.identity.key.recording
        host.refreshed_identity().note_recording(recording)  # transformers may have added hooks
        lru_put(known, (topic, host.identity.key), found, MAX_KEPT)
    return found


class _Watch:
    """The shape of each module's output, in each pass of the model."""

    def __init__(self, asks_for_hidden_states: bool) -> None:
        self.asks_for_hidden_states = asks_for_hidden_states
        self.passes: list[dict[str, list[torch.Size | None]]] = []  # in the order of their ends
        self.hidden_states: list[torch.Size | None] = []  # of the first pass

    def model(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.passes.append(defaultdict(list))
        if not (self.asks_for_hidden_states and len(self.passes) == 1):
            return call(*args, **kwargs)
        output = call(*args, **kwargs | {"output_hidden_states": True})
        self.hidden_states = list(map(_shape_of, output.get("hidden_states") or ()))
        return output

    def module(self, name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if self.passes:  # an encoder runs before the first
            self.passes[-1][name].append(_shape_of(first_tensor(output)[1]))
        return output


def _shape_of(tensor: object) -> torch.Size | None:
    return tensor.shape if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() else None


def _find_sites(host: Host, kind: RunnerKind, asks_for_hidden_states: bool) -> SiteMap:
    tokens = token_counts(host, 3)[-1]
    *prompt, answer = dummy_ids(host, tokens + 1)
    job = Job(0, Prompt("", tuple(prompt), source=dummy_source(host, 0)), JobOptions(2))
    runner, watch = kind.start(host, Stats()), _Watch(asks_for_hidden_states)
    runner.variants.observers = [
        around_call(module, partial(watch.module, name) if name else watch.model)
        for name, module in host.model.named_modules()
    ]
    drive(runner, {job: [answer, answer]}, job.prompt.width)
    prefill, step = watch.passes

    sites: dict[str, Site | None] = dict.fromkeys([*prefill, *step])
    once = {
        name: (shapes[0], step[name][0])
        for name, shapes in prefill.items()
        if len(shapes) == len(step[name]) == 1
    }
    is_in_head = True  # going backwards, until a module has all tokens
    for name, (shape, in_step) in reversed(once.items()):
        if shape is None or in_step is None or len(shape) < 2:
            continue
        width = in_step.numel()
        if shape.count(tokens) == 1 and shape.numel() == tokens * width:
            is_in_head, axis = False, shape.index(tokens)
            if (shape[0] == 1 or axis == 0) and (axis <= 1 or len(shape) == len(in_step)):
                sites[name] = Site(name, axis, width, False)
        elif is_in_head and shape == (1, 1, width):
            sites[name] = Site(name, 1, width, True)
    are_plain = (one is not None and one[:-1] == (1, tokens) for one in watch.hidden_states)
    return SiteMap(sites, bool(watch.hidden_states) and all(are_plain))
