"""Accelerate: a tracker that also ends steps and joins checkpoints.

Accelerate starts and feeds trackers on the main process alone, and its `step` counts micro-batches.
So the tracker is installed on every rank directly, and counts the first optimizer's updates.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import MethodType
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker

from steplog._base.files import write_whole
from steplog.integrations.adapter import Adapter
from steplog.integrations.patching import clean_copies, wrap
from steplog.recording.run import Run
from steplog.watching import offers

#: A file of its own: with `register_for_checkpointing`, checkpoints from before the tracker was
#: added would no longer load, nor later ones without it.
_FILE = "steplog.json"


def track_accelerate(
    accelerator: Accelerator,
    dir: str | os.PathLike[str] | None = None,
    *,
    prefix: str = "accelerate/",
    **options: Any,
) -> Run:
    """Open a run, add it to `accelerator` as the tracker "steplog", and return it. On every rank.

    Args:
        accelerator: Before or after its `prepare`, but before `load_state`.
        dir: The run's folder, as for `Run`.
        prefix: Put before the names from `accelerator.log`.
        **options: For `Run`.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"track_accelerate: expected an Accelerator, got {accelerator!r:.60}. Make it, then "
            "call track_accelerate(accelerator, dir)."
        )
    if any(isinstance(each, _Tracker) for each in accelerator.trackers):
        raise ValueError("track_accelerate: this accelerator is tracked already. Call it once.")
    adapter = Adapter("track_accelerate", dir, prefix, options)
    run = adapter.open()
    accelerator.trackers.append(_Tracker(accelerator, adapter, run))
    return run


class _Tracker(GeneralTracker):  # type: ignore[misc]
    name = "steplog"
    requires_logging_directory = False
    main_process_only = False

    def __init__(self, accelerator: Accelerator, adapter: Adapter, run: Run) -> None:
        self.tracker = run
        super().__init__()
        self._accelerator, self._adapter = accelerator, adapter
        self._optimizer: Any = None
        #: The `accumulate` blocks that are open, and whether their end is also a step's.
        self._blocks, self._due = 0, False
        #: Whether a micro-batch of the coming step has begun.
        self._mid_step = False
        wrap(accelerator, "accumulate", self._ending_steps)
        wrap(accelerator, "prepare", self._preparing)
        wrap(accelerator, "prepare_optimizer", self._preparing)
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)
        clean_copies(accelerator, "trackers", lambda held: [t for t in held if t is not self])
        for hooks in ("_save_model_state_pre_hook", "_load_model_state_pre_hook"):
            clean_copies(accelerator, hooks, self._other_hooks)
        self._follow_optimizer()

    def _other_hooks(self, hooks: dict[int, Any]) -> dict[int, Any]:
        own = self._save, self._load
        return OrderedDict((key, hook) for key, hook in hooks.items() if hook not in own)

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self._adapter.configure(values)

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        if step is None:
            step = self.tracker.global_step + self._mid_step
        self._adapter.write(values, step)

    def finish(self) -> None:
        # The run stays open: `end_training` often stands in a `finally`, and closing here would
        # store a failed run as finished.
        if sys.exc_info()[1] is None and self._adapter.live:
            try:
                self.tracker.flush()
            except (RuntimeError, TimeoutError) as error:
                self._adapter.warn("finish", str(error))

    def _preparing(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def call(*args: Any, **kwargs: Any) -> Any:
            prepared = prepare(*args, **kwargs)
            self._follow_optimizer()
            return prepared

        return call

    def _follow_optimizer(self) -> None:
        offers.use_scaler(self.tracker, self._accelerator.scaler)
        # Accelerate's wrapper, since the optimizer inside does not step under DeepSpeed or when the
        # gradient scaler has seen an overflow.
        optimizer = next(iter(self._accelerator._optimizers), None)
        if optimizer is not None and optimizer is not self._optimizer:
            self._optimizer = optimizer
            wrap(optimizer, "step", self._updating)

    def _updating(self, update: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(update)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            result = update(*args, **kwargs)
            self._due |= self._accelerator.sync_gradients
            if not self._blocks:
                self._end_step()
            return result

        return MethodType(step, self._optimizer)  # torch's schedulers expect a bound method.

    def _ending_steps(self, accumulate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(accumulate)
        @contextlib.contextmanager
        def block(*models: Any) -> Iterator[None]:
            self._blocks += 1
            self._mid_step = True
            try:
                with accumulate(*models):
                    yield
            finally:
                self._blocks -= 1
            if not self._blocks:
                self._end_step()

        return block

    def _end_step(self) -> None:
        if self._due:
            self._due = self._mid_step = False
            self._adapter.advance(self.tracker.global_step + 1)

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        self._end_step()
        accelerator = self._accelerator
        each_node = accelerator.project_configuration.save_on_each_node
        saves = accelerator.is_local_main_process if each_node else accelerator.is_main_process
        if not saves:
            return
        # Without its meters, a state still tells the step.
        state = self._adapter.state() or {"step": self.tracker.global_step}
        try:
            write_whole(Path(folder, _FILE), json.dumps(state).encode())
        except OSError as error:
            self._adapter.warn("save", f"The checkpoint lacks the run's step and totals: {error}")

    def _load(self, models: Any, folder: str) -> None:
        if self._adapter.live is None:
            return
        self._due = self._mid_step = False
        try:
            state = json.loads(Path(folder, _FILE).read_bytes())
            self._adapter.restore(state, state["step"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            self._adapter.warn(
                "load",
                f"The checkpoint does not tell the run's step ({error}). Call run.rewind(step) on "
                f"every rank, or the steps go on from {self.tracker.global_step}.",
            )
