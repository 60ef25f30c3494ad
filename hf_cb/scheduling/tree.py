"""The radix tree of pieces: what prompts have in common, and who still needs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ..core.job import Job

if TYPE_CHECKING:
    from torch import Tensor

# What a runner can share: nothing, whole prompts between their copies, or any common start.
Sharing = Literal["nothing", "prompts", "prefixes"]
Tokens = tuple[int, ...]

# A piece can cost a pass over the weights, which is about the price of this many tokens.
MIN_TOKENS_SAVED = 16


@dataclass(eq=False, slots=True)
class Piece:
    """Positions `start` to `end`, exclusive, of one job or of all that begin with its tokens."""

    parent: Piece | None
    start: int
    end: int
    filled: int  # the position up to which it is prefilled
    tokens: Tokens = ()  # its own; only a shared piece has them, and can be found
    children: dict[int, dict[Piece, None]] = field(default_factory=dict)  # by their first token
    users: int = 0  # jobs, running or waiting, that have it or one of its descendants

    wants_logits: bool = False  # a prompt ends here
    logits: Tensor | None = None  # after its last token
    state: object = None  # a model's recurrent state at `filled`

    def chain(self) -> list[Piece]:
        """Its ancestors and itself, in order of position, without the root."""
        chain, piece = [], self
        while piece.parent:
            chain.append(piece)
            piece = piece.parent
        return chain[::-1]


class Tree:
    def __init__(self, sharing: Sharing, avoids_singles: bool = False) -> None:
        self.sharing = sharing
        self.avoids_singles = avoids_singles  # what follows a piece is then never one token
        self.root = Piece(None, 0, 0, 0)
        self.shared: dict[Piece, None] = {}  # an ordered set

    def insert(self, jobs: list[Job]) -> dict[Job, Piece]:
        """Each job's last shared piece, or the root. Every piece on the way counts it as a user."""
        pieces = dict.fromkeys(jobs, self.root)
        below: dict[Piece, dict[Tokens, list[Job]]] = defaultdict(dict)
        for job in jobs if self.sharing != "nothing" else ():
            if job.embeds is None:
                below[self._find(job)].setdefault(job.prompt, []).append(job)
        for parent, users in below.items():
            pieces.update(self._branch(parent, users))
        for job, last in pieces.items():
            last.wants_logits |= last.end == job.length
            for piece in last.chain():
                piece.users += 1
        return pieces

    def release(self, last: Piece) -> list[Piece]:
        """One user leaves. Returns the pieces that nobody needs any more."""
        unused = []
        for piece in last.chain():
            piece.users -= 1
            if not piece.users:
                assert piece.parent
                siblings = piece.parent.children[piece.tokens[0]]
                del siblings[piece]
                if not siblings:
                    del piece.parent.children[piece.tokens[0]]
                del self.shared[piece]
                unused.append(piece)
        return unused

    def _find(self, job: Job) -> Piece:
        """The deepest existing piece that the job can go on from."""
        prompt = job.prompt

        def fits(piece: Piece) -> bool:
            if piece.end < len(prompt) and self.sharing != "prefixes":
                return False
            if self.avoids_singles and piece.end == len(prompt) - 1:
                return False
            if piece.end == job.length == piece.filled and piece.logits is None:
                return False
            return prompt[piece.start : piece.end] == piece.tokens

        piece = self.root
        while piece.end < len(prompt):
            child = next(filter(fits, piece.children.get(prompt[piece.end], ())), None)
            if child is None:
                break
            piece = child
        return piece

    def _branch(self, top: Piece, users: dict[Tokens, list[Job]]) -> Iterator[tuple[Job, Piece]]:
        """Walk the trie of these prompts, and make a piece wherever one pays."""
        branches = [(sorted(users), top)]
        while branches:
            prompts, parent = branches.pop()
            common = prompts[0][: _common_length(prompts[0], prompts[-1])]
            end = len(common)
            while self.avoids_singles and any(len(prompt) == end + 1 for prompt in prompts):
                end -= 1
            ending = users.get(common, []) if end == len(common) else []
            own = end - parent.end
            saved = own * (sum(len(users[prompt]) for prompt in prompts) - 1)
            pays = len(ending) > 1 or (self.sharing == "prefixes" and saved >= MIN_TOKENS_SAVED)
            least = 2 if self.avoids_singles and parent.end else 1
            piece = self._add(parent, common[:end]) if own >= least and pays else parent
            yield from ((job, piece) for job in ending)
            by_next_token = defaultdict(list)
            for prompt in prompts:
                if len(prompt) > end:
                    by_next_token[prompt[len(common) : len(common) + 1]].append(prompt)
            inherited = piece if self.sharing == "prefixes" else parent
            branches += [(group, inherited) for group in by_next_token.values()]

    def _add(self, parent: Piece, tokens: Tokens) -> Piece:
        piece = Piece(parent, parent.end, len(tokens), parent.end, tokens[parent.end :])
        parent.children.setdefault(piece.tokens[0], {})[piece] = None
        self.shared[piece] = None
        return piece


def in_running_order(pieces: dict[Job, Piece]) -> list[Job]:
    """Longest prompt first, then largest budget.

    The users of a piece stay together, at the place of their longest, so few are held at once.
    """
    jobs = sorted(pieces, key=lambda job: (-job.width, -job.budget))
    first_user: dict[Piece, int] = {}
    paths = {
        job: [*(first_user.setdefault(piece, rank) for piece in pieces[job].chain()), rank]
        for rank, job in enumerate(jobs)
    }
    return sorted(jobs, key=paths.__getitem__)


def _common_length(a: Tokens, b: Tokens) -> int:
    if a is b:
        return len(a)
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
