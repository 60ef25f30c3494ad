"""The made-up inputs of the probe's passes, and what the trace of a plain pass over them shows."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..cache.memory import is_out_of_memory
from ..core.fallback import Fallback
from ..core.source import Source
from ..model import compat
from ..model.encoder import Encoder, as_output
from ..model.host import Host
from ..model.limits import input_vocabulary
from ..ops.base import noise
from ..replay.trace import Trace, free_primes
from ..runners.cohorts import sourced_inputs
from .proof import Fault, TokenAxes


def dummy_ids(host: Host, count: int) -> list[int]:
    """Pick ordinary tokens: vocabularies keep their special ones at the ends."""
    size = host.text_config.vocab_size
    return [size // 4 + 7919 * i % max(size // 2, 1) for i in range(1, count + 1)]


def dummy_source(host: Host, number: int) -> Source | None:
    """Make a text for the encoder, or else what an encoder would make of some audio."""
    if not host.model.config.is_encoder_decoder:
        return None
    size, key = 3 + 5 * number % 7, -1 - number
    if compat.encoder_input(host.model) != "input_ids":
        states = noise(1, size, Encoder(host).width, seed=number).to(host.device, host.model.dtype)
        return Source({}, size, key, encoded=as_output(states))
    words = input_vocabulary(host.model, of_encoder=True)
    ids = [words // 4 + 104_729 * (i + 10 * number) % max(words // 2, 1) for i in range(size)]
    inputs = {"input_ids": host.tensor([ids]), "attention_mask": host.tensor([[1] * size])}
    return Source(inputs, size, key, tuple(ids))


def stock_inputs(host: Host, number: int, prompt: list[int]) -> dict[str, Any]:
    """Make the inputs of stock's steps for the probe's prompt of that number."""
    if not (source := dummy_source(host, number)):
        return {"input_ids": host.tensor([prompt])}
    source.encoded = source.encoded or Encoder(host).run(source.inputs, [])
    return sourced_inputs(host, source, prompt)


def dummy_batch(host: Host, rows: int, width: int) -> dict[str, Any]:
    """Make the inputs for a plain pass of the model, with no padding."""
    ids = host.tensor([[host.vocabulary // 4] * width] * rows)
    if not host.model.config.is_encoder_decoder:
        positions = {"position_ids": host.tensor([list(range(width))] * rows)}
        return {"input_ids": ids} | (positions if "position_ids" in host.arguments else {})
    if compat.encoder_input(host.model) == "input_ids":
        return {"input_ids": torch.zeros_like(ids), "decoder_input_ids": ids}
    shape = rows, width, Encoder(host).width
    states = torch.zeros(shape, dtype=host.model.dtype, device=host.device)
    return {"encoder_outputs": as_output(states), "decoder_input_ids": ids}


def token_counts(host: Host, wanted: int) -> list[int]:
    """Pick primes that divide no size of the model's tensors, and no small number of its config."""
    sizes = [size for tensor in host.identity.tensors for size in tensor.shape]
    sizes += (n for n in vars(host.text_config).values() if type(n) is int and n < 1024)
    return free_primes(sizes, wanted)


class BatchTrace(Trace):
    """The trace of a plain pass over a made-up batch, whose rows and width are two primes."""

    def __init__(self, host: Host) -> None:
        self.host, self.primes = host, token_counts(host, 2)
        self._inputs = dummy_batch(host, *self.primes)
        super().__init__(host.identity.tensors, compat.tensors_in(self._inputs), host.device)
        self.error: Exception | None = None  # on which the pass has ended

    def take(self) -> BatchTrace:
        """Run the pass. Call it within a trial."""
        host = self.host
        forward = partial(self.run, partial(host.model, **self._inputs, use_cache=False))
        call = partial(host.call, forward, [])
        try:
            Encoder(host).as_found(call) if host.model.config.is_encoder_decoder else call()
        except Exception as error:
            if isinstance(error, Fallback) or is_out_of_memory(error):
                raise
            self.error = error
        return self

    @property
    def counts_tokens(self) -> bool:
        """Whether it keeps a running count of each expert's tokens. Positions count along the last axis."""
        sums = (event.arguments[:2] for event in self.events if event.name == "cumsum")
        return any(axis % len(value.shape) < len(value.shape) - 1 for value, axis in sums)

    @property
    def mixes_rows(self) -> bool:
        """Whether it sums up numbers of different rows, as quantising a whole tensor does."""
        return Fault.MIXES in map(TokenAxes(self.primes[0]).fault_of, self.events)

    @property
    def precision(self) -> str:
        """How coarse the narrowest numbers are into which it turns the tokens' floats."""
        sizes: set[int] = set()
        for event in self.events:
            if any(v.dtype.is_floating_point and v.storage.follows_tokens for v in event.inputs):
                sizes |= {v.dtype.itemsize for v in event.results if v.dtype is not torch.bool}
        return "8 bits" if 1 in sizes else "reduced" if 2 in sizes else "full"
