"""This module reads what `score` takes: pairs of a context and a continuation."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence, Set
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from ..model.encoder import Encoder
from ..model.host import Host
from ..scheduling.tree import common_length
from .jobs import check_tokens

Side = str | Sequence[int] | torch.Tensor
Ids = tuple[int, ...]


def read_pair(pair: Any, tokenizer: Any, host: Host, name: str) -> tuple[Ids, Ids]:
    """Return the token ids of a context and its continuation, which errors call `name`."""
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError(f"{name} must be a context and a continuation, in a tuple")
    if all(isinstance(side, str) for side in pair):
        pair = _encode(pair[0], pair[1], tokenizer, host, name)
    try:
        if any(isinstance(side, str | bytes | Set | Mapping) for side in pair):
            raise TypeError
        context, tokens = (tuple(map(operator.index, side)) for side in pair)
    except TypeError:
        raise ValueError(f"{name} needs two strings, or two flat lists of token ids") from None
    for side, ids in ("context", context), ("continuation", tokens):
        if not ids:
            raise ValueError(f"the {side} of {name} is empty; it needs at least one token")
    words = Encoder(host) if host.model.config.is_encoder_decoder else host
    check_tokens(context, words.vocabulary, name)
    check_tokens(tokens, host.text_config.vocab_size, name)
    length, limit = len(context) + len(tokens) - 1, host.max_positions
    if limit and length > limit and not host.model.config.is_encoder_decoder:
        raise ValueError(f"{name} takes {length} positions, but the model has only {limit}")
    return context, tokens


def _encode(
    context: str, continuation: str, tokenizer: Any, host: Host, name: str
) -> tuple[Side, Side]:
    """Cut the two where they meet in the tokens of the whole text, if they meet between two."""
    if tokenizer is None:
        raise ValueError(f"{name} is text, so the generator needs a tokenizer; or pass token ids")
    bare = partial(tokenizer.encode, add_special_tokens=False)
    if host.model.config.is_encoder_decoder:
        return tokenizer.encode(context), bare(continuation)
    front = [*takewhile(tokenizer.all_special_ids.__contains__, tokenizer.encode("a"))]
    start, whole = front + bare(context), front + bare(context + continuation)
    cut = common_length(tuple(start), tuple(whole))
    if cut < len(start):  # a token spans the two. On its own, a text may get a space in front
        rest = bare(continuation)
        if tokenizer.decode(start + rest) == tokenizer.decode(whole):
            return start, rest
    return whole[:cut], whole[cut:]
