"""Gives each job the pictures of its row, and checks them against its tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

from ..core.job import Job
from ..core.media import Media, Picture
from ..engine import Engine
from ..model import compat
from ..model.compat import Model
from ..model.digest import digest
from ..model.host import Host
from ..model.pictures import (
    PIXELS,
    Tensors,
    cut_flat,
    cut_nested,
    inputs_for_stock,
    is_nested,
    tower_arguments,
    tower_of,
)
from ..model.stock import NeedsStock
from ..probe.choose import obstacle_to_pictures
from ..runners.gallery import Gallery

TYPES = ("token_type_ids", "mm_token_type_ids")
CROSS_MASK = "cross_attention_mask"  # `[rows, tokens, images, ...]`
_BY_TOKEN = (*TYPES, CROSS_MASK)


class Row(NamedTuple):
    name: str  # for errors
    jobs: list[Job]  # its samples
    columns: slice  # where its prompt lies between the padding


class Pictured(NamedTuple):
    """A processor's batch."""

    rows: list[Row]
    inputs: Tensors  # from `picture_inputs`


def picture_inputs(inputs: dict[str, Any], model: Model) -> Tensors:
    """Those of a model's inputs that we can cut between rows. `labels` come along, unread."""
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    if PIXELS not in tensors or model.config.is_encoder_decoder:
        return {}
    own = tower_arguments(model)
    if not own and is_nested(tensors):
        slots = tensors[PIXELS].shape[:2]
        own = {name for name, tensor in tensors.items() if tensor.shape[:2] == slots}
        own -= {"input_ids", "attention_mask", "position_ids"}
    known = {*own, *_BY_TOKEN, "labels"} if PIXELS in own else set()
    return {name: tensor for name, tensor in tensors.items() if name in known}


def attach_pictures(engine: Engine, batches: Sequence[Pictured], jobs: list[Job]) -> str | None:
    """Returns why the rows must run one at a time, if they must. It may raise `NeedsStock`.

    `jobs` are all those of a call, whose work decides whether the tower gets the accelerators.
    """
    gallery = engine.gallery_for(jobs)

    def attach() -> str | None:
        for batch in batches:
            _attach(engine, gallery, *batch)
        rows = [row for batch in batches for row in batch.rows if row.jobs[0].media]
        is_due = rows and engine.choice.kind.refills
        obstacle = _prepare(engine, gallery, [row.jobs[0] for row in rows]) if is_due else None
        for first, *others in (row.jobs for row in rows):
            for job in others:
                job.media, job.keys = first.media, first.keys
        return obstacle

    return engine.host.borrow(attach) if batches else None


def _attach(engine: Engine, gallery: Gallery, rows: list[Row], inputs: Tensors) -> None:
    host = engine.host
    by_token = {name: inputs[name] for name in _BY_TOKEN if name in inputs}
    tensors = {name: t for name, t in inputs.items() if name not in (*_BY_TOKEN, "labels")}
    nested = is_nested(tensors)
    pictures = cut_nested(tensors, len(rows)) if nested else [cut_flat(tensors)]
    if tower_of(host.model) and (engine.choice.kind.refills or len(rows) > 1):
        pictures = _matched(gallery, rows, pictures)
    elif len(pictures) != len(rows):
        raise NeedsStock("its images cannot be cut between rows")

    for index, (row, own) in enumerate(zip(rows, pictures, strict=True)):
        cut = {name: tensor[index : index + 1, row.columns] for name, tensor in by_token.items()}
        if any(tensor.shape[:2] != (1, row.jobs[0].width) for tensor in cut.values()):
            raise ValueError(f"`{'`, `'.join(cut)}` must have an entry for each of `input_ids`")
        if CROSS_MASK in cut:
            cut[CROSS_MASK] = cut[CROSS_MASK][:, :, : len(own)]
        if not own and any(cut[name].any() for name in TYPES if name in cut):
            raise NeedsStock(f"{row.name} has token types, and no image")
        if own:
            job, token = row.jobs[0], getattr(host.model.config, "image_token_id", None)
            marks = [id == token for id in job.prompt]
            is_marked = all(cut[name][0].bool().tolist() == marks for name in TYPES if name in cut)
            job.media, job.keys = Media(own, cut, is_marked), ()


# Which pictures are whose


def _matched(gallery: Gallery, rows: list[Row], cut: list[list[Picture]]) -> list[list[Picture]]:
    """`cut` has the pictures of each row, or of all rows together."""
    token = gallery.host.model.config.image_token_id
    counts = {row.name: row.jobs[0].prompt.count(token) for row in rows}

    def match() -> list[list[Picture]]:
        measured = [[gallery.measured(picture) for picture in some] for some in cut]
        if len(measured) == len(rows):
            pairs = zip(counts.items(), measured, strict=True)
            return [next(_deal(dict([count]), own)) for count, own in pairs]
        return list(_deal(counts, measured[0]))

    try:
        return match()
    except NeedsStock:
        raise
    except ValueError:  # before we blame the input: rates may be old, or pictures may not add up
        gallery.rates.clear()
        first = [gallery.measured(picture) for picture in max(cut, key=len)[:2]]
        gallery.features(first)
        return match()


