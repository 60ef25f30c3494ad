"""Steering and capture: taps on the outputs of modules, with other settings for each token of a pass."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..cache.memory import is_out_of_memory
from ..core.variant import Edit, Site, Variant
from ..model import compat
from ..model.patches import Patch, owner, replace_forward, with_patches
from ..scheduling.plan import Segment
from .base import CannotReplay, Op
from .pack import Pack, current_pack

HIDDEN_STATE = "hidden state "  # with a number, it names an entry of `Pack.outputs`


class Taps(NamedTuple):
    """The taps of a pass: those that any of its jobs needs, and perhaps more.

    A steered site reads its vectors from `Pack.inputs`, under its `str`. A captured one fills
    `Pack.outputs`, under its name.
    """

    steered: frozenset[Site] = frozenset()
    edited: frozenset[Site] = frozenset()
    captured: frozenset[Site] = frozenset()
    keeps_hidden_states: bool = False

    @classmethod
    def of(cls, variants: Iterable[Variant]) -> Taps:
        variants = list(variants)
        return cls(
            frozenset(site for variant in variants for site in variant.vectors),
            frozenset(site for variant in variants for site in variant.edits),
            frozenset(site for variant in variants for site in variant.captures.values()),
            any(variant.keeps_hidden_states for variant in variants),
        )

    @property
    def sites(self) -> frozenset[Site]:
        return self.steered | self.edited | self.captured

    @property
    def reach_the_head(self) -> bool:
        """Whether the head must then get all tokens, and not only those whose logits are wanted."""
        return any(site.is_in_head for site in self.sites)

    def patches(self, model: nn.Module) -> list[Patch]:
        # One module has two sites if its width has changed between the arrivals of two jobs.
        patches = [
            around_call(model.get_submodule(name), partial(_tap, self, list(sites)))
            for name, sites in groupby(sorted(self.sites), attrgetter("name"))
        ]
        if self.keeps_hidden_states or self.reach_the_head:
            patches.append(around_call(model, partial(_tap_model, self)))
        return patches


def around_call(module: nn.Module, wrapper: Callable[..., Any]) -> Patch:
    """Wrap a module's forward together with its hooks. The wrapper gets those as its first argument."""
    name = compat.call_attribute(module)
    return replace_forward(module, partial(wrapper, getattr(module, name)), name)


def first_tensor(output: object) -> tuple[Any, Tensor | None]:
    """Find a module's output, or its first tensor, with the index or key at which that lies."""
    if isinstance(output, Tensor):
        return None, output
    items: Iterable[tuple[Any, object]] = ()
    if isinstance(output, dict):
        items = output.items()
    elif isinstance(output, tuple | list):
        items = enumerate(output)
    return next(((key, item) for key, item in items if isinstance(item, Tensor)), (None, None))


def _with_tensor(output: Any, key: Any, tensor: Tensor) -> Any:
    if key is None:
        return tensor
    if isinstance(output, tuple):
        items = (*output[:key], tensor, *output[key + 1 :])
        return type(output)(*items) if hasattr(output, "_fields") else items
    output = copy.copy(output)
    output[key] = tensor
    return output


def _tap(taps: Taps, sites: list[Site], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = call(*args, **kwargs)
    for site in sites:
        output = _tapped(output, site, taps, current_pack())
    return output


def _tapped(output: Any, site: Site, taps: Taps, pack: Pack) -> Any:
    key, tensor = first_tensor(output)
    by_token = tensor.movedim(site.axis, 1) if tensor is not None and site.axis > 1 else tensor
    widths = () if by_token is None else (by_token.shape[1:].numel(), by_token.shape[2:].numel())
    if by_token is None or site.width not in widths:
        _fail_users_of(site, pack)
        return output
    hidden = unchanged = by_token.reshape(1, -1, site.width)
    if site in taps.steered:
        hidden = hidden + pack.inputs[str(site)].to(hidden)
    if site in taps.edited:
        hidden = pack.apply(OwnEdits(site), hidden)
    if site in taps.captured:
        pack.outputs[site.name] = hidden.clone()  # a later layer may work in place
    if hidden is unchanged:
        return output
    changed = hidden.reshape(by_token.shape)
    if site.axis > 1:
        changed = changed.movedim(1, site.axis).contiguous()
    return _with_tensor(output, key, changed)


def _fail_users_of(site: Site, pack: Pack) -> None:
    """End the jobs that tap a module whose output has changed its form since they came."""
    if not pack.is_live:
        raise CannotReplay(f"the output of `{site.name}` has changed its width")
    for job in (segment.job for segment in pack.segments):
        if job.options.variant and site in Taps.of([job.options.variant]).sites:
            job.error = f"the output of `{site.name}` has changed its width"


def _tap_model(taps: Taps, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    keep = kwargs.pop("logits_to_keep", 0) if taps.reach_the_head else 0
    if taps.keeps_hidden_states:
        kwargs["output_hidden_states"] = True
    output = call(*args, **kwargs)
    for index, state in enumerate(output.hidden_states if taps.keeps_hidden_states else ()):
        current_pack().outputs[f"{HIDDEN_STATE}{index}"] = state.reshape(1, -1, state.shape[-1])
    if not isinstance(keep, int):  # those who give a count take the last logits themselves
        output["logits"] = output.logits[:, keep]
    return output


@dataclass(frozen=True)
class OwnEdits(Op):
    """The call of each job's `steer` function for one site, on the tokens of that job."""

    site: Site

    def run(self, pack: Pack, *tensors: Any) -> Tensor:
        hidden, start = tensors[0].clone(memory_format=torch.contiguous_format), 0
        for segment in pack.segments:
            job, end = segment.job, start + segment.last - segment.first
            edit = job.options.variant.edits.get(self.site) if job.options.variant else None
            if edit and not (job.finish_reason or job.error):
                try:
                    hidden[0, start:end] = self._edited(edit, hidden[0, start:end], segment)
                except Exception as error:
                    if not job.options.rules.fails_alone or is_out_of_memory(error):
                        raise
                    job.error = f"`steer` raised {error!r}"  # it ends at its next token
            start = end
        return hidden

    def _edited(self, edit: Edit, hidden: Tensor, segment: Segment) -> Tensor:
        first = segment.first - segment.job.prompt.source_size
        positions = torch.arange(first, first + len(hidden), device=hidden.device)
        # It may call parts of the model, which must then run without our patches.
        outside: list[Patch] = [(vars(owner), "active", False)]
        edited = with_patches(outside, partial(edit, hidden.clone(), positions))
        if not isinstance(edited, Tensor) or edited.shape != hidden.shape:
            found = list(edited.shape) if isinstance(edited, Tensor) else repr(edited)
            raise ValueError(
                f"the function that steers `{self.site.name}` must return a tensor of the shape "
                f"that it was given, {list(hidden.shape)}, not {found}"
            )
        return edited
