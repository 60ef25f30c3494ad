"""Top-k and top-p, for the cases in which stock's own would cost a batch for each row, or a long sort."""

from __future__ import annotations

import torch

MAX_TOP_K = 1024  # above this, top-p gains little by sorting only what top-k has left


def top_k(scores: torch.Tensor, counts: torch.Tensor, most: int) -> torch.Tensor:
    """Ban what lies below each row's best `counts`, which is a column. A count of 0 bans nothing."""
    best = scores.topk(min(max(most, 1), scores.shape[1])).values
    lowest = best.gather(1, (counts - 1).clamp(0, best.shape[1] - 1))
    return scores.masked_fill(scores < lowest.masked_fill(counts == 0, -torch.inf), -torch.inf)


def top_p_after_top_k(scores: torch.Tensor, p: float | torch.Tensor, most: int) -> torch.Tensor:
    """Ban the least likely tokens that add up to `1 - p`, in rows that have had a top-k of at most `most`.

    Top-k keeps all tokens that tie with its last, so a row may have more than `most` left. Among
    equal scores, where stock's sort takes any order, the lower tokens are banned first.
    """
    tokens = scores.topk(min(most, scores.shape[1])).indices.sort().values
    values, order = scores.gather(1, tokens).sort(stable=True)
    tokens, lowest = tokens.gather(1, order), values[:, :1]
    weights, is_tied = (values - values[:, -1:]).exp(), scores == lowest
    up_to_tie = is_tied.cumsum(1, dtype=scores.dtype).mul_(weights[:, :1])
    up_to_token = weights.masked_fill(values == lowest, 0).cumsum(1) + up_to_tie[:, -1:]
    limit = (1 - p) * up_to_token[:, -1:]
    is_banned = is_tied.logical_and_(up_to_tie <= limit)
    is_banned.scatter_(1, tokens, is_banned.gather(1, tokens) | (up_to_token <= limit))
    return scores.masked_fill(is_banned, -torch.inf)
