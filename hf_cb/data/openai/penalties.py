"""This module applies OpenAI's penalties and `logit_bias`, which stock `generate` does not have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass
class PenaltyProcessor:
    """This logits processor applies the penalties and the bias of one request.

    Unlike stock's repetition penalty, it counts only the answer's tokens.
    """

    width: int  # of the prompt
    frequency: float
    presence: float
    bias: dict[str, float]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        answers = ids[:, self.width :]
        counts = scores.new_zeros(scores.shape)
        counts.scatter_add_(1, answers, scores.new_ones(answers.shape))
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        scores[:, [*map(int, self.bias)]] += scores.new_tensor([*self.bias.values()])
        return scores