def _deal(counts: dict[str, int], pictures: list[Picture]) -> Iterator[list[Picture]]:
    """To each row, the pictures that its image tokens stand for."""
    left = pictures[::-1]
    last = next((name for name in reversed(counts) if counts[name]), next(iter(counts)))
    for name, count in counts.items():
        own, found = [], 0
        while left and (found < count or name == last):
            own.append(left.pop())
            found += own[-1].tokens
        if found != count:
            theirs = "its images" if len(counts) == 1 else "the images that are left for it"
            raise ValueError(
                f"{name} has {count} image tokens, but {theirs} make {found}; "
                "let the processor make both, and do not truncate the prompt"
            )
        yield own


# Where they lie


def _prepare(engine: Engine, gallery: Gallery, jobs: list[Job]) -> str | None:
    """For a runner that refills. Returns why it cannot take these jobs, if it cannot."""
    host = engine.host
    if not tower_of(host.model) or any(CROSS_MASK in _media(job).by_token for job in jobs):
        return "it reads images in a way of its own, such as by cross-attention"
    place = partial(_place, host, engine.choice.kind.cuts_typed_prompts)
    if obstacle := next(filter(None, map(place, jobs)), None):
        return obstacle
    for job in jobs:
        gallery.expect(_media(job))
    job = max(jobs, key=lambda job: (len(_media(job).pictures) > 1, -job.width))
    media = _media(job)
    topic = repr([sorted([*media.pictures[0].inputs, *media.by_token]), len(media.pictures) > 1])
    return obstacle_to_pictures(host, engine.choice.kind, topic, partial(_shortened, job, place))


def _media(job: Job) -> Media:
    assert job.media
    return job.media


def _shortened(job: Job, place: Callable[[Job], object]) -> Job:
    """To two pictures at most and a little text, for the probe."""
    media = _media(job)
    pictures = media.pictures[:2]
    end = media.places[sum(picture.tokens for picture in pictures) - 1] + 1
    rest = range(media.places[-1] + 1, job.width)[-3:]
    columns = [*range(end), *rest]
    short = Job(job.id, tuple(job.prompt[column] for column in columns), job.budget)
    by_token = {name: tensor[:, columns] for name, tensor in media.by_token.items()}
    short.media = Media(pictures, by_token, media.is_marked)
    place(short)
    return short


def _place(host: Host, cuts_typed_prompts: bool, job: Job) -> str | None:
    """Fill in a job's media and keys. Returns why only stock's steps can run it, if so."""
    media, token = _media(job), host.model.config.image_token_id
    is_picture = [id == token for id in job.prompt]
    media.places = [position for position, flag in enumerate(is_picture) if flag]
    media.axes = _axes(host, job)
    if is_picture[-1] and (media.by_token or media.axes):
        return "a prompt ends in an image, whose positions or token types its answer inherits"
    if media.axes and host.rope:
        return "its RoPE has several axes, and depends on the length"

    # Token types that do not just mark the images may make all of the prompt attend both ways.
    if not media.is_marked or (media.by_token and not (cuts_typed_prompts or media.axes)):
        media.blocks = [range(job.width)]
    else:
        runs = (
            list(run) for flag, run in groupby(range(job.width), is_picture.__getitem__) if flag
        )
        media.blocks = [range(run[0], run[-1] + 1) for run in runs]

    keys, types = list(job.prompt), digest(media.by_token) if not media.is_marked else b""
    for block in media.blocks:
        content = hashlib.sha256(
            repr((job.prompt[block.start : block.stop], *media.by_token)).encode()
        )
        for picture, tokens in media.shown(block.start, block.stop):
            content.update(picture.digest + repr((tokens.start, types)).encode())
        # No token id is negative, and the first key of a block already tells it from any other.
        keys[block.start : block.stop] = [~int.from_bytes(content.digest(), "big")] * len(block)
    job.keys = tuple(keys)
    return None


def _axes(host: Host, job: Job) -> list[list[int]]:
    """The positions that stock gives this prompt, if they have several axes."""
    if not compat.has_own_positions(host.model):
        return []
    ids = host.tensor([list(job.prompt)])
    inputs = inputs_for_stock(_media(job), host.device) | {"attention_mask": torch.ones_like(ids)}
    positions = compat.first_positions(host.model, ids, inputs)
    return positions[:, 0].tolist() if positions.ndim == 3 else []
