"""The records that go into the request interface, and come out of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch

FinishReason = Literal["eos", "stop", "length", "time", "cancelled", "error"]
Chat = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Encoded:
    """A prompt that needs no more tokenising. A `Request` may hold one."""

    inputs: Any  # token ids, or a tokenizer's or a processor's output for one row
    chat_encoder: Any = None  # whose chat template has written it, if it was a chat
    is_plain_text: bool = False

    @property
    def nbytes(self) -> int:
        """The size of its tensors, such as an image's pixels."""
        values = self.inputs.values() if isinstance(self.inputs, Mapping) else ()
        return sum(getattr(value, "nbytes", 0) for value in values)

    @property
    def ids(self) -> list[int]:
        """The token ids, if there is no padding."""
        ids = self.inputs["input_ids"] if isinstance(self.inputs, Mapping) else self.inputs
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        return list(ids[0] if ids and isinstance(ids[0], list) else ids)


class Request:
    """One prompt, and the options in which it differs from the generator's defaults.

    The prompt is a string, a list of chat messages, token ids without padding, or a tokenizer's
    output for one row. The options are those of `generate`, and those for chats, constraints
    and penalties that docs/chats.md lists.
    `id` names its completion. Without one, requests are numbered from 0 in order of arrival.
    """

    def __init__(
        self,
        prompt_ids: str | Chat | Iterable[int] | torch.Tensor | Mapping[str, Any] | Encoded,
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
    """The answer to a request. `tokens` are the new ones, EOS included; `error` says why it failed."""

    id: Hashable
    tokens: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    error: str | None = None
    # Without special tokens; None without a tokenizer. `==` goes by the tokens alone.
    text: str | None = field(default=None, compare=False)
    top_tokens: list[list[int]] | None = None  # with `top_logprobs`, a list for each token
    top_logprobs: list[list[float]] | None = None
    # For each token, how many changes of the model the generator had seen by then.
    weight_versions: list[int] = field(default_factory=list, compare=False)
    # With `capture`: a `[positions, width]` tensor on the CPU for each of those modules.
    activations: dict[str, torch.Tensor] | None = field(default=None, compare=False)
    # The answer to a chat, with its reasoning and tool calls, if those can be told apart.
    message: dict[str, Any] | None = field(default=None, compare=False)
    # The prompt's ids, as the model got them. With an encoder, they are the encoder's.
    prompt_tokens: list[int] = field(default_factory=list, compare=False, repr=False)


@dataclass(frozen=True)
class Score:
    """The likelihood of a continuation. Each list has one entry for each of its tokens."""

    tokens: list[int]
    logprobs: list[float]
    is_greedy: list[bool]
    top_tokens: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    activations: dict[str, torch.Tensor] | None = field(default=None, compare=False)
    ranks: list[int] | None = field(default=None, compare=False)  # with `top_logprobs`; 1 is best


@dataclass(frozen=True)
class Update:
    """What one step did for one request. `token` is None if it ended without one."""

    id: Hashable
    token: int | None
    completion: Completion | None
    # What it adds to the completion's text. That is "" while the next tokens may still change it.
    text: str | None = field(default=None, compare=False)


def without_id(error: object, id: object) -> str:
    """Reword a request's error for someone who never saw its id."""
    return str(error).replace(f"request {id!r}", "the prompt")
