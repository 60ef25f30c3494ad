"""Prefix matching: how much of a new prompt is cached already, in the tree or in a running job's row."""

from __future__ import annotations

from bisect import bisect_left
from operator import itemgetter

from ..core.job import Job
from ..core.lazy import cached_property
from .plan import Placement, Traits
from .retention import KeptPrefixes
from .tree import MIN_TOKENS_SAVED, Piece, Sharing, Tokens, common_length


def span_start_after(shared: Piece, traits: Traits) -> int:
    """Return where the span of a piece's user starts. A short shared start is copied into the row."""
    return shared.end if shared.end >= traits.min_tokens_in_place else 0


class PrefixMatcher:
    """The search for cached prefixes, for one batch of arrivals."""

    def __init__(self, kept: KeptPrefixes, traits: Traits, running: list[Placement]) -> None:
        self.kept, self.tree, self.layout = kept, kept.tree, kept.layout
        self.traits, self.running = traits, running
        self.takes_parts = traits.sharing is Sharing.PREFIXES

    def match_prefix(self, job: Job) -> Piece:
        """Return the piece that the job goes on from. This may split a piece, or make one from a running row."""
        piece, position, common = self._in_tree(job)
        placement, in_row = self._in_rows(job.prompt.keys)
        if placement and _pays(job, position, in_row) and self._publish(placement, job, in_row):
            piece, position, common = self._in_tree(job)
        if position < piece.end:
            piece = self._split(piece, position)
        # A window has moved on, or no state was saved there. Then the next job will find a piece.
        common = max(common, in_row)
        common -= self.traits.steps_differ and common == job.prompt.width - 1
        if self.takes_parts and common - position >= MIN_TOKENS_SAVED:
            piece = self.tree.add(piece, job.prompt.keys[position:common])
        return piece

    # In the tree

    def _in_tree(self, job: Job) -> tuple[Piece, int, int]:
        """Return the best piece, the position in it, and how far any piece agrees with the prompt."""
        matches = sorted(self.tree.matches(job.prompt.keys), key=itemgetter(1), reverse=True)
        best, position = self.tree.root, 0
        for piece, end in matches:
            if end < position:
                break
            stops = {end, end - 1, end - 2, piece.filled, *piece.snapshots}
            stops = {at for at in stops if piece.start < at <= end and self._fits(job, piece, at)}
            is_usable = stops and (max(stops) == piece.end or _pays(job, piece.start, end))
            if is_usable and (max(stops), -piece.end) > (position, -best.end):
                best, position = piece, max(stops)
        return best, position, matches[0][1] if matches else 0

    def _fits(self, job: Job, piece: Piece, position: int) -> bool:
        """Tell whether the job can go on from this position."""
        if not self.takes_parts and not position == piece.end == job.prompt.width:
            return False
        if job.prompt.next_cut(position) != position:
            return False
        if self.traits.steps_differ:  # no part may be left that is one token
            sizes = [job.prompt.width - position]
            if position < piece.end:
                sizes += piece.end - position, position - piece.start, position - piece.filled
            if 1 in sizes:
                return False
        if position == job.length <= piece.filled:
            return position == piece.end and piece.logits is not None
        if position >= piece.filled:
            return True
        if self.traits.recurrent and position not in piece.snapshots:
            return False
        for pool, store in self.layout.stores.items():
            first = max(pool.first_seen(position), piece.start)
            if sum(e.size for e in store.read([piece], first, position)) < position - first:
                return False
        return True

    def _split(self, piece: Piece, position: int) -> Piece:
        head = self.tree.split(piece, position)
        for store in self.layout.stores.values():
            store.split(head, piece)
        for placement in self.running if piece.users else ():
            if piece in placement.pieces:
                at = placement.pieces.index(piece)
                placement.pieces = [*placement.pieces[:at], head, *placement.pieces[at:]]
        self.kept.weigh_again(piece, self.traits)
        return head

    # In the rows

    @cached_property
    def _histories(self) -> list[tuple[Tokens, Placement]]:
        histories = [
            (placement.job.all_keys(), placement)
            for placement in self.running
            if placement.job.prompt.is_keyed
            and not placement.job.search
            and self.tree.is_reachable(placement.shared)
        ]
        return sorted(histories, key=itemgetter(0))

    def _in_rows(self, prompt: Tokens) -> tuple[Placement | None, int]:
        """Find the running job that has the most in common with the prompt, and how much."""
        index = bisect_left(self._histories, prompt, key=itemgetter(0))
        near = self._histories[max(index - 1, 0) : index + 1]
        found = [(placement, common_length(history, prompt)) for history, placement in near]
        return max(found, key=itemgetter(1), default=(None, 0))

    def _publish(self, placement: Placement, job: Job, common: int) -> bool:
        """Put in the tree what a running job has had to itself. False if that cannot be done."""
        donor, own = placement.job, placement.own
        if common <= placement.shared.end:
            return False
        if not placement.span:
            if not own or own.end > donor.prompt.width:
                return False
            own.parent, own.tokens = placement.shared, donor.prompt.keys[own.start :]
            own.users, own.arrival = 1, max(placement.arrival, placement.shared.arrival)
            self.tree.link(own)
            placement.shared, placement.span_start = own, span_start_after(own, self.traits)
            return True
        end, newest = min(common, job.length - 1, donor.cached), donor.cached
        has_window = all(
            max(pool.first_seen(end), placement.shared.end) >= store.window.first_seen(newest)
            for pool, store in self.layout.stores.items()
        )
        has_state = not (self.traits.recurrent or self.traits.steps_differ)
        if not (self.takes_parts and has_window and has_state and end > placement.shared.end):
            return False
        if not placement.shared.is_whole or job.prompt.next_cut(end) != end:
            return False
        self.kept.publish(placement, end, self.traits)
        return True


def _pays(job: Job, first: int, last: int) -> bool:
    """Tell whether these positions are worth a piece of their own."""
    return last - first >= MIN_TOKENS_SAVED or first < last == job.prompt.width
