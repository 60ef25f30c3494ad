"""The radix tree of pieces: what prompts have in common, and who still needs it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Literal

from ..core.job import Job

if TYPE_CHECKING:
    from torch import Tensor

# What a runner can share: nothing, whole prompts between their copies, or any common start.
Sharing = Literal["nothing", "prompts", "prefixes"]
Tokens = tuple[int, ...]

# A piece can cost a pass over the weights, which is about the price of this many tokens.
MIN_TOKENS_SAVED = 16
_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Piece:
    """Positions `start` to `end`, exclusive, of one job or of all that begin with its tokens."""

    parent: Piece | None
    start: int
    end: int
    filled: int  # the position up to which it is prefilled
    tokens: Tokens = ()  # its own; only a shared piece has them, and can be found
    children: list[Piece] = field(default_factory=list)  # sorted by tokens; two may begin alike
    users: int = 0  # jobs, running or waiting, that have it or one of its descendants
    wave: int = 0  # the `insert` for whose jobs it is prefilled

    wants_logits: bool = False  # a prompt ends here
    logits: Tensor | None = None  # after its last token
    state: object = None  # a model's recurrent state at `filled`
    snapshots: dict[int, object] = field(default_factory=dict)  # and at some earlier positions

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
        self.wave = 0

    def insert(
        self, jobs: list[Job], find: Callable[[Job], Piece] | None = None, keeps: bool = False
    ) -> dict[Job, Piece]:
        """Each job's last shared piece, or the root. Every piece on the way counts it as a user.

        `find` names the piece that a job goes on from. With `keeps`, every prompt is worth a piece.
        """
        self.wave += 1
        pieces = dict.fromkeys(jobs, self.root)
        below: dict[Piece, dict[Tokens, list[Job]]] = defaultdict(dict)
        for job in jobs if self.sharing != "nothing" else ():
            if job.is_keyed or (job.keys and self.sharing == "prefixes"):
                below[find(job) if find else self.root].setdefault(job.keys, []).append(job)
        for parent, users in below.items():
            pieces.update(self._branch(parent, users, keeps))
        for job, last in pieces.items():
            last.wants_logits |= last.end == job.length
            for piece in last.chain():
                piece.users += 1
        return pieces

    def release(self, last: Piece) -> list[Piece]:
        """One user leaves. Returns the pieces that nobody needs any more, the deepest first."""
        chain = last.chain()
        for piece in chain:
            piece.users -= 1
        return [piece for piece in reversed(chain) if not piece.users]

    def matches(self, prompt: Tokens) -> Iterator[tuple[Piece, int]]:
        """The pieces that the prompt runs into, each with the position at which the two part."""
        parents = [self.root]
        while parents:
            parent = parents.pop()
            for piece, length in _closest(parent.children, prompt[parent.end :]):
                yield piece, piece.start + length
                if length == len(piece.tokens):
                    parents.append(piece)

    def twins(self, piece: Piece) -> list[Piece]:
        """Its siblings with the same tokens."""
        assert piece.parent
        siblings = piece.parent.children
        first, last = (f(siblings, piece.tokens, key=_tokens) for f in (bisect_left, bisect_right))
        return [twin for twin in siblings[first:last] if twin is not piece]

    def is_reachable(self, piece: Piece) -> bool:
        while piece.parent:
            piece = piece.parent
        return piece is self.root

    def add(self, parent: Piece, tokens: Tokens) -> Piece:
        end = parent.end + len(tokens)
        piece = Piece(parent, parent.end, end, parent.end, tokens, wave=self.wave)
        self.link(piece)
        return piece

    def link(self, piece: Piece) -> None:
        assert piece.parent
        insort(piece.parent.children, piece, key=_tokens)
        self.shared[piece] = None

    def unlink(self, piece: Piece) -> None:
        assert piece.parent
        siblings = piece.parent.children
        del siblings[siblings.index(piece, bisect_left(siblings, piece.tokens, key=_tokens))]
        del self.shared[piece]

    def split(self, piece: Piece, position: int) -> Piece:
        """Returns a new piece with all before this position. The old one remains as its child."""
        assert piece.parent
        self.unlink(piece)
        head = self.add(piece.parent, piece.tokens[: position - piece.start])
        head.filled, head.users, head.wave = min(piece.filled, position), piece.users, piece.wave
        states = piece.snapshots | {piece.filled: piece.state}
        head.state = states.pop(head.filled, None)
        piece.state = states.pop(piece.filled, None)
        head.snapshots = {at: state for at, state in states.items() if at < position}
        piece.snapshots = {at: state for at, state in states.items() if at > position}
        piece.parent, piece.tokens = head, piece.tokens[len(head.tokens) :]
        piece.start, piece.filled = position, max(piece.filled, position)
        self.link(piece)
        return head

    def merge(self, head: Piece) -> Piece:
        """The reverse, for a filled piece with one child. Returns that child, which now has all."""
        (piece,) = head.children
        self.unlink(piece)
        self.unlink(head)
        if head.state is not None:
            piece.snapshots = head.snapshots | {head.end: head.state} | piece.snapshots
        piece.parent, piece.start, piece.tokens = (
            head.parent,
            head.start,
            head.tokens + piece.tokens,
        )
        self.link(piece)
        return piece

    def _branch(
        self, top: Piece, users: dict[Tokens, list[Job]], keeps: bool
    ) -> Iterator[tuple[Job, Piece]]:
        """Walk the trie of these prompts, and make a piece wherever one pays."""
        branches = [(sorted(users), top)]
        while branches:
            prompts, parent = branches.pop()
            common = prompts[0][: common_length(prompts[0], prompts[-1])]
            end = len(common)
            while self.avoids_singles and any(len(prompt) == end + 1 for prompt in prompts):
                end -= 1
            ending = users.get(common, []) if end == len(common) else []
            own = end - parent.end
            saved = own * (sum(len(users[prompt]) for prompt in prompts) - 1)
            pays = len(ending) > (0 if keeps else 1)
            pays |= self.sharing == "prefixes" and saved >= MIN_TOKENS_SAVED
            least = 2 if self.avoids_singles and parent.end else 1
            piece = self.add(parent, common[parent.end : end]) if own >= least and pays else parent
            yield from ((job, piece) for job in ending)
            by_next_token = defaultdict(list)
            for prompt in prompts:
                if len(prompt) > end:
                    by_next_token[prompt[len(common) : len(common) + 1]].append(prompt)
            inherited = piece if self.sharing == "prefixes" else parent
            branches += [(group, inherited) for group in by_next_token.values()]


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


def common_length(a: Tokens, b: Tokens) -> int:
    if b[: len(a)] == a:
        return len(a)
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, len(b))


def _closest(pieces: list[Piece], tokens: Tokens) -> Iterator[tuple[Piece, int]]:
    """Among them are all that the tokens begin with, and one that has the most in common."""
    index = bisect_right(pieces, tokens, key=_tokens)
    if index < len(pieces) and (length := common_length(pieces[index].tokens, tokens)):
        yield pieces[index], length
    while index and (length := common_length(pieces[index - 1].tokens, tokens)):
        yield pieces[index - 1], length
        index = bisect_right(pieces, tokens[:length], hi=index - 1, key=_tokens)
