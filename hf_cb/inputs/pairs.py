"""The input of `score`: pairs of a context and a continuation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from ..model.compat import Model
from ..model.limits import input_vocabulary, output_vocabulary
from ..scheduling.tree import common_length
from .reader import check_tokens, token_ids

Side = str | Sequence[int] | torch.Tensor
Ids = tuple[int, ...]


def read_pair(pair: Any, tokenizer: Any, model: Model, name: str) -> tuple[Ids, Ids]:
    """Return the token ids of a context and its continuation, which errors call `name`."""
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError(f"{name} must be a context and a continuation, in a tuple")
    if all(isinstance(side, str) for side in pair):
        pair = _encode(pair[0], pair[1], tokenizer, model, name)
    context, tokens = map(token_ids, pair)
    if context is None or tokens is None:
        raise ValueError(f"{name} needs two strings, or two flat lists of token ids")
    for side, ids in ("context", context), ("continuation", tokens):
        if not ids:
            raise ValueError(f"the {side} of {name} is empty; it needs at least one token")
    check_tokens(context, input_vocabulary(model, of_encoder=True), name)
    check_tokens(tokens, output_vocabulary(model), name)
    return context, tokens


def _encode(
    context: str, continuation: str, tokenizer: Any, model: Model, name: str
) -> tuple[Side, Side]:
    """Cut the two where they meet in the tokens of the whole text, if they meet between two."""
    if tokenizer is None:
        raise ValueError(f"{name} is text, so the generator needs a tokenizer; or pass token ids")
    bare = partial(tokenizer.encode, add_special_tokens=False)
    if model.config.is_encoder_decoder:
        return tokenizer.encode(context), bare(continuation)
    front = [*takewhile(tokenizer.all_special_ids.__contains__, tokenizer.encode("a"))]
    start, whole = front + bare(context), front + bare(context + continuation)
    cut = common_length(tuple(start), tuple(whole))
    if cut < len(start):  # a token spans the two. On its own, a text may get a space in front
        rest = bare(continuation)
        if tokenizer.decode(start + rest) == tokenizer.decode(whole):
            return start, rest
    return whole[:cut], whole[cut:]
