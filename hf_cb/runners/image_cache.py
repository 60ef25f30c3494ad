"""The vision tower's features, computed once for each distinct picture and lent to passes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch

from ..cache.memory import is_out_of_memory
from ..core.fallback import Fallback
from ..core.job import Job
from ..core.media import Media, Picture
from ..model.host import Host
from ..model.patches import Patch, replace_forward
from ..model.pictures import PIXELS, TOWER, joined, tower_of
from ..scheduling.plan import Segment, positions_of
from .accelerators import Accelerators

# Of one batch of the tower. On a CPU, a larger one only pushes the activations out of the cache.
MAX_PICTURES = 16
MAX_VALUES = {"cpu": 1 << 20, "other": 1 << 24}  # in its pixels

# For a picture, `[tokens, hidden size]`: its embeddings, then what some models add in early layers.
Features = list[torch.Tensor]


class OutputForm(NamedTuple):
    """How the tower wraps its features, so that ours can be wrapped alike."""

    kind: type
    shapes: list[torch.Size | None]  # of each, or None for a list of tensors

    def wrap(self, features: Features) -> Any:
        embeddings, *deep = map(_shaped, features, self.shapes)
        output = self.kind()
        output.pooler_output = embeddings  # in older versions, not every kind has such a field
        if deep:
            output.deepstack_features = deep
        return output


class ImageCache:
    """The features of the pictures that one runner has yet to prefill."""

    def __init__(self, host: Host, accelerators: Accelerators) -> None:
        self.host, self.accelerators, self.max_pictures = host, accelerators, MAX_PICTURES
        self.rates: dict[Hashable, Fraction] = {}  # tokens for each patch, by geometry
        self._known: weakref.WeakValueDictionary[bytes, Picture] = weakref.WeakValueDictionary()
        self._features: weakref.WeakKeyDictionary[Picture, Features] = weakref.WeakKeyDictionary()
        self._awaited: weakref.WeakKeyDictionary[Picture, weakref.WeakSet[Media]]
        self._awaited = weakref.WeakKeyDictionary()
        self._form: OutputForm | None = None

    def measured(self, picture: Picture) -> Picture:
        """Return the one object for this content, with its `tokens`. Only a new geometry takes the tower."""
        picture = self._known.setdefault(picture.digest, picture)
        if picture.geometry not in self.rates:
            features = self._features[picture] = self._tower([picture])
            self.rates[picture.geometry] = Fraction(len(features[0]), picture.patches)
        picture.tokens = int(self.rates[picture.geometry] * picture.patches)
        return picture

    def expect(self, media: Media) -> None:
        """Hold the features of these pictures until every prompt that has them is prefilled."""
        for picture in media.pictures:
            self._awaited.setdefault(picture, weakref.WeakSet()).add(media)

    def release(self, prefilled: Iterable[Job]) -> None:
        for media in filter(None, (job.prompt.media for job in prefilled)):
            for picture in media.pictures:
                awaited = self._awaited.get(picture, weakref.WeakSet())
                awaited.discard(media)
                if not awaited:
                    self._features.pop(picture, None)

    def forget_weights(self) -> None:
        self._features.clear()

    @property
    def has_features(self) -> bool:
        return bool(self._features)

    def encode(self, segments: list[Segment]) -> None:
        """Encode the pictures that these segments show, in batches of equal shape."""
        alike = defaultdict(list)
        for picture in dict.fromkeys(picture for picture, _ in shown_in(segments)):
            if picture not in self._features:
                alike[tuple((n, t.shape[1:]) for n, t in picture.inputs.items())].append(picture)
        most = MAX_VALUES.get(self.host.device.type, MAX_VALUES["other"])
        for pictures in alike.values():
            largest = max(picture.inputs[PIXELS].numel() for picture in pictures)
            size = min(max(most // largest, 1), self.max_pictures)
            for first in range(0, len(pictures), size):
                batch = pictures[first : first + size]
                self._features.update(zip(batch, self.features(batch), strict=True))

    def features(self, pictures: list[Picture]) -> list[Features]:
        counts = [picture.tokens for picture in pictures]
        features = self._tower(pictures) if pictures else []
        if any(len(part) != sum(counts) for part in features):
            raise Fallback("the tokens of its images depend on more than their size")
        return list(map(list, zip(*(part.split(counts) for part in features), strict=True)))

    def _tower(self, pictures: list[Picture]) -> Features:
        """Compute the features of all these pictures, end to end."""
        host, tower = self.host, tower_of(self.host.model)
        assert tower
        try:
            inputs = {name: tensor.to(host.device) for name, tensor in joined(pictures).items()}
            forward = partial(tower, **inputs, return_dict=True)
            output = host.call(forward, self.accelerators.patches)
            parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
            self._form = OutputForm(type(output), [getattr(part, "shape", None) for part in parts])
            return [
                torch.cat([one.reshape(-1, one.shape[-1]) for one in _listed(p)]) for p in parts
            ]
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            why = f"{type(error).__name__}: {str(error)[:80]}"
            raise Fallback(f"its images cannot be encoded apart ({why})") from error

    def lend(self, segments: list[Segment]) -> tuple[dict[str, torch.Tensor], list[Patch]]:
        """Return more inputs for a pass over these segments, and patches by which the tower answers at once."""
        host, shown = self.host, shown_in(segments)
        assert self._form
        parts = ([tensor[tokens] for tensor in self._features[p]] for p, tokens in shown)
        output = self._form.wrap([torch.cat(some) for some in zip(*parts, strict=True)])
        owners = [module for module in host.modules if hasattr(type(module), TOWER)]
        patches = [replace_forward(module, lambda *_, **__: output, TOWER) for module in owners]
        media = next(s.job.prompt.media for s in segments if s.job.prompt.media)
        inputs = dict(shown[0][0].inputs)  # they only make the model ask
        for name, sample in media.by_token.items():
            inputs[name] = torch.cat([_by_token(name, s, sample) for s in segments], dim=1)
        inputs = {name: tensor.to(host.device) for name, tensor in inputs.items()}
        if media.axes:
            axes = [positions_of(segments, axis) for axis in range(len(media.axes))]
            inputs["position_ids"] = host.tensor(axes)[:, None]
        return inputs, patches


def shown_in(segments: Iterable[Segment]) -> list[tuple[Picture, slice]]:
    """List the pictures that these segments show, each with the slice of its tokens there."""
    shown = [s.job.prompt.media.shown(s.first, s.last) for s in segments if s.job.prompt.media]
    return [one for some in shown for one in some]


def _by_token(name: str, segment: Segment, sample: torch.Tensor) -> torch.Tensor:
    """Cut a segment's part out of a per-token input. Zeros stand for text."""
    job, first, last, *_ = segment
    if job.prompt.media and name in job.prompt.media.by_token and first < job.prompt.width:
        return job.prompt.media.by_token[name][:, first:last].to(sample)
    return sample.new_zeros(1, last - first)


def _listed(features: torch.Tensor | list[torch.Tensor]) -> list[torch.Tensor]:
    return [features] if isinstance(features, torch.Tensor) else features


def _shaped(flat: torch.Tensor, shape: torch.Size | None) -> torch.Tensor | list[torch.Tensor]:
    if shape is None:
        return [flat]
    return flat[None] if flat.numel() % shape[1:].numel() else flat.view(-1, *shape[1:])
