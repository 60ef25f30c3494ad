"""The back-off of a run that has run out of memory."""

from __future__ import annotations

import sys
from dataclasses import replace

from .plan import StepBudget

MIN_TOKENS = 8  # of a step's prefill
MAX_PATIENCE = 64


class Throttle:
    """Limits on a step's rows and prompt tokens, which fall after each failure and rise after good steps."""

    def __init__(self) -> None:
        self.rows = self.tokens = sys.maxsize
        self.is_frugal = False
        self.failures = 0  # in a row
        self._rows_to_drop = 1
        self._patience = 1  # good steps before it eases; doubles whenever that was too soon
        self._calm = 0

    def applied_to(self, budget: StepBudget) -> StepBudget:
        rows = budget.rows if budget.lockstep else min(budget.rows, self.rows)
        tokens = min(budget.tokens, self.tokens)
        return replace(budget, rows=rows, tokens=tokens, frugal=self.is_frugal)

    def tighten(self, rows: int, tokens: int) -> bool:
        """Lower the limits after a step of so many rows and prompt tokens has failed. Return False if none can fall.

        The first failure costs no row: giving back what was allocated ahead may be enough.
        """
        self.failures += 1
        self.is_frugal, self._calm = True, 0
        tokens = min(tokens, self.tokens)
        if tokens > MIN_TOKENS:
            self.tokens = max(tokens // 2, MIN_TOKENS)
        if self.failures == 1:
            self.rows, self._rows_to_drop = rows, 1
            self._patience = min(2 * self._patience, MAX_PATIENCE)
            return True
        self.rows = max(rows - self._rows_to_drop, rows // 2, 1)
        self._rows_to_drop *= 2
        return tokens > MIN_TOKENS or rows > 1

    def ease(self) -> None:
        """Count a good step, and raise the limits after enough of them."""
        self.failures = 0
        self._calm += 1
        if self._calm >= self._patience:
            self.is_frugal, self._calm = False, 0
            self.rows = min(self.rows + max(self.rows // 4, 1), sys.maxsize)
            self.tokens = min(2 * self.tokens, sys.maxsize)
