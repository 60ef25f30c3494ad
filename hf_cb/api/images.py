"""The assignment of images to prompts, and to places among their tokens.

Only the vision tower knows how many tokens stand for an image, so this happens once an engine is
there. A *picture* is the least that the tower takes: an image, or one tile of it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

import torch

from ..core.fallback import Fallback
from ..core.job import Job
from ..core.media import Media, Picture
from ..core.options import JobOptions
from ..core.prompt import ImageInputs, Prompt
from ..engine import Engine
from ..inputs.model_inputs import BY_TOKEN, CROSS_MASK, TOKEN_TYPES
from ..model import compat
from ..model.checksum import digest
from ..model.host import Host
from ..model.pictures import cut_flat, cut_nested, inputs_for_stock, is_nested, tower_of
from ..probe.choose import why_no_images
from ..runners.image_cache import ImageCache


def place_images(engine: Engine, prompts: list[Prompt], work: list[Job]) -> str | None:
    """Fill in the `media` and `keys` of those prompts that have images.

    Args:
        work: The jobs whose size decides whether the vision tower gets the accelerators.

    Returns:
        Why the rows must run one at a time, or None if they refill.
    """
    cache = engine.image_cache_for(work)

    def place() -> str | None:
        with_images = (prompt for prompt in prompts if prompt.images)
        for _, batch in groupby(with_images, lambda prompt: id(_images(prompt).tensors)):
            _cut_batch(engine, cache, list(batch))
        placed = [prompt for prompt in prompts if prompt.media]
        return _lay_out(engine, cache, placed) if placed and engine.choice.kind.refills else None

    return engine.host.borrow(place)


def _cut_batch(engine: Engine, cache: ImageCache, prompts: list[Prompt]) -> None:
    """Cut the tensors of one processor's batch between its rows."""
    host, inputs = engine.host, _images(prompts[0]).tensors
    by_token = {name: inputs[name] for name in BY_TOKEN if name in inputs}
    tensors = {name: t for name, t in inputs.items() if name not in (*BY_TOKEN, "labels")}
    if is_nested(tensors):
        pictures = cut_nested(tensors, len(prompts))
    else:
        pictures = None if (flat := cut_flat(tensors)) is None else [flat]
    can_match = tower_of(host.model) and (engine.choice.kind.refills or len(prompts) > 1)
    if pictures is not None and can_match:
        pictures = _matched(cache, prompts, pictures)
    if pictures is None or len(pictures) != len(prompts):
        raise Fallback("its images cannot be cut between rows")

    token = getattr(host.model.config, "image_token_id", None)
    for row, (prompt, own) in enumerate(zip(prompts, pictures, strict=True)):
        columns = _images(prompt).columns
        cut = {name: tensor[row : row + 1, columns] for name, tensor in by_token.items()}
        if any(tensor.shape[:2] != (1, len(prompt.ids)) for tensor in cut.values()):
            raise ValueError(f"`{'`, `'.join(cut)}` must have an entry for each of `input_ids`")
        if CROSS_MASK in cut:
            cut[CROSS_MASK] = cut[CROSS_MASK][:, :, : len(own)]
        types = [cut[name] for name in TOKEN_TYPES if name in cut]
        if not own and any(tensor.any() for tensor in types):
            raise Fallback(f"{prompt.name} has token types, and no image")
        if own:
            marks = [id == token for id in prompt.ids]
            is_marked = all(tensor[0].bool().tolist() == marks for tensor in types)
            prompt.media, prompt.keys = Media(own, cut, is_marked), ()


def _images(prompt: Prompt) -> ImageInputs:
    assert prompt.images
    return prompt.images


# Which pictures are whose


def _matched(
    cache: ImageCache, rows: list[Prompt], cut: list[list[Picture]]
) -> list[list[Picture]]:
    """Match pictures to the rows' image tokens. `cut` has those of each row, or of all together."""
    token = cache.host.model.config.image_token_id
    counts = {row.name: row.ids.count(token) for row in rows}

    def match() -> list[list[Picture]]:
        measured = [[cache.measured(picture) for picture in some] for some in cut]
        if len(measured) == len(rows):
            pairs = zip(counts.items(), measured, strict=True)
            return [next(_deal(dict([count]), own)) for count, own in pairs]
        return list(_deal(counts, measured[0]))

    try:
        return match()
    except ValueError:  # before we blame the input: rates may be old, or pictures may not add up
        cache.rates.clear()
        first = [cache.measured(picture) for picture in max(cut, key=len)[:2]]
        cache.features(first)
        return match()


