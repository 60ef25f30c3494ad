"""The pack: one forward pass of the packed runner, as the model's layers meet it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..cache import Pools
from ..cache.memory import upload
from ..cache.states import StateTable, Transition
from ..core.source import SourceView, Visibility
from ..core.window import FULL, Window
from ..model.patches import owner
from ..scheduling.block_table import BlockTable
from ..scheduling.plan import Segment
from .attention import Attention
from .base import Apply, Op, run_plainly
from .plain.attention_call import AttentionCall

DUMMY_POSITIONS = [0, 1, 2, 0, 1]  # of the two prompts of a made-up pass
DUMMY_ROOM = 5  # slots for each
_attention = lru_cache(maxsize=4096)(Attention)  # each layer of each live pass needs one


class Pattern(NamedTuple):
    """A mask that the model asks for."""

    function: Callable[..., torch.Tensor]  # of a row, a head, a query and a key
    device: torch.device | None

    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return self.function(queries.new_zeros(()), queries.new_zeros(()), queries, keys)


class _Memo(dict[Any, BlockTable]):
    """The block tables of a step, by visibility. It is much cheaper to make than a `functools.cache`."""

    def __init__(self, build: Callable[[Any], BlockTable]) -> None:
        self.build = build

    def __missing__(self, key: Any) -> BlockTable:
        return self.setdefault(key, self.build(key))


class Pack:
    """The way from the ops of one pass to the rows' state, and of further tensors into and out of the pass.

    Patches within the pass reach it through `current_pack()`. They work alike whether the pass runs
    live or is replayed, if they keep to this:

    - Before the pass, put per-token tensors into `inputs`: integer or float, `[1, tokens]` or
      `[1, tokens, n]`, in the order of the ids. The patches read them there. Behind the model's
      choice of logits, index them with `[:, pack.keep]`.
    - The patches put `[1, tokens, ...]` tensors into `outputs`. After the pass they are there, for
      all tokens and in the order of the ids, and are the caller's to keep.
    - Set `patch_key` to a value that says all else that the patches do. There is a recording for
      each key and each form of the inputs. It keeps the key, which must not refer to the model.
    - What depends on more than that, as a request's own function does, is an `Op` with no kernel,
      given to `apply`. A replay on a CPU calls its `run` between two programs, with this pack and
      with tensors in the order of the ids. A CUDA graph cannot, so such a pass runs live there.
    """

    kernels: Apply = staticmethod(run_plainly)
    is_live = True  # and not being recorded
    is_trial = False  # it may take its time to check the model
    latest: AttentionCall | None = None  # of `attend`
    patch_key: Hashable = None
    modules: Sequence[torch.nn.Module] = ()  # the model's, for a replay's ops to find their layers
    # If it has variants, and is no made-up pass: its segments, and the adapters that they choose.
    segments: Sequence[Segment] = ()
    choices: Collection[int] | None = None
    state_table: StateTable  # if the model has recurrent layers
    keep: torch.Tensor  # the tokens whose logits are wanted; set when the model's pass begins

    # What goes through the model. In a burst the pack serves all steps in turn.
    ids: list[int]
    fed: torch.Tensor | None = None  # the ids of the first tokens, if those are still on the device
    positions = np.zeros((1, 0), np.int64)  # [steps, tokens]
    has_prompts = True  # and not only rows
    wanted: Sequence[int] = ()  # the tokens whose logits are wanted; they begin with all rows
    outputs: dict[str, torch.Tensor]
    built: dict[Hashable, Any]  # what kernels share in one step
    step = 0
    burst: Any = None  # what a playback keeps from step to step
    logits_are_brief = False  # they are read before the next pass, and need no memory of their own

    def __init__(
        self,
        block_table: Callable[[Any], BlockTable],
        pools: Pools,
        kernels: Apply,
        windows: list[Window],
    ) -> None:
        self.block_table = self.first_table = _Memo(block_table).__getitem__
        self.pools, self.kernels = pools, kernels
        self.begin(windows)

    def load(
        self, ids: list[int], positions: Sequence[int], wanted: list[int], steps: int = 1
    ) -> Pack:
        """Set the tokens of the first step. In each further one, all move on by a position."""
        self.ids, self.wanted = ids, wanted
        self.positions = np.array(positions, np.int64) + np.arange(steps)[:, None]
        return self

    def next_step(self, fed: torch.Tensor) -> None:
        """Go on to the next step of a burst, with these ids."""
        self.step, self.fed = self.step + 1, fed
        step, first = self.step, self.first_table
        self.block_table = _Memo(lambda kind: first(kind).after(step)).__getitem__
        self.masks = self.calls = self.states = 0
        self.outputs, self.built = {}, {}
        if step == 1 and hasattr(self, "state_table"):
            self.state_table = self.state_table.in_place()

    def tensors(
        self, device: torch.device
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor, torch.Tensor]:
        """Make this step's ids, positions and wanted tokens, as a live pass takes them."""
        count, wanted = len(self.ids), self.wanted or [0]  # some heads cannot take an empty input
        numbers = upload(np.concatenate([self.ids, self.positions[self.step], wanted]), device)
        ids, positions, keep = numbers.split([count, count, len(wanted)])
        if self.fed is not None:
            ids[: len(self.fed)] = self.fed
        return {"input_ids": ids[None]}, positions[None], keep

    def begin(self, windows: list[Window], like: Pack | None = None) -> None:
        """Set up what every kind of pack has. It will run under the same patches as `like`."""
        self.windows = windows  # of the masks that the model asks for; filled in the first pass
        self.masks = self.calls = self.states = 0  # asked for so far
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs = {}
        self.built = {}
        if like:
            self.patch_key, self.modules = like.patch_key, like.modules

    def inputs_for(self, tokens: int) -> dict[str, torch.Tensor]:
        """Make further inputs for a pass of another size, by repeating these."""
        return {
            name: tensor[:, torch.arange(tokens, device=tensor.device) % tensor.shape[1]]
            for name, tensor in self.inputs.items()
        }

    def apply(self, op: Op, *tensors: torch.Tensor | None) -> torch.Tensor:
        """Run an op. A pack that traces its pass notes the op instead."""
        return self.kernels(op, self, *tensors)

    def mask(self, pattern: Pattern, read: Callable[[], Window]) -> Window | Pattern:
        """Return the window of the next mask that the model asks for. Only the first pass needs to `read` it."""
        if self.masks == len(self.windows):
            self.windows.append(read())
        self.masks += 1
        return self.windows[self.masks - 1]

    def next_state(self) -> int:
        """Number a recurrent op. As with attention, layers are told apart by their order."""
        self.states += 1
        return self.states - 1

    def attend(self, call: AttentionCall, window: Window) -> torch.Tensor:
        """Store the new keys and values, and attend. Layers are told apart by their order.

        We store what attention receives, not what the model would cache. So MLA, shared keys and
        looped layers need no code of their own.
        """
        self.calls, self.latest = self.calls + 1, call
        return self.attend_in(self.calls - 1, call, window)

    def attend_in(
        self, index: int, call: AttentionCall, visibility: Visibility, only_stores: bool = False
    ) -> torch.Tensor:
        op = _attention(index, visibility, call.scale, call.softcap, only_stores)
        return self.apply(op, call.query, call.key, call.value, call.sinks, call.bias)


