"""The prefix cache's policy: which pieces outlive their jobs, in what shape, and for how long."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from ..core.job import Job
from . import sizing
from .layout import Layout
from .plan import Keeping, Placement, Segment, Traits
from .tree import Piece, Tree, with_ancestors

KEPT_SHARE = 0.25  # of the cache's memory, for the kept pieces
RESTING_SHARE = 0.4  # and for the pools around them, while no job is there

# Recurrent state is saved every so many tokens of an answer, and as far before a prompt's end,
# where a chat template may drop what only opened the answer. A large state is saved less often.
STRIDE = 32
SNAPSHOT_BYTES_PER_TOKEN = 1 << 16


class KeptPrefixes:
    """The pieces that no job uses any more, in LRU order. Each is filled, and so are its ancestors."""

    def __init__(self, tree: Tree, layout: Layout) -> None:
        self.tree, self.layout = tree, layout
        # With their bytes. Least recently used first, and so each before its parent.
        self.pieces: dict[Piece, int] = {}
        self._tokens_open = self._most_tokens_open = 0

    def nbytes(self) -> int:
        return sum(self.pieces.values())

    def expect(self, jobs: list[Job], sign: int = 1) -> None:
        """Count the tokens of jobs that come, or with a `sign` of -1 go. Their peak bounds what is kept."""
        self._tokens_open += sign * sum(job.prompt.width + job.options.budget for job in jobs)
        self._most_tokens_open = max(self._most_tokens_open, self._tokens_open)

    def claim(self, lasts: Iterable[Piece]) -> None:
        """Take these pieces and their ancestors out of the LRU order, since they have users again."""
        for piece in with_ancestors(lasts) if self.pieces else ():
            self.pieces.pop(piece, None)

    # What stays

    def publish(self, placement: Placement, end: int, traits: Traits) -> Piece:
        """Make a piece of what a row holds between its shared pieces and this position."""
        tokens = placement.job.all_keys()[placement.shared.end : end]
        piece = self.tree.add(placement.shared, tokens)
        piece.users, piece.arrival = 1, max(placement.arrival, placement.shared.arrival)
        placement.shared = piece
        in_place = placement.span_start > 0 or end >= traits.min_tokens_in_place
        self.layout.hand_over(placement, piece, in_place)
        return piece

    def take_answer(self, placement: Placement, traits: Traits) -> None:
        """Add a finished job's answer to the prefix cache, without its last token, which may have no keys."""
        job = placement.job
        is_reusable = job.prompt.is_keyed and not (job.error or job.search)
        if not (traits.keeps is Keeping.ANSWERS and placement.span and is_reusable):
            return
        end = max(placement.snapshots, default=0) if traits.recurrent else job.length - 1
        if end - placement.shared.end > traits.steps_differ and placement.shared.is_whole:
            piece = self.publish(placement, end, traits)
            piece.state, piece.snapshots = placement.snapshots.pop(end, None), placement.snapshots

    def release(self, last: Piece, traits: Traits) -> None:
        """Let one user of a chain go. Each piece that has none left is kept or dropped."""
        unused = self.tree.release(last)
        stays = traits.keeps is not Keeping.NOTHING and self.tree.is_reachable(last)
        for piece in unused:
            if stays and piece.is_whole:
                self._keep(piece, traits, piece is last.parent)
            else:
                self._drop(piece)

    def _keep(self, piece: Piece, traits: Traits, is_prompt: bool) -> None:
        piece.logits, piece.wants_logits = None, False  # they weigh as much as many tokens
        stores = self.layout.stores.values()
        # A conversation stays one piece. But before a long answer, the prompt keeps its window.
        slides = is_prompt and any(store.window.size for store in stores)
        longest = sizing.REWIND // 2 if slides else sys.maxsize
        if len(piece.children) == 1 and len(piece.children[0].tokens) <= longest:
            head, piece = piece, self.tree.merge(piece)
            for store in stores:
                store.merge(head, piece)
            del self.pieces[piece]
            most = 4 + len(piece.tokens) // self.stride(traits)
            piece.snapshots = dict(sorted(piece.snapshots.items())[-most:])
        for store in stores:
            store.keep(piece, store.window.first_seen(piece.end), piece.end)
        for twin in self.tree.twins(piece):
            if twin in self.pieces and not twin.children:
                self._drop(twin)
        self.pieces[piece] = 0
        self.weigh_again(piece, traits)

    def weigh_again(self, piece: Piece, traits: Traits) -> None:
        """Count the bytes of a kept piece that has changed."""
        if piece in self.pieces:
            states = len(piece.snapshots) + 1 if traits.recurrent else 0
            self.pieces[piece] = states * traits.state_bytes + sum(
                extent.size * store.token_bytes
                for store in self.layout.stores.values()
                for extent in store.extents.get(piece, ())
            )

    # Snapshots of recurrent state

    @staticmethod
    def stride(traits: Traits) -> int:
        """Return the number of tokens from one snapshot of the recurrent state to the next."""
        return max(STRIDE, traits.state_bytes // SNAPSHOT_BYTES_PER_TOKEN)

    @staticmethod
    def until_snapshot(job: Job, first: int, traits: Traits) -> int:
        """Return the most tokens that a prompt's segment may have, if it starts at `first`."""
        tokens = job.prompt.width - STRIDE - first
        takes_snapshots = traits.recurrent and traits.keeps is not Keeping.NOTHING
        return tokens if takes_snapshots and tokens > 1 else sys.maxsize

    def note_states(self, prompts: list[Segment], traits: Traits) -> None:
        """Save some of the states that these segments go on from."""
        for job, first, _, pieces, _ in prompts if traits.recurrent else ():
            piece = pieces[-1]
            if traits.keeps is not Keeping.NOTHING and piece.tokens and first > piece.start:
                gap = first - max(piece.snapshots, default=piece.start)
                if gap >= self.stride(traits) or 0 <= job.prompt.width - STRIDE - first <= 1:
                    piece.snapshots[first] = piece.state

    # What goes

    def limit(self, memory: int, room: int = sys.maxsize) -> None:
        """Drop the least recently used, until the rest is within its bounds and fits in `room`."""
        tokens = sum(len(piece.tokens) for piece in self.pieces)
        tokens -= max(sizing.MIN_KEPT_TOKENS, 2 * self._most_tokens_open)
        nbytes = self.nbytes() - min(int(KEPT_SHARE * memory), room)
        while self.pieces and (tokens > 0 or nbytes > 0):
            piece, size = next(iter(self.pieces.items()))
            tokens, nbytes = tokens - len(piece.tokens), nbytes - size
            self._drop(piece)

    def is_bloated(self, memory: int) -> bool:
        return self.layout.allocated_bytes() > RESTING_SHARE * memory

    def clear(self) -> None:
        for piece in list(self.pieces):
            self._drop(piece)

    def _drop(self, piece: Piece) -> None:
        self.pieces.pop(piece, None)
        self.tree.unlink(piece)
        self.layout.empty(piece)
