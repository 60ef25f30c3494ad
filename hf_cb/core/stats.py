"""The figures that a run reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Stats:
    """The figures of one run. docs/reference.md defines each field."""

    peak_cache_length: int = 0
    cache_capacity: int = 0
    cache_memory_bytes: int = 0
    trim_count: int = 0
    trim_bytes_moved: int = 0
    trim_seconds: float = 0.0
    decode_steps: int = 0
    prefill_tokens: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    tokens_per_second: float = 0.0
    seconds: float = 0.0
    peak_batch_size: int = 0
    out_of_memory_count: int = 0
    runner: str = ""
    accelerators: tuple[str, ...] = ()
    fallback_reason: str | None = None
    reused_tokens: int = 0
    replayed_steps: int = 0
    live_reason: str | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def count_step(self, live_reason: str | None) -> None:
        """Add a decode step, which was replayed unless there is a reason why it ran live."""
        self.decode_steps += 1
        self.replayed_steps += live_reason is None
        self.live_reason = live_reason or self.live_reason

    def add_time(self, seconds: float) -> None:
        self.seconds += seconds
        self.tokens_per_second = self.generated_tokens / self.seconds if self.seconds else 0.0
