"""The choice of a burst's tokens on the device, and their one way back to the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat

import numpy as np
import torch

from ..backends import self_check
from ..backends.base import Target
from ..cache.memory import Download, is_out_of_memory, upload
from ..core.job import Job, by_rules
from ..core.options import Rules
from ..ops.base import noise
from ..ops.sampling import BurstSampler, top_of
from .beams import Ranking, rank
from .noise import draw
from .numbers import are_numbers, sampling_of
from .processors import Stages
from .rows import GAP, RowBatch
from .scores import read_top
from .stop_strings import Spelling

NOT_FINITE = "its scores are NaN or infinite, so no token can be sampled"
CHECKED_ROWS, CHECKED_STEPS = 8, 3


def needs_host(rules: Rules) -> bool:
    """Tell whether the host must see each token of such a row before the next is drawn."""
    if rules.beams or rules.in_lockstep or rules.scorer:
        return True
    if not all(isinstance(getattr(one, "__self__", None), Spelling) for one in rules.stoppers):
        return True
    return not isinstance(rules.stages, Stages) or rules.stages.read_tokens


@dataclass
class _Group:
    """The rows of one set of rules, and what they have drawn in each step so far."""

    rules: Rules
    rows: RowBatch
    index: torch.Tensor | None  # of the rows among the logits, unless they are all, in order
    # A row holds a token, its log-probability and `top_of`; or else a search's `rank`.
    tables: list[torch.Tensor] = field(default_factory=list)
    scores: list[torch.Tensor] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)


class Sampler:
    """The tokens of one burst. Call `draw` for each step, then `send`, and later `read`."""

    def __init__(
        self, jobs: list[Job], steps: int, target: Target, before: Sampler | None = None
    ) -> None:
        """Get ready for so many `steps`. `before` is the burst before this one, if the host has yet to read it."""
        self.jobs, self.steps, self._target, self._before = jobs, steps, target, before
        self._groups: list[_Group] = []
        self._kernel: BurstSampler | None = None
        self._order: torch.Tensor | None = None  # that leads from the groups back to `jobs`
        self._places: dict[Job, int] = {}  # among the groups' rows
        self._download: Download | None = None

    def draw(self, logits: torch.Tensor) -> torch.Tensor | None:
        """Choose each job's next token from its row of the logits. Returns them, if a step follows."""
        if not self._groups:
            self._start(logits)
        if self._kernel:
            tokens = self._kernel.draw(logits if self._order is None else logits[self._index])
        else:
            for group in self._groups:
                self._draw_group(group, logits)
            if self.steps == 1:
                return None
            tokens = torch.cat([group.rows.drawn[-1] for group in self._groups])[:, 0]
            tokens = tokens.clamp(min=0).to(logits.device)
        return tokens if self._order is None else tokens[self._order]

    def _start(self, logits: torch.Tensor) -> None:
        groups = by_rules(self.jobs)
        groups |= {rules: _by_search(jobs) for rules, jobs in groups.items() if rules.beams}
        ordered = [job for jobs in groups.values() for job in jobs]
        self._places = dict(zip(ordered, range(len(ordered)), strict=True))
        self._index = logits.new_empty(0, dtype=torch.long)
        if len(groups) > 1 or ordered != self.jobs:
            order = np.array([self._places[job] for job in self.jobs])
            self._order, self._index = upload(np.stack([order, order.argsort()]), logits.device)
        parts = self._index.split(list(map(len, groups.values()))) if len(self._index) else [None]
        for (rules, jobs), index in zip(groups.items(), parts, strict=True):
            unread = self._before.tokens_of(jobs) if self._before else None
            self._groups.append(_Group(rules, RowBatch(jobs, unread), index))
        self._before = None  # or each burst would hold all before it
        if self._target.can_sample(logits) and all(map(are_numbers, groups)):
            sampling = sampling_of({one.rules: one.rows for one in self._groups}, logits.device)
            form = logits.dtype, logits.device, logits.shape[1]
            topic = self._target.sampler_variety(sampling), *form
            check = partial(_kernel_agrees, self._groups, self._target, logits)
            if self_check.passes_once(topic, "triton", check):
                self._kernel = self._target.sampler(sampling, self.steps, logits)

    def _draw_group(self, group: _Group, logits: torch.Tensor) -> None:
        rules, rows = group.rules, group.rows
        try:
            logits = logits if group.index is None else logits[group.index]
            logits = logits.to(rules.device, torch.float32)
            if rules.beams:
                table, scores = rank(rules, rows, logits)
            else:
                table, scores = _choose(rules, rows, logits, self._target)
        except Exception as error:
            if not rules.fails_alone or is_out_of_memory(error):
                raise
            for job in rows:
                job.error = f"a logits processor raised {error!r}"
            table, scores = torch.full((len(rows), 2), -1.0, device=logits.device), logits
        group.tables.append(table)
        group.scores += [scores] * rules.keeps_scores
        group.logits += [logits] * rules.keeps_logits
        if self.steps > 1:
            rows.add(table[:, :1].long())

    def send(self) -> None:
        """Start the copy of all that was drawn to the host."""
        if self._kernel:
            self._download = Download([self._kernel.table()])
        elif self._groups:
            self._download = Download([torch.stack(group.tables) for group in self._groups])

    def tokens_of(self, jobs: list[Job]) -> torch.Tensor:
        """Return the `[jobs, steps]` tokens that were drawn, on the device, or `GAP` for other jobs."""
        assert self._download
        drawn = [table[..., 0] for table in self._download.sources]
        tokens = torch.cat([*drawn, drawn[0].new_full((self.steps, 1), GAP)], 1).T.long()
        index = np.array(list(map(self._places.get, jobs, repeat(-1))))
        return tokens[upload(index, tokens.device)]

    def wait(self) -> None:
        if self._download:
            self._download.tensors()

    def read(self, jobs: set[Job], version: int, max_positions: int | None) -> dict[Job, Ranking]:
        """Give these jobs their tokens, each up to its end. The others have ridden along.

        Returns the rankings of the beam searches, by their leaders. `version` is that of the weights.
        """
        if not self._download:
            return {}
        tables = self._download.arrays()
        if self._kernel:
            tables = np.split(tables[0], np.cumsum([len(one.rows) for one in self._groups])[:-1], 1)
        rankings: dict[Job, Ranking] = {}
        for group, table in zip(self._groups, tables, strict=True):
            if group.rules.beams:
                rankings |= _rankings(group, table[0])
            else:
                _give_tokens(group, table, jobs, version, max_positions)
        return rankings


