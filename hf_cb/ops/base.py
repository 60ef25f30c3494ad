"""This module defines `Op`, the seam behind which we take over a function of the model.

A new op is one file in this folder, with up to four parts:

1. A patch that leads the model's function to `current_pack().apply(op, *tensors)`.
2. Its state for each row, if it has any. It finds that through the pack.
3. `run`, its plain PyTorch form over a packed pass.
4. Perhaps a `kernel` for recorded passes on a CPU, which lies in `cpu/`.

In a recording an op is one opaque node. All else in a recording acts on each token alone, which is
the proof that the model packs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch

from .views import View

if TYPE_CHECKING:
    from .cpu.base import Kernel
    from .pack import Pack


class Op(ABC):
    """An op stands for one call of a function that we have taken over, with that call's settings.

    A recording keeps it, so it must not refer to the model, to a tensor or to a request. Tensors are
    arguments, of which any but the first may be None. All else comes from the pack.
    """

    # Whether it acts on each token alone and has no effect. Then a replay may give it only some of
    # the tokens, in any order. Any other op runs in every pass, on all tokens, in the caller's order.
    is_tokenwise = False

    @abstractmethod
    def run(self, pack: Pack, *tensors: Any) -> torch.Tensor:
        """Compute the result in plain PyTorch, and leave the arguments as they are.

        Live passes call this. So does a replay, between two programs, if there is no kernel. The
        check of a new recording calls it too, with a `sample_pack`, which belongs to no request.
        """

    def blank(self, *tensors: Any) -> torch.Tensor:
        """Make a new tensor with the result's shape and dtype, for a pass that is only traced."""
        return torch.zeros_like(tensors[0], memory_format=torch.contiguous_format)

    def arranged(self, *tensors: Any) -> tuple[Any, ...]:
        """Bring the arguments into the form that the kernel needs. This is recorded too."""
        return tensors

    def kernel(self, *views: View | None) -> Kernel | None:
        """Return a kernel that was made for arguments of just these forms, if there is one."""
        return None
