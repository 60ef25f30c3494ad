"""The process in which one PyTorch contender runs."""

from __future__ import annotations

from typing import Any

import torch

from .contenders import CONTENDERS, Outcome
from .models import load_model, load_tokenizer
from .timing import serve
from .workloads import Workload


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class Contender:
    def __init__(self, task: dict[str, Any]) -> None:
        self.task = task
        self.model = load_model(task["model"], task["dtype"], task["device"])
        self.tokenizer = load_tokenizer(task["model"])

    def before(self) -> None:
        torch.manual_seed(self.task["seed"])
        synchronize(self.model.device)
        if self.model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.model.device)

    def run(self, work: dict[str, Any]) -> Outcome:
        contender = CONTENDERS[self.task["contender"]]
        tokens, details = contender(
            self.model, self.tokenizer, Workload(**work), self.task["batch_size"]
        )
        synchronize(self.model.device)
        if self.model.device.type == "cuda":
            details["peak_memory_bytes"] = torch.cuda.max_memory_allocated(self.model.device)
        return tokens, details


if __name__ == "__main__":
    serve(Contender)
