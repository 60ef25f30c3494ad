"""The way into a model's attention, through transformers' registries of attention and of masks.

Our entries there lead a model's layers to the current pack.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.cache_utils import Cache

from ..core.window import Window
from ..model import compat
from ..model.host import Host
from ..model.patches import Patch, ReplacedName, owner
from . import experts
from .base import Unsupported
from .mixers import InPool
from .pack import Pattern, current_pack
from .plain.attention_call import AttentionCall

NAME = "hf_cb_packed"

# Keywords that reach attention but do not bear on it. The window comes with the mask, as it does for SDPA and eager.
HARMLESS = frozenset(
    """position_ids use_cache cache_position sliding_window output_attentions output_hidden_states
    output_router_logits return_dict logits_to_keep position_embeddings deterministic""".split()
)
_KNOWN = HARMLESS | {"scaling", "softcap", "s_aux", "dropout", "is_causal"}
NOT_PLAIN = "its attention is not plain causal self-attention"


def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, window_of)


def config_patches(host: Host, name: str) -> list[Patch]:
    """Lead the model's attention to the function of this `name`, and its experts to our ops."""
    configs = {
        id(c): c
        for module in host.modules
        if isinstance(c := vars(module).get("config"), PreTrainedConfig)
    }
    patches: list[Patch] = [
        (vars(config), compat.ATTENTION_FIELD, ReplacedName(compat.attention_name(config), name))
        for config in configs.values()
    ]
    # Stock's SDPA cannot soft-cap, and older versions just skip it. The reference is stock, so then we skip it too.
    return [
        *patches,
        *experts.config_patches(host.modules),
        (vars(owner), "skips_softcap", compat.attention_name(host.text_config) == "sdpa"),
    ]


class PassThroughCache(Cache):
    """A cache that holds nothing, since the pack stores keys and values when attention receives them.

    Recurrent layers that we have taken over find no state in it. Any other is refused.
    """

    def __init__(self, length: Callable[[], int | PastLength]) -> None:
        super().__init__(layers=[])
        self.length = length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int | PastLength:
        return self.length()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        return None

    def get_recurrent_states_to_keep(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def update_recurrent_state(self, state: object, *args: Any, **kwargs: Any) -> None:
        if not isinstance(state, InPool):
            self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported("its recurrent state would leak from one row of a pack into the next")

    get_conv_state = update_conv_state = has_previous_state = _refuse


class PastLength:
    """A stand-in for a cache's length, such that `arange(tokens) + length` gives each token's position."""

    def __init__(self, positions: torch.Tensor) -> None:
        self.positions = positions

    def __add__(self, other: object) -> torch.Tensor:
        if not (
            isinstance(other, torch.Tensor) and other.tolist() == [*range(len(self.positions))]
        ):
            raise Unsupported("it takes positions from the length of the cache, which rows share")
        return self.positions.to(other)

    __radd__ = __add__

    def __bool__(self) -> bool:
        raise Unsupported("it branches on the length of the cache, which rows share")

    __eq__ = __ne__ = lambda self, other: bool(self)


def window_of(
    mask_function: Callable[..., torch.Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | None = None,
    **_: Any,
) -> Window | Pattern:
    read = partial(_read_mask, mask_function, local_size, use_vmap)
    return current_pack().mask(Pattern(mask_function, device), read)


def _read_mask(
    mask_function: Callable[..., torch.Tensor], size: int | None, has_overlay: bool
) -> Window:
    def sees(query: int, key: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query, key], device="cpu")))

    if has_overlay or sees(0, 1):
        raise Unsupported("its attention mask is not causal, or has a pattern of its own")
    return Window(size, chunked=size is not None and size > 1 and not sees(size, size - 1))


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    pack, is_causal = current_pack(), options.get("is_causal")
    if is_causal is None:  # as SDPA reads it
        is_causal = getattr(module, "is_causal", None)
    if type(attention_mask) not in (Window, Pattern):
        raise Unsupported("it builds its own attention mask")
    if is_causal is False:
        raise Unsupported(NOT_PLAIN)
    return pack.attend(read_call(query, key, value, options), attention_mask), None


def read_call(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    options: dict[str, Any],
    bias: torch.Tensor | None = None,
) -> AttentionCall:
    """Read the arguments that a layer gives to transformers' attention interface."""
    if not _KNOWN.issuperset(options):
        for name in (name for name in options.keys() - _KNOWN if options[name] is not None):
            raise Unsupported(f"its attention takes `{name}`")
    (rows, _, tokens, size), dtype = query.shape, value.dtype
    if options.get("dropout") or rows != 1 or key.shape[2] != tokens:
        raise Unsupported(NOT_PLAIN)
    if query.dtype is not dtype or key.dtype is not dtype:  # under autocast, RoPE gives float32
        query, key = query.to(dtype), key.to(dtype)
    if (scale := options.get("scaling")) is None:
        scale = size**-0.5
    if (softcap := options.get("softcap")) and owner.skips_softcap:
        softcap = None
    return AttentionCall(query, key, value, scale, softcap, options.get("s_aux"), bias)
