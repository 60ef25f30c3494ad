"""Causal convolutions and linear recurrences over a packed pass, in plain PyTorch.

All decoding rows go at once, so their number of operations does not depend on the rows. The prompts
follow one by one. Each reads its state from a slot of `states`, and writes the next to another.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...cache.states import StateTable

CHUNK = 64  # tokens of a prompt that one product covers


def convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, states: Tensor, table: StateTable
) -> Tensor:
    """Convolve `[tokens, channels]` with `[width, channels]` taps. A state is the last inputs."""
    results = []
    if table.rows:
        sources, targets = table.slots_of_rows(x.device)
        windows = torch.cat([states[sources], x[: table.rows, None].to(states.dtype)], dim=1)
        states.index_copy_(0, targets, windows[:, 1:])
        results.append((windows * taps).sum(1))
    for first, last, source, target in table.transitions[table.rows :]:
        inputs, count = torch.cat([states[source], x[first:last].to(states.dtype)]), last - first
        states[target] = inputs[count:]
        results.append(inputs[:count] * taps[0])
        for shift in range(1, len(taps)):
            results[-1].addcmul_(inputs[shift : shift + count], taps[shift])
    result = torch.cat(results)
    return (result if bias is None else result + bias).to(x.dtype)


class ScanInputs(NamedTuple):
    """The inputs of a linear recurrence, whose state is `[heads, values, keys]`.

    Each token first scales the state by `exp(decay * rates)`. It then adds the outer product of its
    value and its key, and reads the state with its query. With a `strength`, this is the delta rule:
    the value is `strength * (value - state @ key)`.
    """

    query: Tensor  # [tokens, heads, keys]; several heads in a row may share a query and a key
    key: Tensor
    value: Tensor  # [tokens, heads, values]
    decay: Tensor  # [tokens, heads, 1 or values, 1 or keys]
    strength: Tensor | None = None  # [tokens, heads]
    rates: Tensor | None = None  # [heads, values, keys]; None stands for ones

    def cut(self, first: int, last: int) -> ScanInputs:
        query, key, value, decay = (tensor[first:last] for tensor in self[:4])
        strength = None if self.strength is None else self.strength[first:last]
        return ScanInputs(query, key, value, decay, strength, self.rates)


# A model's own function for a prompt's delta rule, which uses a fast kernel if one is installed.
DeltaRule = Callable[..., tuple[Tensor, Tensor]]


def scan(inputs: ScanInputs, states: Tensor, table: StateTable, own: DeltaRule | None) -> Tensor:
    """Run the recurrence, and return `[tokens, heads, values]`."""
    heads, results = inputs.value.shape[1], []
    if (shared := inputs.key.shape[1]) != heads:
        query, key = (one.repeat_interleave(heads // shared, 1) for one in inputs[:2])
        inputs = inputs._replace(query=query, key=key)
    if table.rows:
        sources, targets = table.slots_of_rows(states.device)
        state = states[sources]
        results.append(_step(inputs.cut(0, table.rows), state))
        states.index_copy_(0, targets, state)
    for first, last, source, target in table.transitions[table.rows :]:
        state = states[source].clone()
        if last - first == 1:
            results.append(_step(inputs.cut(first, last), state[None]))
        elif own:
            results.append(_by_own_rule(own, inputs.cut(first, last), state))
        elif inputs.strength is None and inputs.decay.shape[2:] == (1, 1):
            chunks = (inputs.cut(at, min(at + CHUNK, last)) for at in range(first, last, CHUNK))
            results += (_chunk(chunk, state) for chunk in chunks)
        else:
            results += (_step(inputs.cut(at, at + 1), state[None]) for at in range(first, last))
        states[target] = state
    return torch.cat(results)


def _step(inputs: ScanInputs, states: Tensor) -> Tensor:
    """Advance `[rows, heads, values, keys]` in place, each row by its token."""
    query, key, value, decay, strength, rates = inputs
    states.mul_((decay if rates is None else decay * rates).exp())
    if strength is not None:
        value = strength[..., None] * (value - (states @ key[..., None])[..., 0])
    states.addcmul_(value[..., None], key[:, :, None])
    return (states @ query[..., None])[..., 0]


def _chunk(inputs: ScanInputs, state: Tensor) -> Tensor:
    """Advance one state in place by several tokens, as attention whose weights fade."""
    query, key, value = (tensor.transpose(0, 1) for tensor in inputs[:3])
    decay = inputs.decay.flatten(1).T[:, :, None]  # [heads, tokens, 1]
    # From token j to token i. A difference of two running sums would lose too many bits.
    fading = decay.expand(-1, -1, decay.shape[1]).tril(-1).cumsum(1).exp().tril()
    since_start = decay.cumsum(1).exp()
    result = (query @ key.mT * fading) @ value + since_start * (query @ state.mT)
    state.mul_(since_start[:, -1:]).add_((value * fading[:, -1, :, None]).mT @ key)
    return result.transpose(0, 1)


def _by_own_rule(own: DeltaRule, inputs: ScanInputs, state: Tensor) -> Tensor:
    """Run a prompt through the model's own delta rule, which scales the query and transposes the state."""
    query, key, value, decay, strength, _ = inputs
    assert strength is not None
    given = query * query.shape[-1] ** 0.5, key, value, decay.flatten(2).squeeze(2), strength
    result, final = own(
        *(tensor[None] for tensor in given[:3]),
        g=given[3][None],
        beta=given[4][None],
        initial_state=state.mT[None].contiguous(),
        output_final_state=True,
    )
    state.copy_(final[0].mT)
    return result[0]
