"""How a run's text messages are shown: under which step, as whose, and whether as abandoned.

A message is stored with the last step that had ended. It is shown under the step that was under
way, which is also where that step's values are, so that a step's lines and its point agree.
steplog's own warnings about an earlier moment are shown under the step that they are about.
"""

from __future__ import annotations

from typing import NamedTuple

from steplog.store.format import roles
from steplog.store.format.schema import Event, LogRecord, Manifest
from steplog.store.read.attempt import Attempt
from steplog.store.read.snapshot import Snapshot

_PRINTED = "stdout", "stderr"  # The loggers under which `capture_output` stores lines.
_OF_VALUES = "nonfinite", "spike", "diverged"  # The events that are about an earlier step.


class Placed(NamedTuple):
    """What is shown beside a message. The fields are those of `tail --json` and `api/logs`."""

    attempt: int
    shown_step: int | None
    abandoned: bool  # A later attempt hides its step.
    side_job: str | None  # What to call it, if a side job said it.
    kind: str  # The stream of a printed line, else the level.


def step_under_way(stored: int, manifest: Manifest) -> int | None:
    """For a message of that attempt. None if the attempt was not taking steps."""
    start, attached = manifest.start, manifest.attached
    last = manifest.last_step if manifest.trained_to is None else manifest.trained_to
    if start is not None and start.step is not None and stored < start.step:
        return None  # Its checkpoint was not loaded yet.
    if attached and attached.name:  # It has steps of its own, and records no start.
        is_stepping = last is not None or not manifest.ended
    else:  # A trainer that is still running may be in its first step.
        is_stepping = start is not None or not (manifest.ended or manifest.append)
    # What follows the last step of a finished attempt belongs to no later one.
    if not is_stepping or (manifest.status == "finished" and stored == last):
        return stored or None
    return stored + 1


class Placer:
    """Places the messages of one snapshot."""

    def __init__(self, run: Snapshot) -> None:
        self._run = run
        self._events: dict[int, list[Event]] = {}  # By attempt, read when they are needed.
        self._horizons = {attempt.number: horizon for attempt, horizon in run.horizons()}
        counted = {id(each) for each in roles.trainers(run.manifests) if not each.attached}
        counted.update(id(each) for each in run.manifests if each.inherited)
        pairs = zip(run.attempts, run.manifests, strict=True)
        self.trainers = [attempt for attempt, manifest in pairs if id(manifest) in counted]
        self._first = (self.trainers or run.attempts)[0]
        self._side_jobs: dict[int, str | None] = {a.number: _side_job(a) for a in run.attempts}
        self._side_jobs |= dict.fromkeys(attempt.number for attempt in self.trainers)
        basis = [(a.manifest.start, a.manifest.ended, a.manifest.created) for a in run.attempts]
        #: Text that changes if a message that was placed before may now be placed otherwise.
        self.basis = repr((basis, self._side_jobs))

    def place(self, attempt: Attempt, record: LogRecord) -> Placed:
        number, step = attempt.number, self._step_of(attempt, record)
        # A message without a step goes only with its whole attempt.
        abandoned = self._horizons[number].hides(step or 0, False, record.time)
        kind = record.logger if record.logger in _PRINTED else record.level
        return Placed(number, step, bool(abandoned), self._side_jobs[number], kind)

    def _step_of(self, attempt: Attempt, record: LogRecord) -> int | None:
        """Background threads find NaNs and hidden steps, and say so some steps later."""
        if (record.logger, record.level) == ("steplog", "WARNING"):
            if record.message.startswith(f"Attempt {attempt.number} in "):
                return None  # It tells how the attempt began.
            if attempt.number not in self._events:
                self._events[attempt.number] = self._run.read(lambda _: list(attempt.events()))
            prefix = f"{_side_job(attempt)}: "  # A named attach's events have it.
            for event in self._events[attempt.number]:
                said = event.message.removeprefix(prefix)
                if event.kind in _OF_VALUES and said and record.message.startswith(said):
                    return event.step
        return step_under_way(record.step, attempt.manifest)

    def trainer_of(self, step: int) -> Attempt:
        """The newest attempt that has taken this step, or that would have."""
        begun = [(a, a.manifest.start.step) for a in self.trainers if a.manifest.start]
        before = [attempt for attempt, start in begun if start is None or start < step]
        return before[-1] if before else self._first


def beginning(attempt: Attempt) -> str:
    """Such as "attempt 2 resumed from step 1,000"."""
    start, who = attempt.manifest.start, f"attempt {attempt.number}"
    if attempt.manifest.inherited:
        return "the parent's history"
    if start is None:
        return who
    if start.step is None:
        return f"{who} started afresh" if roles.displaces(attempt.manifest) else who
    if (parent := attempt.manifest.parent) and parent.step == start.step:
        return f"{who} went on from step {start.step:,} of {parent.path}"
    return f"{who} resumed from step {start.step:,}"


def _side_job(attempt: Attempt) -> str:
    attached = attempt.manifest.attached
    return (attached and attached.name) or f"attempt {attempt.number}"
