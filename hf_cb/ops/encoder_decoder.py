"""The way into the attention of an encoder-decoder model, as `interface.py` is for others.

The decoder's layer `i` keeps its own keys and the source's in the same tensor, in different slots.
Until they are written, the encoder's layers take turns in those of layer 0.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

import torch
from transformers import AttentionInterface, AttentionMaskInterface, EncoderDecoderCache
from transformers.masking_utils import bidirectional_mask_function

from ..core.source import SourceView
from ..core.window import Window
from ..model.compat import tensors_in
from ..model.patches import owner
from . import interface
from .base import Unsupported
from .pack import current_pack
from .plain.attention_call import AttentionCall
from .positions import Bias

NAME = "hf_cb_stages"

# "keys" is a pass of the decoder over one dummy token, in which its layers project new sources.
Stage = Literal["encoder", "keys", "decoder"]


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def stand_in_cache(length: Callable[[], int], projected: int) -> EncoderDecoderCache:
    """Make a cache that tells so many layers that they have the source's keys already."""
    own, across = (interface.PassThroughCache(length) for _ in "12")
    cache, blank = EncoderDecoderCache(own, across), torch.zeros(1, 1, 1, 1)
    across.layers = [SimpleNamespace(keys=blank, values=blank)] * projected
    cache.is_updated = dict.fromkeys(range(projected), True)
    return cache


def _mask(mask_function: Callable[..., torch.Tensor], **others: Any) -> object:
    """Return a window, None if the mask hides nothing, or False if we cannot follow it."""
    if mask_function is bidirectional_mask_function:
        return None
    return owner.stage != "encoder" and interface.window_of(mask_function, **others)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    position_bias: Bias | torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    pack, stage = current_pack(), owner.stage
    if attention_mask is not None and not isinstance(attention_mask, Window):
        raise Unsupported("it builds its own attention mask")
    if stage == "keys":
        if attention_mask:
            pack.calls += 1
        else:
            key = key.to(value.dtype)
            call = AttentionCall(key, key, value, 1.0)
            pack.attend_in(pack.calls - 1, call, SourceView.AMONG, only_stores=True)
        return query.new_zeros((1, 1, query.shape[1], value.shape[3])), None

    is_across = stage == "decoder" and attention_mask is None
    if is_across:  # the op needs only their shape
        assert pack.latest
        key, value = pack.latest.key, pack.latest.value
    table = position_bias.table if isinstance(position_bias, Bias) else None
    call = interface.read_call(query, key, value, options, table)
    if table is not None:
        is_barred = is_across or call.softcap is not None
    else:  # where T5 has no bias, it passes zeros
        is_barred = pack.is_trial and any(one.any() for one in tensors_in(position_bias))
    if is_barred:
        raise Unsupported("its attention takes `position_bias`")
    if attention_mask:
        return pack.attend(call, attention_mask), None
    if is_across:
        return pack.attend_in(pack.calls - 1, call, SourceView.ACROSS), None
    pack.calls += 1
    return pack.attend_in(0, call, SourceView.AMONG), None
