"""`Run`: one training run, opened on every rank."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from typing_extensions import Self

from steplog import devices, ranks
from steplog._base import turns
from steplog._base.notices import general
from steplog._base.settings import DEFAULT
from steplog.health import alerts_to, monitor_of
from steplog.loggers import Callback, ProgressLogger
from steplog.merging.ledger import checkpoint
from steplog.merging.protocol.messages import Answer, Topic
from steplog.recording import capture, writes
from steplog.recording.compile.registry import shield
from steplog.recording.compile.tracing import outside_graph
from steplog.recording.config import as_config, masked
from steplog.runtime import process, scope
from steplog.runtime.arguments import integer
from steplog.runtime.plan import Plan, Target
from steplog.runtime.printed import Printed, PrintHook
from steplog.runtime.session import Session
from steplog.runtime.shutdown import signals
from steplog.runtime.shutdown.closing import Closer
from steplog.runtime.stream import END
from steplog.runtime.texts import RunLines, Texts
from steplog.runtime.waiting import FOLDER_TOKEN
from steplog.runtime.worker.extensions import Extension
from steplog.runtime.worker.thread import worker
from steplog.store.format.paths import check_run_dir, default_root, new_run_dir
from steplog.store.format.schema import Attachment, Event
from steplog.text import router

_MAX_STEP = 2**53 - 1
#: Stands for `math.inf`, which the threading module's waits refuse.
_MAX_TIMEOUT = threading.TIMEOUT_MAX / 2

outside_graph(PrintHook.__call__)  # `print` calls it, also from a compiled function.


def _whole(call: str, argument: str, value: Any, least: int) -> int:
    number = integer(call, argument, value)
    if not least <= number <= _MAX_STEP:
        raise ValueError(f"{call}: {argument} must be from {least} to 2**53 - 1, got {number}.")
    return number


def _callbacks(loggers: Iterable[Callback] | None) -> list[Callback]:
    if loggers is None:
        return [ProgressLogger()]
    listed = list(loggers) if isinstance(loggers, Iterable) else None
    if listed is None or not all(isinstance(logger, Callback) for logger in listed):
        raise TypeError(
            f"Run: loggers must be a list of Logger instances, got {loggers!r:.80}. Pass, for "
            "example, loggers=[ProgressLogger()]."
        )
    return listed


class Run:
    """Merges what all ranks log, step by step, and stores it in `dir`.

    Args:
        dir: The run's folder. None makes a new one under `$STEPLOG_DIR` or `./runs`.
        name: A name to show for the run.
        config: A mapping, dataclass, Namespace or OmegaConf, stored with the run.
        log_every: Steps in a window; each window gives one row.
        loggers: Back ends that get each row. None means `[ProgressLogger()]`.
        mirror: An fsspec URL at which to keep a copy of the folder, such as "s3://bucket/run".
        append: Hide nothing that earlier attempts stored in this folder.
        local: Ignore the other ranks: for a run that only this process opens.
        timeout: Seconds that a call waits for other ranks, and that a rank may lag.
        health: Store `system/` series, and report NaNs, spikes, stalls and stragglers.
        tags: Words to find the run by.
        notes: Free text about the run.
        capture_output: Store what the script prints, on each rank, as text lines.
        parent: The folder or URL of a run to fork. This one gets its history up to the step of
            the first `load_state_dict` or `rewind`, which must come before the first step.
        on_event: Called on rank 0, on a thread of its own, with each finding and with a failure.
    """

    #: Tests set others, in a subclass.
    _settings = DEFAULT
    #: Set by the subclass that `attach` makes.
    _attached: Attachment | None = None
    #: Set by the drop-ins' subclass: it does not close another run in its folder, nor is closed.
    _shares_folder = False

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        config: Any = None,
        log_every: int = 1,
        loggers: Iterable[Callback] | None = None,
        mirror: str | None = None,
        append: bool = False,
        local: bool = False,
        timeout: float = 600.0,
        health: bool = True,
        tags: Iterable[str] = (),
        notes: str | None = None,
        capture_output: bool = False,
        parent: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if dir is not None and not isinstance(dir, str | os.PathLike):
            raise TypeError(f"Run: dir must be a path or None, got {dir!r:.60}.")
        if dir == "":  # as from an unset shell variable
            raise ValueError("Run: dir must not be empty. Pass a folder, or None for a new one.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"Run: name must be a str or None, got {name!r:.60}.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"Run: timeout must be a positive number of seconds, got {timeout!r}.")
        alerts = [] if on_event is None else [alerts_to(on_event)]
        if not local:
            ranks.get_rank()  # A launcher's malformed setting must raise before the run is current.
        log_every, callbacks = _whole("Run", "log_every", log_every, 1), _callbacks(loggers)
        folder = new_run_dir(default_root(), name) if dir is None else dir
        check_run_dir(folder)
        self._dir, self._folder_made = Path(os.path.abspath(os.path.expanduser(folder))), False
        if mirror is not None:
            from steplog.store.mirror.remote import check_mirror_url

            mirror = check_mirror_url(mirror, self._dir)
        self._target = Target(
            self._dir,
            dir is None,
            name,
            mirror,
            append,
            callbacks,
            self,
            shares_folder=self._shares_folder,
            attached=self._attached,
            parent=parent,
            judged=bool(health),
        )
        timeout = float(min(timeout, _MAX_TIMEOUT))
        plan = Plan(self._target, bool(local), log_every, timeout, self._settings)
        extensions: list[Callable[..., Extension]] = [monitor_of, Texts] if health else [Texts]
        if capture_output:  # It listens from the start, while the rank may not be known yet.
            extensions.append(lambda *_: printed)
        self._session = Session(plan, extensions + alerts)
        printed = Printed(self._session)
        #: The masked keys that have been named.
        self._masked: set[str] = set()
        self._crowded = 3 * plan.settings.max_entries
        self._configure(config, "Run")
        self._describe(tags, notes)

        self._closer = Closer(self._session)
        try:
            router.add_sink(RunLines(self._session))
            if capture_output:
                printed.start()
            self._make_current()
            self._session.start()
            signals.watch(self._closer)
            self._session.book.zero = time.perf_counter_ns()  # Opening is no training time.
        except BaseException as error:  # Nobody gets the run, so nobody else could close it.
            self._closer.close(error)
            raise

    def _make_current(self) -> None:
        shield()
        scope.open_run(self._session)

    def _configure(self, config: Any, call: str, *, overrides: bool = False) -> None:
        """Add top-level keys. Only with `overrides` do they change another attempt's config."""
        session, changes = self._session, as_config(config, call)
        values, keys = masked(changes, call, session.config.values)
        times = dict.fromkeys(changes if overrides else (), time.time())
        session.configure(
            session.config._replace(values=values, updated=session.config.updated | times)
        )
        new = [key for key in keys if key not in self._masked]
        if new and (session.plan.local or not ranks.get_rank()):
            from steplog._base.secrets import describe_masking

            self._masked.update(new)
            session.notices.tell(describe_masking(new))

    def _describe(self, tags: Iterable[str] | None, notes: str | None, call: str = "Run") -> None:
        """Replace the tags and notes that this attempt was given."""
        from steplog.store.format.tags import checked_notes, checked_tags

        listed = [] if tags is None else checked_tags(tags, call)
        notes = None if notes is None else checked_notes(notes, call)
        self._session.configure(self._session.config._replace(tags=listed or None, notes=notes))

    @property
    def _name(self) -> str | None:
        """The loggers of services read this and `_config` from what their `setup` is given."""
        return self._target.name

    @property
    def _config(self) -> dict[str, Any]:
        return self._session.config.values

    @property
    def global_step(self) -> int:
        """The number of the last finished step."""
        return self._session.step

    @property
    def device(self) -> Any:
        """This rank's device, as `get_device` gives it, or "cpu" without PyTorch."""
        try:
            return ranks.get_device()
        except ModuleNotFoundError:
            return "cpu"

    @property
    def model_dir(self) -> Path:
        """The run's folder. If rank 0 chose it, other ranks wait for it the first time."""
        session = self._session
        if not self._target.chosen or not session.bind().rank:
            return self._made(self._dir)
        if session.waiters.folder is None:
            waiter = session.waiters.expect(FOLDER_TOKEN)
            worker.wake()
            if session.waiters.folder is None:
                session.answer("run.model_dir", FOLDER_TOKEN, waiter)
            session.waiters.abandon(FOLDER_TOKEN)
        return self._made(Path(str(session.waiters.folder)))

    def _made(self, folder: Path) -> Path:
        """Make sure, once, that the folder is there: the store makes it in the background."""
        if not self._folder_made:
            self._folder_made = True
            with contextlib.suppress(OSError):  # which the store reports
                folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def latest(self) -> dict[str, Any]:
        """The values stored at the newest step. Never waits; empty on ranks other than 0."""
        outlet = self._session.outlet
        return dict(outlet.latest) if outlet is not None else {}

    def _usable(self, call: str) -> bool:
        """Raise if the run is closed; say whether this process may use it."""
        if self._session.inherited:
            general.say(
                f"forked {os.getpid()}",
                f"{call} was called in a forked process, where it does nothing: the run belongs to "
                "the parent. To log from here, use the run that steplog.attach(dir, name) returns.",
            )
            return False
        if self._session.closed:
            signals.stand_still()
            raise RuntimeError(f"{call}: the run is closed. Open a new Run on its folder to go on.")
        return True

    @outside_graph
    def step(self, to: int | None = None) -> None:
        """End a step. `to` jumps forward to that number, and does nothing if it is the current."""
        session = self._session
        if to is not None and (to := self._jump(to)) == session.step:
            return
        if session.attention or process.generation:
            if not self._usable("run.step()"):
                return
            if not session.stepped or signals.stale:
                signals.watch(self._closer)  # A handler may have been set meanwhile.
            session.before_step(to or session.step + 1)
        if devices.unshipped:
            session.ship()
        book, stream = session.book, session.stream
        book.owner = threading.get_ident()
        with session.lock:
            now, clock = time.time(), book.clock()
            step = to or session.step + 1
            if step > session.step:  # Another thread may have jumped there meanwhile.
                mark = (-step, now, clock)
                session.step, session.serial, stream.entries[END] = step, session.serial + 1, mark
        worker.nudge()
        # After the mark: a step that returns must stand before the `Closed` of a termination.
        is_crowded = len(stream.entries) + stream.unlisted > self._crowded
        if is_crowded or stream.busy_since or stream.abandoned:
            (session.engine or session.bind()).make_room()
        if time.monotonic() >= turns.late_at:
            turns.give_way()
        if signals.terminating:
            signals.stand_still()

    def _jump(self, to: int) -> int:
        session = self._session
        step = _whole("run.step()", "to", to, 0)
        if step < session.step:
            raise ValueError(
                f"run.step(): cannot go back from step {session.step} to {step}. To take steps "
                "again, call run.rewind() or run.load_state_dict() on every rank."
            )
        session.has_jumped |= step > session.step + 1
        return step

    @outside_graph
    def write(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Store finished values (numbers, str, `Image`, `Table`, ...) at `step` or `global_step`.

        They are not merged: if several ranks write one name at one step, the lowest rank's counts.
        """
        if self._usable("run.write()"):
            step = self.global_step if step is None else _whole("run.write()", "step", step, 0)
            writes.write(self._session, metrics, step)

    def update_config(self, mapping: Any) -> None:
        """Add or replace top-level keys of the stored config. Rank 0's calls count."""
        if self._usable("run.update_config()"):
            self._configure(mapping, "run.update_config()", overrides=True)

    def _ask(self, call: str, topic: Topic) -> Answer:
        session = self._session
        if session.inherited:
            raise RuntimeError(
                f"{call} was called in a forked process. Call it in the parent, or on the run that "
                "steplog.attach(dir, name) returns here."
            )
        if session.closed:
            signals.stand_still()
            if (last := self._closer.last_answer(call, topic)) is not None:
                return last
        return session.answer(call, *session.request(topic))

    @outside_graph
    def compute(self) -> dict[str, Any]:
        """Return the newest merged value of each meter, over the steps that this rank has finished.

        Waits until every rank has finished them. Any subset of ranks may call it.
        """
        return capture.computed(self._ask("run.compute()", "compute").values)

    @outside_graph
    def state_dict(self) -> dict[str, Any]:
        """Return the step, the open window and the totals. Waits like `compute`."""
        answer = self._ask("run.state_dict()", "state")
        return {"step": answer.step, "meters": answer.meters}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, saved on any number of ranks. Every rank must call it."""
        call = "run.load_state_dict()"
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get("meters"), str):
            got = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
            raise ValueError(
                f'{call}: expected what run.state_dict() returned, with "step" and "meters", got '
                f"{got!s:.80}. If the checkpoint has only a step number, call run.rewind(step)."
            )
        step = _whole(call, '"step"', state_dict.get("step"), 0)
        try:
            checkpoint.check(state_dict["meters"], step)
        except ValueError as error:
            raise ValueError(f"{call}: cannot load this state, since {error}.") from error
        if self._usable(call):
            self._session.restart(step, state_dict["meters"])

    def rewind(self, step: int) -> None:
        """Go on from `step` without a saved state; totals restart. Every rank must call it."""
        step = _whole("run.rewind()", "step", step, 0)
        if self._usable("run.rewind()"):
            self._session.restart(step, None)

    @outside_graph
    def flush(self) -> None:
        """Wait until the rows up to this rank's step are on disk, and given to the loggers."""
        if not self._session.closed:
            self._ask("run.flush()", "flush")
        elif not self._session.inherited and (out := self._session.outlet) and (loss := out.loss()):
            raise RuntimeError(f"run.flush(): {loss}.")

    def close(self) -> None:
        """Store what is left and end the attempt. Safe to repeat; also happens at exit."""
        self._closer.close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closer.close(error)

    def __repr__(self) -> str:
        return f"Run({str(self._dir)!r}, global_step={self.global_step})"
