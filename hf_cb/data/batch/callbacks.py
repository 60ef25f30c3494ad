"""What OpenAI's fields ask for and stock's options cannot say. Each sees one request alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass
class Penalties:
    """A logits processor. Unlike stock's repetition penalty, it counts only the answer's tokens."""

    width: int  # of the prompt
    frequency: float
    presence: float
    bias: dict[str, float]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts = ids[0, self.width :].bincount(minlength=scores.shape[1])
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        scores[0, [*map(int, self.bias)]] += scores.new_tensor([*self.bias.values()])
        return scores


@dataclass
class StopInAnswer:
    """A stopping criterion. Stock's also meets a stop string that began in the prompt."""

    width: int
    stop: list[str]
    piece: Callable[[int], bytes]

    def __call__(self, ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        stop = [one.encode() for one in self.stop]
        newest = ids[0, self.width :][-max(map(len, stop)) :].tolist()
        text = b"".join(map(self.piece, newest))
        return ids.new_full((1,), any(one in text for one in stop)).bool()


def straddles(prompt: list[int], stop: list[str], piece: Callable[[int], bytes]) -> bool:
    """Whether the prompt ends with the start of a stop string."""
    for one in (text.encode() for text in stop):
        end = b"".join(map(piece, prompt[-len(one) :]))[-len(one) :]
        if any(one.startswith(end[start:]) for start in range(len(end) == len(one), len(end))):
            return True
    return False
