"""A model's inputs, sorted by name into the prompt, images, an encoder's source, and the rest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from ..model import compat
from ..model.compat import Model
from ..model.pictures import PIXELS, Tensors, is_nested, tower_arguments

PROMPT_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
CROSS_MASK = "cross_attention_mask"  # `[rows, tokens, images, ...]`
BY_TOKEN = (*TOKEN_TYPES, CROSS_MASK)  # they come with images, and have an entry for each token


def is_extra(name: str, value: Any, model: Model) -> bool:
    """Return whether an input tells the model more than a prompt of text does."""
    if value is None or name in PROMPT_INPUTS:
        return False
    if name == "logits_to_keep":  # any count keeps the last position, which is all that is read
        return not (isinstance(value, int) and value >= 0)
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    # There, token types mark images, and processors return zeros for plain text.
    return not (is_multimodal and name.endswith("token_type_ids") and not value.any())


def image_inputs(inputs: Mapping[str, Any], model: Model) -> Tensors:
    """Pick the tensors of images that we can cut between rows. `labels` come along, unread."""
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    if PIXELS not in tensors or model.config.is_encoder_decoder:
        return {}
    own = tower_arguments(model)
    if not own and is_nested(tensors):
        slots = tensors[PIXELS].shape[:2]
        own = {name for name, tensor in tensors.items() if tensor.shape[:2] == slots}
        own -= {"input_ids", "attention_mask", "position_ids"}
    known = {*own, *BY_TOKEN, "labels"} if PIXELS in own else set()
    return {name: tensor for name, tensor in tensors.items() if name in known}


def reads_images(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def source_inputs(model: Model) -> set[str]:
    """Return the names of the inputs that a row of an encoder-decoder model may have."""
    decoders = "input_ids", "decoder_input_ids", "decoder_attention_mask"
    return {compat.encoder_input(model), "inputs_embeds", "attention_mask", *decoders}


def quoted(names: Iterable[str]) -> str:
    """List names for a message."""
    return ", ".join(f"`{name}`" for name in names)
