"""A processor's image tensors, taken apart into pictures and joined again."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..core.media import Media, Picture
from .checksum import digest
from .compat import Model

Tensors = dict[str, torch.Tensor]

PIXELS = "pixel_values"
TOWER = "get_image_features"  # the method of a model that runs its vision tower
GRID = "image_grid_thw"  # with it, the patches of all images lie end to end
GROUPS = "batch_num_images"  # images that are encoded otherwise for being in one row
SIZES = "image_sizes"  # with it, the second axis of the pixels is one image's tiles


def tower_of(model: Model) -> Callable[..., Any] | None:
    has_token = getattr(model.config, "image_token_id", None) is not None
    towers = (getattr(module, TOWER, None) for module in (model.base_model, model))
    return next(filter(None, towers), None) if has_token else None


def tower_arguments(model: Model) -> set[str]:
    return set(inspect.signature(tower).parameters) if (tower := tower_of(model)) else set()


def is_nested(tensors: Tensors) -> bool:
    return tensors[PIXELS].ndim >= 5 and SIZES not in tensors


def cut_nested(tensors: Tensors, rows: int) -> list[list[Picture]] | None:
    """Return each row's pictures, or None if the tensors do not fit. A slot of zeros is padding."""
    pixels = tensors[PIXELS]
    if len(pixels) != rows or any(t.shape[:2] != pixels.shape[:2] for t in tensors.values()):
        return None

    def picture(row: int, slot: int) -> Picture:
        inputs = {name: t[row : row + 1, slot : slot + 1] for name, t in tensors.items()}
        return Picture(inputs, digest(inputs), _geometry(inputs), is_nested=True)

    is_real = pixels.flatten(2).any(2).tolist()
    return [
        [picture(row, slot) for slot, flag in enumerate(flags) if flag]
        for row, flags in enumerate(is_real)
    ]


def cut_flat(tensors: Tensors) -> list[Picture] | None:
    """Return the pictures of tensors that have no axis of rows, or None if those do not fit."""
    images = len(tensors.get(GRID, tensors[PIXELS]))
    groups = tensors[GROUPS].tolist() if GROUPS in tensors else [1] * images
    sizes = dict.fromkeys(tensors, groups) | {GROUPS: [1] * len(groups)}
    if GRID in tensors:
        sizes[PIXELS] = tensors[GRID].prod(-1).tolist()
    if any(sum(sizes[n]) != len(t) or len(sizes[n]) != len(groups) for n, t in tensors.items()):
        return None
    pictures = []
    for parts in zip(*(tensor.split(sizes[name]) for name, tensor in tensors.items()), strict=True):
        inputs = dict(zip(tensors, parts, strict=True))
        if GRID in inputs and len(inputs[PIXELS]):
            pictures.append(Picture(inputs, digest(inputs), GRID, len(inputs[PIXELS])))
        elif len(inputs[PIXELS]):
            pictures.append(Picture(inputs, digest(inputs), _geometry(inputs)))
    return pictures


def joined(pictures: list[Picture], axis: int = 0) -> Tensors:
    return {
        name: torch.cat([picture.inputs[name] for picture in pictures], axis)
        for name in pictures[0].inputs
    }


def inputs_for_stock(media: Media, device: torch.device) -> Tensors:
    """Return what the processor would have made of this row alone, besides its ids."""
    inputs = joined(media.pictures, axis=int(media.pictures[0].is_nested)) | media.by_token
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def _geometry(inputs: Tensors) -> tuple[torch.Size, bytes]:
    return inputs[PIXELS].shape, digest({n: t for n, t in inputs.items() if n != PIXELS})
