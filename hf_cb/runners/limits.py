"""What a model and its device can hold: vocabulary, positions and rows."""

from __future__ import annotations

import warnings
from functools import cached_property

import torch

from ..cache.memory import free_bytes
from ..core.job import Job
from ..model.host import Host
from .probe import Choice

# More rows than this gain nothing: by then matrix products run at their peak rate.
MAX_ROWS = {"cpu": 64, "other": 512}
# The budget that we plan memory for. If answers turn out longer and memory runs short, the batch shrinks.
PLANNED_BUDGET = 512


class Limits:
    def __init__(self, host: Host, choice: Choice) -> None:
        self.host = host
        self.choice = choice
        self.free = free_bytes(host.device)
        self.most_rows = MAX_ROWS.get(host.device.type, MAX_ROWS["other"])
        table = getattr(host.model.get_input_embeddings(), "num_embeddings", None)
        self.vocabulary: int = table or host.text_config.vocab_size

    def check(self, job: Job, name: str) -> None:
        """Raise if the job, which errors call `name`, cannot run."""
        if not job.width:
            raise ValueError(f"{name} is empty; a prompt needs at least one token")
        if job.embeds is None and not 0 <= min(job.prompt) <= max(job.prompt) < self.vocabulary:
            token = next(token for token in job.prompt if not 0 <= token < self.vocabulary)
            raise ValueError(f"{name} has token id {token}; the model's vocabulary is 0 to {self.vocabulary - 1}")
        if job.width * self.choice.bytes_per_token > self.free:
            raise ValueError(
                f"{name} does not fit in memory: its {job.width} tokens need a cache of "
                f"{job.width * self.choice.bytes_per_token >> 20} MiB, and {self.free >> 20} MiB are free"
            )
        surely_needed = job.width if job.rules.can_end_early else job.width + job.budget - 1
        if self.positions is not None and surely_needed > self.positions:
            raise ValueError(
                f"{name} has {job.width} tokens and a budget of {job.budget}, but the model has only "
                f"{self.positions} positions; shorten the prompt or lower max_new_tokens"
            )

    def is_at_last_position(self, job: Job) -> bool:
        """Stock would crash on the next step. We keep the tokens, and say so."""
        if self.positions is None or job.length <= self.positions:
            return False
        warnings.warn(f"row {job.id} was cut short: the model has only {self.positions} positions", stacklevel=2)
        return True

    @cached_property
    def positions(self) -> int | None:
        """The hard limit of a model that looks positions up in a table. Rotary and recurrent models have none."""
        config, model = self.host.text_config, self.host.model
        if hasattr(model.base_model, "build_mpt_alibi_tensor"):  # a table too, but built anew in each pass
            return int(config.max_seq_len)
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        if not isinstance(limit, int) or getattr(config, "rope_parameters", None):
            return None
        words = model.get_input_embeddings()
        sizes = [m.num_embeddings for m in self.host.modules if isinstance(m, torch.nn.Embedding) and m is not words]
        sizes += [len(buffer) for buffer in model.buffers() if buffer.ndim == 2]
        return limit if any(0 <= size - limit <= 2 for size in sizes) else None  # some tables skip two entries

    def rows_for(self, jobs: list[Job]) -> int:
        """The automatic `max_batch_size`."""
        columns = max(job.width + min(job.budget, PLANNED_BUDGET) for job in jobs)
        sampling = 6 * 4 * self.choice.vocabulary  # a few float32 copies of the logits
        per_row = columns * self.choice.bytes_per_token + 2 * self.choice.bytes_per_row + sampling
        return max(1, min(int(0.7 * self.free / per_row), self.most_rows))
