"""What goes into the request interface, and what comes out."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

FinishReason = Literal["eos", "stop", "length", "time", "cancelled", "error"]


class Request:
    """One prompt, without padding, and the `generate` options in which it differs from the generator's defaults.

    `id` names its completion. Without one, requests are numbered from 0 in order of arrival.
    """

    def __init__(
        self,
        prompt_ids: Iterable[int] | torch.Tensor,
        *,
        id: Hashable | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(id, Hashable):
            raise ValueError(
                f"a request's `id` must be hashable, like an int or a string, not {id!r}"
            )
        self.prompt_ids = prompt_ids
        self.id = id
        self.options = options

    def __repr__(self) -> str:
        return f"Request({self.prompt_ids!r}, id={self.id!r}, **{self.options!r})"


@dataclass(frozen=True)
class Completion:
    """An ended request. `tokens` are the new ones, EOS included; `error` says why, if the reason is "error"."""

    id: Hashable
    tokens: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    error: str | None = None


@dataclass(frozen=True)
class Update:
    """What one step did for one request. `token` is None if the request ended without a new one."""

    id: Hashable
    token: int | None
    completion: Completion | None