def _kernel_agrees(groups: list[_Group], target: Target, like: torch.Tensor) -> bool:
    """Compare the target's sampler with the stages, for some rows of each group, on made-up logits."""
    for group in groups:
        rules, jobs = group.rules, group.rows[:CHECKED_ROWS]
        rows, tables = RowBatch(jobs), []
        kernel = target.sampler(
            sampling_of({rules: RowBatch(jobs)}, like.device), CHECKED_STEPS, like
        )
        logits = (3 * noise(len(jobs), like.shape[1])).to(like)
        for _ in range(CHECKED_STEPS):
            kernel.draw(logits)
            tables.append(_choose(rules, rows, logits.to(torch.float32, copy=True), target)[0])
            rows.add(tables[-1][:, :1].long())
        ours, plain = kernel.table()[..., :2], torch.stack(tables)[..., :2]
        if not torch.allclose(ours, plain, rtol=0, atol=1e-3):
            return False
    return True


def _by_search(jobs: list[Job]) -> list[Job]:
    """Put the rows of each search together, in the order of its beams."""
    return [beam for job in jobs if job is job.beams[0] for beam in job.beams]


def _choose(
    rules: Rules, rows: RowBatch, logits: torch.Tensor, target: Target
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a step's table, and the scores that the stages have made of the logits."""
    needs_logprobs = rules.keeps_logprobs or rules.top_count
    scores = logits.clone() if (rules.keeps_logits or needs_logprobs) and rules.stages else logits
    for stage in rules.stages:
        scores = stage(rows, scores)
    if rules.do_sample:
        tokens = draw(scores, rows.noise_keys, rows.counts, target.log_sums)[:, None]
    else:
        tokens = target.argmax(scores)[:, None]
    columns = [logits.new_zeros(len(rows), 1)]
    if needs_logprobs:
        temperature = rows.column("temperature", rules.temperature, logits.device)
        is_one = not torch.is_tensor(temperature) and temperature == 1
        logprobs = (logits if is_one else logits / temperature).log_softmax(-1)
        columns = [logprobs.gather(1, tokens.clamp(min=0)), top_of(logprobs, rules.top_count)]
    return torch.cat([tokens.float(), *columns], dim=1), scores


def _rankings(group: _Group, table: np.ndarray) -> dict[Job, Ranking]:
    beams = len(group.rows) // len(table)
    kept: list[Sequence[torch.Tensor | None]] = [
        steps[0].split(beams) if steps else [None] * len(table)
        for steps in (group.scores, group.logits)
    ]
    leaders = [job.search.leader for job in group.rows[::beams] if job.search]
    return dict(zip(leaders, map(Ranking, table.tolist(), *kept), strict=True))


def _give_tokens(
    group: _Group, table: np.ndarray, jobs: set[Job], version: int, max_positions: int | None
) -> None:
    """Add a burst's tokens to the jobs. They come last, so that a step which is cut off leaves each job whole."""
    rules, rows, tokens = group.rules, group.rows, table[..., 0].T.astype(np.int64)
    sizes, have_failed = _sizes(rules, rows, tokens, max_positions)
    logprobs = table[..., 1].T.tolist() if rules.keeps_logprobs else ()
    scores, logits = ([step.unbind() for step in kept] for kept in (group.scores, group.logits))
    watches = len(table) > 1 and rules.stoppers
    for row, (job, own, size) in enumerate(zip(rows, tokens.tolist(), sizes, strict=True)):
        if job not in jobs:
            continue
        size, details = 0 if job.error else size, job.details
        details.weight_versions += [version] * size
        details.logprobs += logprobs[row][:size] if logprobs else ()
        if rules.top_count:
            details.tops += _tops(table[:size, row, 2:], rules.top_count)
        if scores or logits:
            details.scores += (step[row] for step in scores[:size])
            details.logits += (step[row] for step in logits[:size])
        if watches:
            if _append_until_stop(job, own[:size]):
                continue
        else:
            job.tokens += own[:size]
        if job.error or have_failed[row]:
            job.fail(job.error or NOT_FINITE)


def _tops(table: np.ndarray, count: int) -> list[tuple[list[int], list[float]]]:
    """Read the `count` likeliest tokens of each step. A kernel's table has as many as any of its rows wants."""
    return [(tokens[:count], values[:count]) for tokens, values in map(read_top, table.tolist())]


def _sizes(
    rules: Rules, rows: RowBatch, tokens: np.ndarray, max_positions: int | None
) -> tuple[list[int], list[bool]]:
    """Count each row's tokens up to its EOS, its budget or the last position, or up to one that failed."""
    steps = tokens.shape[1]
    if steps == 1:
        have_failed = tokens[:, 0] < 0
        return (1 - have_failed).tolist(), have_failed.tolist()

    def first(flags: np.ndarray) -> np.ndarray:
        return np.where(flags.any(1), flags.argmax(1), steps)

    most = rows.budgets
    if max_positions:
        most = np.minimum(most, max_positions + 1 - rows.widths)
    left = np.minimum(most - np.array(list(map(len, [job.tokens for job in rows]))), steps)
    sizes = np.minimum(first(np.isin(tokens, list(rules.eos))) + 1, left) if rules.eos else left
    good = first(tokens < 0)
    return np.minimum(sizes, good).tolist(), (good < sizes).tolist()


def _append_until_stop(job: Job, tokens: list[int]) -> bool:
    """Append tokens one by one. Returns whether one has completed a stop string."""
    for token in tokens:
        job.tokens.append(token)
        if any(stopper([job]) for stopper in job.options.rules.stoppers):
            job.details.truncate(len(job.tokens))
            return True
    return False