def current_pack() -> Pack:
    """Return the pack of the pass that this thread is running."""
    pack = owner.pack
    if not isinstance(pack, Pack):
        raise RuntimeError(
            "another thread is running strategy='continuous' on this model; wait for it, or use the strategy here too"
        )
    return pack


def dummy_pack(kernels: Apply, windows: list[Window], like: Pack | None = None) -> Pack:
    """Make a pack of two short prompts for a check, with a cache of its own."""
    pools = Pools()
    pools.sizes[FULL] = 2 * DUMMY_ROOM
    pack = Pack(_two_prompts, pools, kernels, windows)
    first, second = (state.slot for state in pools.states.take(2))
    pack.state_table = StateTable([Transition(0, 3, 0, first), Transition(3, 5, 0, second)], rows=0)
    if like:
        pack.begin(windows, like)
        pack.inputs = like.inputs_for(len(DUMMY_POSITIONS))
    return pack


def _two_prompts(visibility: Visibility) -> BlockTable:
    bounds, extents = np.array([0, 3, 5]), np.array([[0, 0, 3], [DUMMY_ROOM, 0, 2]])
    window, is_causal = (visibility, True) if isinstance(visibility, Window) else (FULL, False)
    stores = visibility is not SourceView.ACROSS
    return BlockTable(window, FULL, 0, bounds, np.arange(3), extents, None, is_causal, stores)
