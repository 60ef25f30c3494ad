"""A job's processes: one, or those of `accelerate launch` or `torchrun`."""

from __future__ import annotations

import os
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from ..core.checks import require
from .model import first_line

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
# What launchers set. Without any, there is no need of accelerate, nor yet of torch.
_SIGNS = """LOCAL_RANK WORLD_SIZE PMI_SIZE OMPI_COMM_WORLD_SIZE MV2_COMM_WORLD_SIZE
    ACCELERATE_TORCH_DEVICE ACCELERATE_USE_CPU""".split()


class JobProcesses:
    """This process's place among the job's processes, and their exchange of values."""

    def __init__(self) -> None:
        self.count, self.index, self.local_index = 1, 0, 0
        self._state: Any = None
        if "accelerate" in sys.modules or any(name in os.environ for name in _SIGNS):
            require("accelerate", "datasets", "a job under a launcher")
            import torch
            from accelerate import PartialState
            from accelerate.utils import parse_flag_from_env

            on_cpu = (
                parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
            )
            # A process that is done waits for the slowest, which may be hours behind.
            self._state = state = PartialState(cpu=on_cpu, timeout=timedelta(days=7))
            self.count, self.index = state.num_processes, state.process_index
            self.local_index = state.local_process_index

    def device(self, name: torch.device | str | None) -> torch.device:
        """Return the named device, or else this process's own."""
        if name is None:
            return self._state.device if self._state else default_device()
        if self.count > 1:
            raise ValueError("the launcher gives each process its device; drop --device")
        import torch

        try:
            return torch.empty(0, device=name).device
        except Exception as error:  # its type depends on the device and on the build of torch
            raise ValueError(f"cannot use the device {name!r}: {first_line(error)}") from error

    def gather(self, value: T) -> list[T]:
        """Wait until every process has given its value, and return them all."""
        if self.count == 1:
            return [value]
        from accelerate.utils import gather_object

        return list(gather_object([value]))


def default_device() -> torch.device:
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
