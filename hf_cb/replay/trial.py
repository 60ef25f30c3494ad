"""The made-up passes on which a new recording is compared with the live model, so that no call decides the verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from ..cache.states import StateTable, Transition
from ..core.source import Visibility
from ..model.host import Host
from ..ops.pack import DUMMY_POSITIONS, Pack
from ..scheduling.block_table import BlockTable

LAST_TOKENS = [2, 4]  # of the two prompts in a `dummy_pack`


def results_of(
    run: Callable[[Pack], torch.Tensor], pack: Pack, host: Host, steps: int
) -> list[torch.Tensor]:
    """Run a `dummy_pack`'s prompts, and then a burst of so many steps. Returns the logits, and what is cached."""
    size = host.text_config.vocab_size
    ids = [size // 4 + 7919 * i % max(size // 2, 1) for i in range(len(DUMMY_POSITIONS))]
    results = [run(pack.load(ids, DUMMY_POSITIONS, LAST_TOKENS))]
    if steps:
        rows = _rows_after(pack, steps)
        results.append(run(rows))
        for _ in range(1, steps):
            rows.next_step(host.tensor(ids[2:4]))
            results.append(run(rows))
    return results + _last_cached(pack)


def _rows_after(prompts: Pack, steps: int) -> Pack:
    def block_table(visibility: Visibility) -> BlockTable:
        table = prompts.block_table(visibility)
        return replace(table, decoding=2, token_bounds=np.arange(3), _built={}).after(1)

    rows = Pack(block_table, prompts.pools, prompts.kernels, prompts.windows)
    rows.begin(prompts.windows, prompts)
    rows.inputs, rows.is_trial, rows.has_prompts = prompts.inputs_for(2), prompts.is_trial, False
    slots = [transition.target for transition in prompts.state_table.transitions]
    rows.state_table = StateTable([Transition(i, i + 1, s, s) for i, s in enumerate(slots)], rows=2)
    return rows.load(prompts.ids[:2], [DUMMY_POSITIONS[i] + 1 for i in LAST_TOKENS], [0, 1], steps)


def _last_cached(pack: Pack) -> list[torch.Tensor]:
    """Return the values of the last layer with attention, and the states of the last recurrent one."""
    layers, states = pack.pools.layers, pack.pools.states.layers
    found = [layers[max(layers)].values] if layers else []
    return [*found, states[max(states)][1:3]] if states else found
