"""The radix tree of what prompts have in common, and of the jobs that still need it.

Where each prompt is the start of the next, a chain has a piece for every job. So nothing that is done
for each job may walk its whole chain.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING

from ..core.job import Job

if TYPE_CHECKING:
    from torch import Tensor


class Sharing(Enum):
    """What a runner can prefill once for several jobs."""

    NOTHING = auto()
    PROMPTS = auto()  # only whole ones, between their copies
    PREFIXES = auto()  # any common start


Tokens = tuple[int, ...]

# A piece can cost a pass over the weights, which is about the price of this many tokens.
MIN_TOKENS_SAVED = 16
_tokens, _end = attrgetter("tokens"), attrgetter("end")


@dataclass(eq=False, slots=True)
class Piece:
    """A node of the radix tree: positions `start` to `end`, exclusive, of all jobs that begin with its tokens."""

    parent: Piece | None
    start: int
    end: int
    filled: int  # the position up to which it is prefilled, which begins once its parent is whole
    tokens: Tokens = ()  # its own; only a shared piece has them, and can be found
    children: list[Piece] = field(default_factory=list)  # sorted by tokens; two may begin alike
    users: int = 0  # jobs, running or waiting, whose last piece it is; and children that have users
    arrival: int = 0  # the `insert` for whose jobs it is prefilled; never before its parent's
    root: Piece | None = None  # of the tree that it is in, or was

    wants_logits: bool = False  # a prompt ends here
    logits: Tensor | None = None  # after its last token
    state: object = None  # a model's recurrent state at `filled`
    snapshots: dict[int, object] = field(default_factory=dict)  # and at some earlier positions

    @property
    def is_whole(self) -> bool:
        """Whether it is prefilled to its end, and so are its ancestors."""
        return self.filled == self.end

    def chain(self, known: Sequence[Piece] = ()) -> list[Piece]:
        """List its ancestors and itself, in order of position, without the root.

        `known` is another such chain. What the two have in common is copied from it, which is quicker.
        """
        rest, piece = list[Piece](), self
        while piece.parent:
            index = bisect_left(known, piece.end, key=_end)
            if index < len(known) and known[index] is piece:
                return [*known[: index + 1], *reversed(rest)]
            rest.append(piece)
            piece = piece.parent
        return rest[::-1]


def with_ancestors(lasts: Iterable[Piece]) -> Iterator[Piece]:
    """Yield these pieces and their ancestors, each once, without the root."""
    seen = set()
    for piece in lasts:
        while piece.parent and piece not in seen:
            seen.add(piece)
            yield piece
            piece = piece.parent


class Tree:
    """The shared pieces. The path from the root to a piece spells the start of a prompt."""

    def __init__(self, sharing: Sharing, avoids_singles: bool = False) -> None:
        self.sharing = sharing
        self.avoids_singles = avoids_singles  # what follows a piece is then never one token
        self.root = Piece(None, 0, 0, 0)
        self.shared: dict[Piece, None] = {}  # an ordered set
        self.arrival = 0

    def insert(
        self, jobs: list[Job], find: Callable[[Job], Piece] | None = None, keeps: bool = False
    ) -> dict[Job, Piece]:
        """Add the jobs' prompts, and return each job's last shared piece, or the root, which counts it as a user.

        `find` names the piece that a job goes on from. With `keeps`, every prompt is worth a piece.
        """
        self.arrival += 1
        pieces = dict.fromkeys(jobs, self.root)
        below: dict[Piece, dict[Tokens, list[Job]]] = defaultdict(dict)
        for job in jobs if self.sharing is not Sharing.NOTHING else ():
            if job.prompt.is_keyed or (job.prompt.keys and self.sharing is Sharing.PREFIXES):
                below[find(job) if find else self.root].setdefault(job.prompt.keys, []).append(job)
        for parent, users in below.items():
            pieces.update(self._branch(parent, users, keeps))
        for job, piece in pieces.items():
            piece.wants_logits |= piece.end == job.length
            while piece.parent:
                piece.users += 1
                if piece.users > 1:
                    break
                piece = piece.parent
        return pieces

    def release(self, last: Piece) -> list[Piece]:
        """Let one user of a chain go. Return the pieces that nobody needs any more, the deepest first."""
        unused, piece = [], last
        while piece.parent:
            piece.users -= 1
            if piece.users:
                break
            unused.append(piece)
            piece = piece.parent
        return unused

    def matches(self, prompt: Tokens) -> Iterator[tuple[Piece, int]]:
        """Yield the pieces that the prompt runs into, each with the position at which the two part."""
        parents = [self.root]
        while parents:
            parent = parents.pop()
            while len(only := parent.children) == 1:  # a chain needs no search
                if prompt[parent.end : only[0].end] != only[0].tokens:
                    break
                yield (parent := only[0]), parent.end
            for piece, length in _closest(parent.children, prompt[parent.end :]):
                yield piece, piece.start + length
                if length == len(piece.tokens):
                    parents.append(piece)

    def twins(self, piece: Piece) -> list[Piece]:
        """List a piece's siblings with the same tokens."""
        assert piece.parent
        siblings = piece.parent.children
        first, last = (f(siblings, piece.tokens, key=_tokens) for f in (bisect_left, bisect_right))
        return [twin for twin in siblings[first:last] if twin is not piece]

    def is_reachable(self, piece: Piece) -> bool:
        """Tell whether new prompts can find a piece, which they cannot once the model has changed."""
        return (piece.root or piece) is self.root

    def add(self, parent: Piece, tokens: Tokens) -> Piece:
        end = parent.end + len(tokens)
        piece = Piece(parent, parent.end, end, parent.end, tokens, arrival=self.arrival)
        self.link(piece)
        return piece

    def link(self, piece: Piece) -> None:
        assert piece.parent
        insort(piece.parent.children, piece, key=_tokens)
        piece.root, self.shared[piece] = piece.parent.root or piece.parent, None

    def unlink(self, piece: Piece) -> None:
        assert piece.parent
        siblings = piece.parent.children
        del siblings[siblings.index(piece, bisect_left(siblings, piece.tokens, key=_tokens))]
        del self.shared[piece]

    def split(self, piece: Piece, position: int) -> Piece:
        """Make a new piece of all before this position, and return it. The old one remains as its child."""
        assert piece.parent
        self.unlink(piece)
        head = self.add(piece.parent, piece.tokens[: position - piece.start])
        head.filled, head.arrival = min(piece.filled, position), piece.arrival
        head.users = min(piece.users, 1)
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
        """Join a filled piece with its only child. Return that child, which now has the tokens of both."""
        (piece,) = head.children
        self.unlink(piece)
        self.unlink(head)
        if head.state is not None:
            piece.snapshots = head.snapshots | {head.end: head.state} | piece.snapshots
        piece.parent, piece.start = head.parent, head.start
        piece.tokens = head.tokens + piece.tokens
        self.link(piece)
        return piece

    def _branch(
        self, top: Piece, users: dict[Tokens, list[Job]], keeps: bool
    ) -> Iterator[tuple[Job, Piece]]:
        """Walk the trie of these prompts, and make a piece wherever one pays."""
        prompts = sorted(users)
        before = [0, *accumulate(len(users[prompt]) for prompt in prompts)]  # jobs, for each prompt
        branches = [(range(len(prompts)), top)]
        while branches:
            some, parent = branches.pop()
            first = prompts[some[0]]
            common = end = common_length(first, prompts[some[-1]])
            groups = _by_token_at(common, prompts, some)
            shortest = {len(prompts[group[0]]) for group in groups}
            while self.avoids_singles and end + 1 in shortest:
                end -= 1
            ending = users[first] if end == len(first) else []
            own = end - parent.end
            saved = own * (before[some.stop] - before[some.start] - 1)
            pays = len(ending) > (0 if keeps else 1)
            pays |= self.sharing is Sharing.PREFIXES and saved >= MIN_TOKENS_SAVED
            least = 2 if self.avoids_singles and parent.end else 1
            piece = self.add(parent, first[parent.end : end]) if own >= least and pays else parent
            yield from ((job, piece) for job in ending)
            inherited = piece if self.sharing is Sharing.PREFIXES else parent
            branches += [(group, inherited) for group in groups[bool(ending) :]]


