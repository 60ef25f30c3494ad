"""This module makes up the inputs that the probe needs for an encoder-decoder model."""

from __future__ import annotations

from typing import Any

import torch

from ..core.source import Source
from ..model import compat
from ..model.encoder import Encoder, as_output
from ..model.host import Host
from ..ops.base import noise
from ..runners.cohorts import sourced_inputs

MIXES_ROWS = "it counts the tokens of a pass, as experts of limited capacity do"


def made_up_source(host: Host, number: int) -> Source | None:
    """We cannot make up audio, but we can make up what an encoder makes of that."""
    if not host.model.config.is_encoder_decoder:
        return None
    size, key = 3 + 5 * number % 7, -1 - number
    if compat.encoder_input(host.model) != "input_ids":
        states = noise(1, size, Encoder(host).width, seed=number).to(host.device, host.model.dtype)
        return Source({}, size, key, encoded=as_output(states))
    words = Encoder(host).vocabulary
    ids = [words // 4 + 104_729 * (i + 10 * number) % max(words // 2, 1) for i in range(size)]
    inputs = {"input_ids": host.tensor([ids]), "attention_mask": host.tensor([[1] * size])}
    return Source(inputs, size, key, tuple(ids))


def stock_inputs(host: Host, number: int, prompt: list[int]) -> dict[str, Any]:
    """For the probe's prompt of that number."""
    if not (source := made_up_source(host, number)):
        return {"input_ids": host.tensor([prompt])}
    source.encoded = source.encoded or Encoder(host).run(source.inputs, [])
    return sourced_inputs(host, source, prompt)


class CountWatch(compat.TorchDispatchMode):
    """This watch notices a running count of each expert's tokens.

    The probe has too few tokens to fill an expert.
    """

    has_seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.cumsum.default:  # positions are counted along the last axis
            self.has_seen |= args[1] % args[0].ndim < args[0].ndim - 1
        return func(*args, **kwargs or {})
