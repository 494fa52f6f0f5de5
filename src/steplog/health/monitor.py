"""One rank's health checks, and on rank 0 the verdicts on all ranks'."""

from __future__ import annotations

import math
import sys
import threading
import time

import numpy as np
from msgspec.structs import replace

from steplog.health import nonfinite, notes, stalls, stragglers, system
from steplog.health.alerts import Alerts
from steplog.health.faults import Faults
from steplog.health.finding import Allowance, Finding, as_warning
from steplog.health.spikes import Spikes
from steplog.merging.protocol.messages import Closed
from steplog.merging.protocol.outputs import PlainRows, Stepped
from steplog.merging.reducer import Finished
from steplog.runtime.session import Session
from steplog.runtime.worker.engine import Engine
from steplog.runtime.worker.extensions import Extension
from steplog.runtime.worker.leader import Leader
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Event

#: Seconds that a sample waits on rank 0 for those of the other ranks.
_GATHER = 2.0


class Monitor(Extension):
    """Everything runs on the worker but the system's sampling, since a driver can hang."""

    topic = "health"

    def __init__(self, session: Session, engine: Engine) -> None:
        super().__init__(session.stream)
        self._session, self._settings = session, session.plan.settings
        self._world_size = size = engine.world_size
        self._leader = engine if isinstance(engine, Leader) else None
        self._scan = nonfinite.NonFiniteScan()
        self._sections = stragglers.Sections()
        self._period = self._settings.straggler_period * max(1, size / 256)
        self._opened = time.monotonic()
        self._period_ends = self._opened + self._period
        self._stop = threading.Event()
        self._sampler: threading.Thread | None = None
        self._system: system.System | None = None
        self._sample_due = self._opened + self._settings.first_sample / 2
        self._compiled = system.compiler()
        self._grouped_at, self._zero = -math.inf, session.book.zero

        #: By era, since a rank may go back to a checkpoint before the others do.
        self._firsts: dict[int, nonfinite.Firsts] = {}
        self._era = 0
        self._spikes = Spikes(size)
        self._faults = Faults(self._spikes)
        self._allowances = {"spike": Allowance(), "diverged": Allowance()}
        self._is_finished = False
        self._stragglers = stragglers.Stragglers()
        # At a prompt, a pause only means that nobody is typing.
        interactive = size == 1 and (hasattr(sys, "ps1") or "ipykernel" in sys.modules)
        self._stalls = None if interactive else stalls.Stalls(self._settings.stall_floor)
        self._samples: dict[int, dict[str, float]] = {}
        #: The step of the last `system/` row, and the samples behind it.
        self._last_row: tuple[int | None, dict[int, dict[str, float]]] = None, {}
        self._sampled_at = 0.0

    # Every rank.

    def tick(self, now: float) -> None:
        book = self._session.book
        # A group that has come and gone since the last look has moved the clock's zero.
        if book.stopped_at is not None or book.zero != self._zero:
            self._grouped_at, self._zero = now, book.zero
        if now >= self._sample_due and not self._stop.is_set():
            self._sample_due = math.inf  # until this one is over
            self._sampler = threading.Thread(
                target=self._sample, name="steplog-health", daemon=True
            )
            self._sampler.start()
        if period_ended := now >= self._period_ends:
            self._period_ends = now + self._period
            if sections := self._sections.take():
                self.send(notes.encode(notes.Timings(sections)))
        if self._leader is not None:
            self._judge(self._leader, now, period_ended)

    def _sample(self) -> None:
        try:
            if self._system is None:
                self._system, pause = system.System(), self._settings.first_sample / 2
            else:
                self._compiled, pause = system.compiler(), self._settings.sample_every
                self.send(notes.encode(notes.Sample(self._system.read())))
            self._sample_due = time.monotonic() + pause
        except Exception as error:
            self._session.notices.tell(
                f"The system/ series end here: reading one raised {error!r}."
            )

    def observe(self, finished: Finished) -> bytes | None:
        if self._world_size > 1:
            self._sections.add(finished)
        firsts = self._scan.firsts(finished)
        return notes.encode(notes.NonFinite(firsts, finished.era)) if firsts else None

    def called(self) -> None:
        # A rank that has just left a group needs some time to finish its next step.
        in_group = time.monotonic() - self._grouped_at < self._settings.stall_floor / 2
        self.send(notes.encode(stalls.whereabouts(self._session.book.owner, in_group)))

    def closing(self, outcome: Closed) -> None:
        self._stop.set()
        if (compiled := system.compiler()) and compiled != self._compiled:
            self.send(notes.encode(notes.Sample(compiled)))

    def closed(self, answered: bool) -> None:
        self._stop.set()
        if self._sampler is not None and self._sampler.is_alive():
            self._sampler.join(0.2)

    # Rank 0.

    def receive(self, rank: int, payload: bytes, now: float) -> None:
        match note := notes.decode(payload):
            case notes.Sample():
                self._sampled_at = self._sampled_at if self._samples else now
                self._samples.setdefault(rank, {}).update(note.values)
            case notes.Timings():
                self._stragglers.add(rank, note.sections)
            case notes.NonFinite():
                self._firsts_of(note.era).add(rank, note.firsts, now)
            case notes.Whereabouts() if self._stalls is not None:
                self._stalls.add(rank, note)

    def grown(self) -> None:
        assert self._leader is not None
        self._world_size = self._leader.world_size
        self._spikes.detector.world_size = self._world_size
        self._firsts.clear()

    def _firsts_of(self, era: int = 0) -> nonfinite.Firsts:
        if (era := max(era, self._era)) not in self._firsts:
            self._firsts[era] = nonfinite.Firsts(self._world_size, self._settings.patience)
        return self._firsts[era]

    def restarting(self, now: float) -> None:
        self._report_nonfinite(math.inf, now)
        del self._firsts[self._era]
        self._era += 1
        self._spikes = Spikes(self._world_size)
        self._faults = Faults(self._spikes)

    def stored(self, rows: Rows) -> None:
        self._firsts_of().add_rows(rows, now := time.monotonic())
        self._report_recurring(self._spikes.see_rows(rows))
        if self._is_finished:  # A drop-in stores its last points after this one's `finish`.
            self._report_nonfinite(math.inf, now)

    def stored_plain(self, batches: list[PlainRows]) -> None:
        for rows in batches:
            self._report_recurring(self._spikes.see_plain(rows))

    def stepped(self, steps: Stepped) -> None:
        self._report_recurring(self._spikes.see_steps(steps))

    def finish(self, now: float) -> None:
        assert self._leader is not None
        self._is_finished = True
        self._report_nonfinite(math.inf, now)
        self._store_samples(self._leader)

    def _judge(self, leader: Leader, now: float, period_ended: bool) -> None:
        ledger, timeline = leader.ledger, leader.ledger.timeline
        self._report_nonfinite(timeline.committed, now)
        if period_ended:
            self._report(self._stragglers.end_period(timeline.committed))
        if len(self._samples) == self._world_size or now - self._sampled_at >= _GATHER:
            self._store_samples(leader)
        if self._stalls is None:
            return
        if self._stalls.must_ask(timeline.committed, now, timeline.windows.now.time):
            leader.call_all(self.topic)
        if self._stalls.is_asking:
            passed = {rank: timeline.passed[rank] for rank in ledger.counted_on()}
            if passed and (stall := self._stalls.verdict(passed, timeline.top, now)) is not None:
                self._report([stall])

    def _store_samples(self, leader: Leader) -> None:
        samples, self._samples = self._samples, {}
        # An evaluation job must not overwrite what training stored at the same step.
        if not samples or leader.outlet is None or not leader.outlet.begun:
            return
        step = leader.ledger.timeline.committed
        last_step, last = self._last_row
        if last_step == step:  # This row replaces it, and may lack ranks.
            samples = {rank: last.get(rank, {}) | samples.get(rank, {}) for rank in last | samples}
        self._last_row = step, samples
        by_name: dict[str, dict[int, float]] = {}
        for rank in sorted(samples):
            for name, value in samples[rank].items():
                if name not in self._session.book.claims:
                    by_name.setdefault(name, {})[rank] = value
        if not by_name:
            return
        found = list(by_name.values())
        means = {name: sum(each.values()) / len(each) for name, each in by_name.items()}
        rows = Rows.single(step, time.time(), dict(means))
        rows.low = np.array([min(each.values()) for each in found], np.float64)
        rows.high = np.array([max(each.values()) for each in found], np.float64)
        rows.high_rank = np.array([max(each, key=each.__getitem__) for each in found], np.int32)
        leader.outlet.add_system(rows)

    def _report_nonfinite(self, committed: float, now: float) -> None:
        self._report(self._faults.findings(self._firsts_of().due(committed, now)))

    def _report(self, findings: list[Finding]) -> None:
        if findings:
            self._keep(events := [finding.as_event() for finding in findings])
            self._session.notices.tell(as_warning(events))

    def _report_recurring(self, found: list[Event]) -> None:
        for event in found:
            self._keep([replace(event, time=time.time())])
            if warning := self._allowances[event.kind].warning(event, time.monotonic()):
                self._session.notices.tell(warning)

    def _keep(self, events: list[Event]) -> None:
        assert self._leader is not None
        if (outlet := self._leader.outlet) is not None:
            for event in events:
                outlet.add_event(event)
        if (alerts := self._leader.extensions.find(Alerts)) is not None:
            alerts.put(events)
