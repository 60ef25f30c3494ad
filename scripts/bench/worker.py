"""The process in which one PyTorch contender runs."""

from __future__ import annotations

from typing import Any

import torch

import hf_cb

from .contenders import caller
from .models import load_model, load_tokenizer
from .timing import Outcome, serve


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class Contender:
    def __init__(self, task: dict[str, Any]) -> None:
        self.task = task
        self.model = load_model(task["model"], task["dtype"], task["device"])
        tokenizer = load_tokenizer(task["model"])
        self.call = caller(
            task["contender"], self.model, tokenizer, task["batch_size"], task["setup"]
        )

    def before(self) -> None:
        if self.task["work"]["replies"] and self.task["contender"] == "hf-cb":
            # That frees the recorded pass too, which a call that keeps nothing then makes again.
            hf_cb.release(self.model)
            self.run(self.task["warm_up"] | {"replies": []})
        torch.manual_seed(self.task["seed"])
        synchronize(self.model.device)
        if self.model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.model.device)

    def run(self, work: dict[str, Any]) -> Outcome:
        tokens, details = self.call(work)
        synchronize(self.model.device)
        if self.model.device.type == "cuda":
            details["peak_memory_bytes"] = torch.cuda.max_memory_allocated(self.model.device)
        return tokens, details


if __name__ == "__main__":
    serve(Contender)
