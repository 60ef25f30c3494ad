"""The check of the options for adapters, steering and captures, and the job's variant that is made of them."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from ..core.job import Job
from ..core.lazy import cached_property
from ..core.variant import Edit, Site, Variant
from ..engine import Engine
from ..model import adapters
from ..model.checksum import digest
from ..probe.sites import SiteMap

POSITIONS = ("all", "last_prompt", "answer")
_WRAPPERS = re.compile(r"^(?:base_model\.model\.|_orig_mod\.|module\.)")  # PEFT, compile and DDP


@dataclass(frozen=True)
class VariantOptions:
    """One prompt's options as the user gave them, with their types checked."""

    adapter_name: str | None = None
    steer: Mapping[str, torch.Tensor | Edit] | None = None
    capture: list[str] | tuple[str, ...] | None = None
    capture_positions: str | None = None
    output_hidden_states: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.adapter_name, str | None):
            raise ValueError(f"`adapter_name` must be a string, not {self.adapter_name!r}")
        if not isinstance(self.steer, Mapping | None):
            raise ValueError(
                "`steer` must map the names of modules to vectors or functions, not be a "
                f"{type(self.steer).__name__}"
            )
        if not isinstance(self.capture, list | tuple | None):
            raise ValueError(f"`capture` must be a list of modules' names, not {self.capture!r}")
        if self.capture_positions not in (None, *POSITIONS):
            raise ValueError(
                f"`capture_positions` must be one of {POSITIONS}, not {self.capture_positions!r}"
            )
        if self.capture_positions and self.capture is None:
            raise ValueError("`capture_positions` needs `capture`, a list of modules' names")

    @property
    def given(self) -> list[str]:
        """The names of the options that ask for something."""
        names = [field.name for field in fields(self) if field.name != "capture_positions"]
        return [name for name in names if getattr(self, name) or getattr(self, name) == ""]


class VariantMaker:
    """The source of jobs' variants, for the model as it is now. Wrong options raise at once."""

    def __init__(self, engine: Engine, asks_for_hidden_states: bool = False) -> None:
        self._engine, self._model = engine, engine.host.model
        self._asks_for_hidden_states = asks_for_hidden_states
        self._checked: set[str] = set()  # adapters

    @cached_property
    def site_map(self) -> SiteMap:
        return self._engine.site_map(self._asks_for_hidden_states)

    def give(self, job: Job, options: VariantOptions, prompt_width: int | None = None) -> None:
        """Set a job's variant, and its keys to match. Do so after its images have been placed.

        `prompt_width` is needed if the job's prompt goes on into an answer that is to be scored.
        """
        if not options.given:
            return
        if (adapter := options.adapter_name) is not None and adapter not in self._checked:
            adapters.check_name(self._model, adapter)
            adapters.check_switchable(self._model, self._layers.values(), [adapter])
            self._checked.add(adapter)
        vectors, edits = self._steering(options.steer or {})
        captures = {name: self._site("capture", name) for name in options.capture or ()}
        width = prompt_width or job.prompt.width
        captured = {
            "all": range(job.prompt.source_size, sys.maxsize),
            "last_prompt": range(width - 1, width),
            "answer": range(width, sys.maxsize),
        }[options.capture_positions or "all"]
        job.options.variant = Variant(
            adapter, vectors, edits, captures, captured, options.output_hidden_states
        )
        job.prompt = job.prompt.with_keys(_keys_under(job.options.variant, job))
        if adapter or vectors:
            added = digest({site.name: vector for site, vector in vectors.items()})
            job.prompt = job.prompt.in_branch(repr(adapter).encode() + added)

    def why_no_mixing(self, job: Job) -> str | None:
        """Say why this job's adapter needs passes of its own, if it does."""
        variant = job.options.variant
        if not (variant and variant.adapter) or self._engine.choice.kind.max_rows == 1:
            return None
        unseen = [name for name in self._layers if name not in self.site_map.sites]
        if unseen and (job.prompt.media or job.prompt.source):
            return f"the adapter layer `{unseen[0]}` works on images or an encoder's states"
        return self._why_no_mixing_in_text

    @cached_property
    def _why_no_mixing_in_text(self) -> str | None:
        sites = self.site_map.sites
        for name, layer in self._layers.items():
            if name not in sites and hasattr(self._model.config, "vision_config"):
                continue
            if not (
                adapters.acts_on_each_token(layer) and (site := sites.get(name)) and site.axis <= 1
            ):
                return (
                    f"PEFT's `{type(layer).__name__}` at `{name}` cannot mix adapters in one pass"
                )
        return None

    @cached_property
    def _layers(self) -> dict[str, Any]:
        return adapters.outermost_layers(self._model)

    def _steering(
        self, steer: Mapping[str, Any]
    ) -> tuple[dict[Site, torch.Tensor], dict[Site, Edit]]:
        vectors: dict[Site, torch.Tensor] = {}
        edits: dict[Site, Edit] = {}
        for name, how in steer.items():
            if (site := self._site("steer", name)) in vectors or site in edits:
                raise ValueError(f"`steer` names the module `{site.name}` twice")
            if callable(how):
                edits[site] = how
            else:
                vectors[site] = self._vector(name, site, how)
        return vectors, edits

    def _vector(self, name: str, site: Site, vector: object) -> torch.Tensor:
        """Copy it, so that the user may write to theirs while the job runs."""
        if not (isinstance(vector, torch.Tensor) and vector.is_floating_point()):
            kind = vector.dtype if isinstance(vector, torch.Tensor) else type(vector).__name__
            raise ValueError(
                f"`steer` of `{name}` must be a float tensor or a function, not {kind}"
            )
        if vector.shape[-1:] != (site.width,) or vector.numel() != site.width:
            raise ValueError(
                f"`steer` of `{name}` has the shape {list(vector.shape)}, but that module's output "
                f"has {site.width} numbers for each token"
            )
        return vector.detach().flatten().to(self._engine.host.device, torch.float32, copy=True)

    def _site(self, option: str, name: object) -> Site:
        if not isinstance(name, str):
            raise ValueError(f"`{option}` takes the names of modules, not a {type(name).__name__}")
        own = name
        while own not in self._names and _WRAPPERS.match(own):
            own = _WRAPPERS.sub("", own)
        if own not in self._names:
            close = difflib.get_close_matches(own, list(self._names), 1)
            hint = f"did you mean `{close[0]}`?" if close else "see model.named_modules()"
            raise ValueError(f"`{option}` names `{name}`, but the model has no such module; {hint}")
        if layer := next((one for one in self._layers if own.startswith(f"{one}.")), None):
            raise ValueError(f"`{option}` names a part of an adapter layer; name `{layer}` itself")
        if not (site := self.site_map.sites.get(own)):
            raise ValueError(
                f"`{option}` names `{name}`, which does not run just once on each token of the "
                "prompt and the answer; name a module that does, such as a decoder layer"
            )
        return site

    @cached_property
    def _names(self) -> set[str]:
        return {name for name, _ in self._model.named_modules()}


def _keys_under(variant: Variant, job: Job) -> tuple[int, ...]:
    """Cut the job's keys to those of the tokens that it need not see."""
    if variant.edits or variant.keeps_hidden_states:  # a function may do anything
        return ()
    keys = job.prompt.keys
    if variant.captures and variant.captured.start < job.prompt.width:
        # Two tokens stay its own, since a recurrent layer takes a single one for a decode step.
        end = max(min(variant.captured.start, job.prompt.width - 2, len(keys)), 0)
        while end and job.prompt.next_cut(end) != end:
            end -= 1
        keys = keys[:end]
    return keys
