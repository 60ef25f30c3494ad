"""Finds what prompts have in common, and the order in which to run them. Plain integers, no tensors."""

from __future__ import annotations

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..core.job import Job

# A prefix costs a pass over the weights, which is about the price of this many tokens.
MIN_TOKENS_SAVED = 16
# Finding a prefix where it lies, in every layer of every step, is about the price of reading this many tokens.
MIN_TOKENS_SAVED_IN_PLACE = 128


@dataclass(frozen=True)
class Sharing:
    """What a runner can share."""

    prompts: bool = False  # a whole prompt, between its copies
    prefixes: bool = False  # the start of a prompt
    in_place_from: int | None = None  # a prefix is stored once if it has this many users...
    in_place_tokens: int = 1  # ...and this many tokens; otherwise each row gets a copy


@dataclass(eq=False)
class Prefix:
    """Tokens that several jobs start with. It lives, with its cache, as long as one of them refers to it."""

    tokens: tuple[int, ...]
    parent: Prefix | None
    in_place: bool
    cache: Any = None  # the runner's, once prefilled
    logits: Any = None

    @property
    def start(self) -> int:
        return self.parent.end if self.parent else 0

    @property
    def end(self) -> int:
        return len(self.tokens)

    def __post_init__(self) -> None:
        inherited: int = self.parent.end_in_place if self.parent else 0
        self.end_in_place: int = self.end if self.in_place else inherited

    def chain(self) -> list[Prefix]:
        """Its ancestors and itself, shortest first."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain[::-1]


class PrefixTree:
    def __init__(self, sharing: Sharing) -> None:
        self.sharing = sharing
        self.live: weakref.WeakValueDictionary[tuple[int, ...], Prefix] = weakref.WeakValueDictionary()

    def arrange(self, jobs: list[Job]) -> list[Job]:
        """Give each job its prefix, and sort: longest prompt first, then largest budget.

        Jobs with a common prefix stay together, at the place of their longest, so that few prefixes are held at once.
        """
        if self.sharing.prompts:
            self._assign([job for job in jobs if job.embeds is None])
        jobs = sorted(jobs, key=lambda job: (-job.width, -job.budget))
        first_user: dict[Prefix, int] = {}
        paths = {
            job: [*(first_user.setdefault(prefix, rank) for prefix in (job.prefix.chain() if job.prefix else ())), rank]
            for rank, job in enumerate(jobs)
        }
        return sorted(jobs, key=paths.__getitem__)

    def _assign(self, jobs: list[Job]) -> None:
        """Walk the radix tree of the prompts. Live prefixes join in, so that later arrivals find them."""
        live = dict(self.live)
        users: dict[tuple[int, ...], list[Job]] = {tokens: [] for tokens in live}
        for job in jobs:
            users.setdefault(job.prompt, []).append(job)
        branches: list[tuple[list[tuple[int, ...]], Prefix | None]] = [(sorted(users), None)] if jobs else []
        while branches:
            prompts, prefix = branches.pop()
            common = prompts[0][: _common_length(prompts[0], prompts[-1])]
            count = sum(len(users[prompt]) for prompt in prompts)
            prefix = live.get(common) or self._split(common, prefix, count, len(users.get(common, ())))
            for job in users.get(common, ()):
                job.prefix = prefix
            by_next_token = defaultdict(list)
            for prompt in prompts:
                if len(prompt) > len(common):
                    by_next_token[prompt[len(common)]].append(prompt)
            inherited = prefix if self.sharing.prefixes else None
            branches += [(group, inherited) for group in by_next_token.values()]

    def _split(self, tokens: tuple[int, ...], parent: Prefix | None, users: int, copies: int) -> Prefix | None:
        """A new prefix if it pays, or else `parent`."""
        own = len(tokens) - (parent.end if parent else 0)
        saved, sharing = own * (users - 1), self.sharing
        if copies < 2 and not (sharing.prefixes and saved >= MIN_TOKENS_SAVED):
            return parent
        may_stay = sharing.in_place_from is not None and users >= sharing.in_place_from
        pays = own >= sharing.in_place_tokens and saved >= MIN_TOKENS_SAVED_IN_PLACE
        prefix = self.live[tokens] = Prefix(tokens, parent, in_place=may_stay and pays)
        return prefix


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if a is b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