def _deal(counts: dict[str, int], pictures: list[Picture]) -> Iterator[list[Picture]]:
    """Give each row the pictures that its image tokens stand for."""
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


def _lay_out(engine: Engine, cache: ImageCache, prompts: list[Prompt]) -> str | None:
    """Prepare the prompts for a runner that refills. Returns why it cannot take them, if it cannot."""
    host = engine.host
    if not tower_of(host.model) or any(CROSS_MASK in _media(prompt).by_token for prompt in prompts):
        return "it reads images in a way of its own, such as by cross-attention"
    place = partial(_place, host, engine.choice.kind.cuts_typed_prompts)
    if reason := next(filter(None, map(place, prompts)), None):
        return reason
    for prompt in prompts:
        cache.expect(_media(prompt))
    prompt = max(prompts, key=lambda prompt: (len(_media(prompt).pictures) > 1, -len(prompt.ids)))
    media = _media(prompt)
    topic = repr([sorted([*media.pictures[0].inputs, *media.by_token]), len(media.pictures) > 1])
    return why_no_images(host, engine.choice.kind, topic, partial(_shortened, prompt, place))


def _media(prompt: Prompt) -> Media:
    assert prompt.media
    return prompt.media


def _shortened(prompt: Prompt, place: Callable[[Prompt], object]) -> Job:
    """Make a sample for the probe, of two pictures at most and a little text."""
    media = _media(prompt)
    pictures = media.pictures[:2]
    end = media.places[sum(picture.tokens for picture in pictures) - 1] + 1
    rest = range(media.places[-1] + 1, len(prompt.ids))[-3:]
    columns = [*range(end), *rest]
    short = Prompt(prompt.name, tuple(prompt.ids[column] for column in columns))
    by_token = {name: tensor[:, columns] for name, tensor in media.by_token.items()}
    short.media = Media(pictures, by_token, media.is_marked)
    place(short)
    return Job(0, short, JobOptions(1))


def _place(host: Host, cuts_typed_prompts: bool, prompt: Prompt) -> str | None:
    """Fill in a prompt's media and keys. Returns why only stock's steps can run it, if so."""
    media, token = _media(prompt), host.model.config.image_token_id
    is_picture = [id == token for id in prompt.ids]
    media.places = [position for position, flag in enumerate(is_picture) if flag]
    media.axes = _axes(host, prompt)
    if is_picture[-1] and (media.by_token or media.axes):
        return "a prompt ends in an image, whose positions or token types its answer inherits"
    if media.axes and host.rope:
        return "its RoPE has several axes, and depends on the length"

    # Token types that do not just mark the images may make all of the prompt attend both ways.
    if not media.is_marked or (media.by_token and not (cuts_typed_prompts or media.axes)):
        media.blocks = [range(len(prompt.ids))]
    else:
        runs = (
            list(run)
            for flag, run in groupby(range(len(prompt.ids)), is_picture.__getitem__)
            if flag
        )
        media.blocks = [range(run[0], run[-1] + 1) for run in runs]

    keys, types = list(prompt.ids), digest(media.by_token) if not media.is_marked else b""
    for block in media.blocks:
        content = hashlib.sha256(
            repr((prompt.ids[block.start : block.stop], *media.by_token)).encode()
        )
        for picture, tokens in media.shown(block.start, block.stop):
            content.update(picture.digest + repr((tokens.start, types)).encode())
        # No token id is negative, and the first key of a block already tells it from any other.
        keys[block.start : block.stop] = [~int.from_bytes(content.digest(), "big")] * len(block)
    prompt.keys = tuple(keys)
    return None


def _axes(host: Host, prompt: Prompt) -> list[list[int]]:
    """Return the positions that stock gives this prompt, if they have several axes."""
    if not compat.has_own_positions(host.model):
        return []
    ids = host.tensor([list(prompt.ids)])
    inputs = inputs_for_stock(_media(prompt), host.device) | {
        "attention_mask": torch.ones_like(ids)
    }
    positions = compat.first_positions(host.model, ids, inputs)
    return positions[:, 0].tolist() if positions.ndim == 3 else []
