"""The seam behind which we take over a function of the model.

A new op is one file in this folder, with up to three parts:

1. A patch that leads the model's function to `current_pack().apply(op, *tensors)`.
2. Its state for each row, if it has any. It finds that through the pack.
3. `run`, its plain PyTorch form over a packed pass.

A kernel for it is one more file, in the folder of its device under `backends/`.

In a recording an op is one opaque node. All else in a recording acts on each token alone, which is
the proof that the model packs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar

import torch

if TYPE_CHECKING:
    from .pack import Pack

# Runs an op on a pack and its arguments, by a kernel if there is one. A tokenwise op needs no pack.
Apply = Callable[..., torch.Tensor]


class Op(ABC):
    """One call of a function that we have taken over, with that call's settings.

    A recording keeps it, so it must not refer to the model, to a tensor or to a request. Tensors are
    arguments, of which any but the first may be None. All else comes from the pack.
    """

    # Whether it acts on each token alone and has no effect. Then a replay may give it only some of
    # the tokens, in any order. Any other op runs in every pass, on all tokens, in the caller's order.
    is_tokenwise: ClassVar[bool] = False
    # The axis of tokens in each of its first arguments. The others are the same for all tokens.
    axes: ClassVar[tuple[int, ...]] = (0,)
    result_axis: ClassVar[int] = 0

    @abstractmethod
    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        """Compute the result in plain PyTorch, and leave the arguments as they are.

        This runs wherever there is no kernel, and every kernel is checked against it.
        """

    def blank(self, *tensors: Any) -> torch.Tensor:
        """Make a new tensor with the result's shape and dtype, for a pass that is only traced."""
        return torch.zeros_like(tensors[0], memory_format=torch.contiguous_format)

    def arranged(self, *tensors: Any) -> tuple[Any, ...]:
        """Bring the arguments into the form that kernels need. This is recorded too."""
        return tensors

    def dummy_arguments(self, tokens: int, *tensors: Any) -> tuple[Any, ...]:
        """Make up arguments like these, for so many `tokens`, on which to check a kernel."""
        made = list(tensors)
        for place, (tensor, axis) in enumerate(zip(tensors, self.axes, strict=False)):
            if tensor is not None:
                shape = (*tensor.shape[:axis], tokens, *tensor.shape[axis + 1 :])
                made[place] = noise(*shape, seed=place).to(tensor)
        return tuple(made)

    @property
    def variety(self) -> Hashable:
        """The settings that lead to other code in a kernel, each of which needs a check of its own."""
        return None

    @property
    def needs_host(self) -> bool:
        """Whether its plain form reads the pack or the data, so that no graph can hold it."""
        return not self.is_tokenwise

    @property
    def has_result(self) -> bool:
        """False if it runs only for its effect."""
        return True


def run_plainly(op: Op, pack: Any, *tensors: torch.Tensor | None) -> torch.Tensor:
    return op.run(pack, *tensors)


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    """Draw normal numbers on the CPU, and leave the global generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


class Unsupported(ValueError):
    """The error of a runner that cannot reproduce something that the model does."""


class WindowOnlyInCache(Unsupported):
    """A sliding window that no mask has: the cache forgets, so how a prompt is cut up changes the result."""


class CannotReplay(Exception):
    """The error of a pass that depends on something that a recording would miss. Its message is for the user."""
