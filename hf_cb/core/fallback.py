"""The one way to say that our passes cannot give a call's answer."""

from __future__ import annotations


class Fallback(Exception):
    """A reason why only stock's code can give the right answer, and what the user can do about it.

    It never reaches the user as it is: a call goes to stock with a warning, and a request raises a
    `ValueError`. `api/fallback.py` is where it is caught.

    Args:
        reason: A clause that can follow "since".
        cure: What would keep refill, as an imperative.
        needs_batch: Stock's steps on each prompt would not do either, since the user's code could
            tell them from stock's batch.
    """

    def __init__(self, reason: str, cure: str | None = None, needs_batch: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.cure, self.needs_batch = reason, cure, needs_batch