def _by_token_at(position: int, prompts: list[Tokens], some: range) -> list[range]:
    """Group sorted prompts that agree before this position. One that ends there comes first, alone."""
    token, groups, start = itemgetter(slice(position, position + 1)), [], some.start
    while start < some.stop:
        stop = bisect_right(prompts, token(prompts[start]), start, some.stop, key=token)
        groups.append(range(start, stop))
        start = stop
    return groups


def in_running_order(pieces: dict[Job, Piece]) -> list[Job]:
    """Sort jobs by longest prompt, and then by largest budget.

    The users of a piece stay together, at the place of their longest, so few are held at once.
    """
    below: dict[Piece | None, list[Piece | Job]] = {None: []}  # None stands for the root
    for job in sorted(pieces, key=lambda job: (-job.prompt.width, -job.options.budget)):
        member: Piece | Job = job
        piece = pieces[job]
        while piece.parent and piece not in below:
            below[piece] = [member]
            member, piece = piece, piece.parent
        below[piece if piece.parent else None].append(member)
    order, stack = [], below[None][::-1]
    while stack:
        if isinstance(member := stack.pop(), Piece):
            stack += reversed(below[member])
        else:
            order.append(member)
    return order


def common_length(a: Tokens, b: Tokens) -> int:
    """Count the tokens with which both begin."""
    if b[: len(a)] == a:
        return len(a)
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, len(b))


def _closest(pieces: list[Piece], tokens: Tokens) -> Iterator[tuple[Piece, int]]:
    """Yield, with their common lengths, all pieces that the tokens begin with, and one that has most in common."""
    index = bisect_right(pieces, tokens, key=_tokens)
    if index < len(pieces) and (length := common_length(pieces[index].tokens, tokens)):
        yield pieces[index], length
    while index and (length := common_length(pieces[index - 1].tokens, tokens)):
        yield pieces[index - 1], length
        index = bisect_right(pieces, tokens[:length], hi=index - 1, key=_tokens)
