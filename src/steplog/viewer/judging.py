"""The health of the runs that must be judged from their series, a few at each poll.

Until its turn has come, a run's row has the health that its events tell, and that its series told
the last time.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from steplog.analysis.health.verdicts import Health, needs_series, verdict_by_series
from steplog.store.read.snapshot import Snapshot

_REST = 20  # A run that keeps changing waits this many times as long as it took to judge.


class SeriesHealth:
    """Of one run."""

    def __init__(self) -> None:
        self.health: Health | None = None
        self.due: Snapshot | None = None  # The newest that has yet to be judged.
        self.not_before = 0.0

    def changed(self, run: Snapshot) -> None:
        self.due = run if run.read(needs_series) else None
        self.health = self.health if self.due else None

    def judge(self) -> float:
        """Return the seconds that it took. A busy machine does not make a local run cost more."""
        if (run := self.due) is None or not run.run.lock.acquire(blocking=False):
            return 0.0
        clock = time.monotonic if "://" in run.path else time.thread_time
        start = clock()
        try:
            found = verdict_by_series(run)
            self.health = found.health if found else None
        except Exception:  # Each file system has errors of its own. The charts report them.
            self.health = None
        finally:
            self.due = None if self.due is run else self.due
            run.run.lock.release()
        took = clock() - start
        self.not_before = time.monotonic() + _REST * took * (run.status == "running")
        return took


def judge_some(runs: Iterable[SeriesHealth], seconds: float) -> None:
    """Those that have waited longest first, and else the newest."""
    now = time.monotonic()
    due = {each: run for each in runs if (run := each.due) and each.not_before <= now}
    for i, each in enumerate(sorted(due, key=lambda each: (each.not_before, -due[each].created))):
        took = each.judge()
        # The first may have had to import pyarrow.
        if (seconds := seconds - (took if i else min(took, seconds / 2))) <= 0:
            return
