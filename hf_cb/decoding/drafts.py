"""Drafts of a row's next tokens, from what followed the same tokens before: prompt lookup decoding.

The lookup covers the row's prompt and answer, and the other answers to that prompt. A drafted token
is accepted just if it equals the one that we draw at its place, so drafts change no answer.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ..core.job import Job

ROOM = 9  # tokens of a pass that waits for the weights. A larger one is bound by arithmetic
MAX_ROWS = 3  # that draft. More would leave each too little room to gain
TOKEN_COST = 0.12  # the time that one more token adds to such a pass, as a share of that for one
SIZES = (8, 4, 2, 1)  # of the runs of tokens that are looked up, longest first
MAX_SAMPLES = 64  # of one prompt, that are searched together
# How often the next token is the one that followed a match of 1, 2, 3... tokens.
CHANCES = (0.2, 0.35, 0.48, 0.58, 0.65, 0.7, 0.75, 0.8, 0.82, 0.84, 0.86, 0.88, 0.9)
MAX_CHANCE = 0.95
FADING = 0.95  # of a row's record, with each match


class _Texts:
    """An n-gram index of the texts of one prompt's samples. A look-up takes the same time however long they are."""

    def __init__(self) -> None:
        self.jobs: dict[Job, list[int]] = {}  # each one's text, as far as it is indexed
        # The latest place behind each run of tokens, in its text.
        self._after: dict[tuple[int, ...], tuple[list[int], int]] = {}

    def catch_up(self) -> None:
        for number, (job, text) in enumerate(self.jobs.items()):
            source = job.prompt.source.ids if job.prompt.source else ()
            prompt = len(source) + len(job.prompt.ids)
            start = len(text) or (prompt if number else 0)
            if not text:
                text += [*source, *job.prompt.ids]
            text += job.tokens[len(text) - prompt :]
            for at in range(start, len(text)):
                for size in (size for size in SIZES if size <= at):
                    self._after[tuple(text[at - size : at])] = text, at

    def match(self, job: Job) -> tuple[int, list[int]]:
        """Return the length of the longest match of the job's last tokens, and what followed it."""
        own = self.jobs[job]
        for size in (size for size in SIZES if size <= len(own)):
            if found := self._after.get(tuple(own[-size:])):
                text, at = found
                most = min(len(CHANCES), at, len(own))
                while size < most and text[at - size - 1] == own[-size - 1]:
                    size += 1
                following = text[at : at + ROOM]
                return size, following * ROOM if text is own else following  # it may go round
        return 0, []


@dataclass
class _Record:
    """How often a row's matches were right, and how often `CHANCES` expected it."""

    texts: _Texts
    right: float = 0.0
    expected: float = 0.0
    latest: tuple[int, int, float] | None = None  # a place in the answer, its token and the chance

    def chance(self, length: int) -> float:
        usual = CHANCES[min(length, len(CHANCES)) - 1]
        return min(usual * (self.right + 2) / (self.expected + 2), MAX_CHANCE)

    def note(self, job: Job, length: int, following: list[int]) -> None:
        """Judge the last match, and hold this one. It counts even if it is not put into a pass."""
        if self.latest and self.latest[0] < len(job.tokens):
            place, token, usual = self.latest
            self.right = self.right * FADING + (job.tokens[place] == token)
            self.expected = self.expected * FADING + usual
        self.latest = (len(job.tokens), following[0], CHANCES[length - 1]) if following else None


class Drafter:
    """The choice of the rows of a step that draft, and of their drafts. It goes by counts, never by a timing."""

    def __init__(self) -> None:
        self._records: dict[Job, _Record] = {}
        self._by_prompt: dict[Hashable, _Texts] = {}
        self._most = 0  # records, beyond which those of ended jobs are dropped

    def expect(self, jobs: Iterable[Job]) -> None:
        if len(self._records) > self._most:
            self._records = {
                job: one for job, one in self._records.items() if not job.finish_reason
            }
            used = {one.texts for one in self._records.values()}
            self._by_prompt = {key: one for key, one in self._by_prompt.items() if one in used}
            self._most = 2 * len(self._records)
        for job in (job for job in jobs if _may_draft(job) and job not in self._records):
            key = job.prompt.source and job.prompt.source.key, job.prompt.ids
            if key not in self._by_prompt or len(self._by_prompt[key].jobs) >= MAX_SAMPLES:
                self._by_prompt[key] = _Texts()
            self._records[job] = _Record(texts := self._by_prompt[key])
            texts.jobs[job] = []

    def propose(
        self, rows: list[Job], vocabulary: int, max_positions: int | None
    ) -> dict[Job, list[int]]:
        """Fill the room in a pass of these rows with the drafts that are likeliest to pay."""
        # A pass is saved only if all rows get ahead. So they share the risk that a lone row may
        # take. One that gets ahead alone even costs a move of its keys to the front.
        if not 0 < len(rows) <= MAX_ROWS:
            return {}
        least = 1 - 1 / (1 + TOKEN_COST) / len(rows)
        offers: list[tuple[float, Job, int]] = []
        for job in rows:
            if not (record := self._records.get(job)):
                continue
            record.texts.catch_up()
            length, following = record.texts.match(job)
            record.note(job, length, following)
            most = min(job.options.budget - len(job.tokens) - 1, ROOM - len(rows))
            most = min(most, max_positions - job.decoder_length) if max_positions else most
            chance = 1.0
            for place, token in enumerate(following[: max(most, 0)]):
                chance *= record.chance(length + place)
                if chance < least or token >= vocabulary or token in job.options.rules.eos:
                    break
                offers.append((chance, job, token))
        drafts: dict[Job, list[int]] = {}
        for _, job, token in sorted(offers, key=lambda offer: -offer[0])[: ROOM - len(rows)]:
            drafts.setdefault(job, []).append(token)
        return drafts


def _may_draft(job: Job) -> bool:
    """Tell whether a job may draft. A function that steers must see each token once, and none that is wrong."""
    return job.options.rules.may_draft and not (job.options.variant and job.options.variant.edits)
