"""How an engine follows a model that changes between two steps, as under training.

Running jobs keep their keys and go on with the changed model. A job with no token yet gets nothing that the old
one computed. A sample of the weights is checked before each step, and all are read only before a
new job would reuse something, or a step would read a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..core.job import Job
from ..model.monitor import Monitor
from ..probe.choose import choose_runner, stock_steps
from ..probe.users_code import examine
from .burst import Version
from .recovery import Recovery
from .tracker import JobTracker
from .workspace import Workspace


class ChangeTracker:
    """The adaptation of one engine to what its `monitor` sees. Call it while the model is borrowed."""

    def __init__(
        self,
        monitor: Monitor,
        tracker: JobTracker,
        workspace: Workspace,
        recovery: Recovery,
        settle: Callable[[], object],
    ) -> None:
        """Start from the model as it is now. `settle` commits the burst that is in flight."""
        self.monitor, self._tracker, self._work = monitor, tracker, workspace
        self._recovery, self._settle = recovery, settle
        self.keeps_runner = False  # the runner is right for any model, so the probe is not asked
        self.version: Version  # of the weights that the next burst reads
        self._epoch: int | None  # of the monitor, up to which the engine has adapted
        self._catch_up()

    def check_quickly(self) -> None:
        """Check a sample. Behind a burst in flight, the result comes back with the next one's tokens."""
        work = self._work
        check = self.monitor.check_sample(work.host)
        found = partial(self.monitor.version_at, check, work.host)
        self.version = Version(self.version.expected, found)
        self.conclude()

    def conclude(self) -> None:
        """Wait for the latest check, unless the jobs that are there can do without."""
        if not self._work.can_check_late:
            self.version.found()
        self.follow()

    def follow(self) -> None:
        """Adapt to what the monitor has seen so far."""
        if self._epoch != self.monitor.epoch:
            self._adapt()

    def check_thoroughly(self) -> None:
        """Read all weights, and record what the user's code does with its settings."""
        self.monitor.check_content(self._work.host)
        if self._epoch != self.monitor.epoch or self._users_code_differs():
            self._adapt()

    def may_reuse(self, jobs: list[Job]) -> bool:
        """Tell whether these jobs, which have just been queued, would rely on anything made earlier."""
        work = self._work
        if work.runner.has_copies or work.host.identity.has_users_code:
            return True
        if work.runner.kind.max_rows == 1:  # stock's steps are right for any weights
            return False
        is_sure = work.choice.is_proven and self.monitor.has_checksum
        return not is_sure or any(map(work.scheduler.reused, jobs))

    def after_step(self) -> None:
        """Accept the attributes that a pass has set, as an offloaded model's does. With a proof, it sets none."""
        work = self._work
        if not work.choice.is_proven:
            work.host.borrow(lambda: self.monitor.accept(work.host))
        if work.is_idle:
            self.monitor.rest()

    def _users_code_differs(self) -> bool:
        host = self._work.host
        if host.identity.is_complete or self.keeps_runner:
            return False
        return bool(examine(host)) or host.identity.key != self._key or host.has_unchecked_code

    def _adapt(self) -> None:
        work, host, old = self._work, self._work.host, self._work.choice
        self._epoch = None  # so that a fault here leads to another try
        self._settle()
        work.prefix_cache.forget_origin()
        work.draft_logits = {}  # the old model made them
        choice = old if self.keeps_runner else choose_runner(host)
        # Autocast that is entered by mistake must not cost running jobs their keys. The cache objects.
        is_recast = bool(work.scheduler.running) and self._key.modes != host.identity.key.modes
        work.runner.forget_weights()
        if choice.kind is old.kind and (choice.costs == old.costs or is_recast):
            work.note_choice(choice)
            work.scheduler.outdate()
        else:
            # Pictures are laid out for the old runner.
            if any(job.prompt.media for job in self._tracker.reported):
                choice = stock_steps(host, choice.why_not_faster or "its runner has changed")
            work.adopt(choice)
            self._recovery.rebuild()
        self._catch_up()

    def _catch_up(self) -> None:
        host = self._work.host
        self.monitor.accept(host)  # whatever the probe has left on the model
        self.version = Version.known(self.monitor.count)
        self._key, self._epoch = host.identity.key, self.monitor.epoch
