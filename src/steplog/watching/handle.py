"""What `watch` returns: it gives a gauge's numbers to the run whenever a step ends."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from steplog import devices
from steplog._base.notices import general
from steplog.merging.kernels.cells import Floats
from steplog.meters import Kind
from steplog.recording.blocks import WeightedBlock
from steplog.runtime import process, scope
from steplog.runtime.arguments import positive
from steplog.runtime.names import check_name, named
from steplog.runtime.session import Session
from steplog.values import layers as layer_names
from steplog.watching import offers
from steplog.watching.gauge import SERIES, Gauge

_KINDS = {
    "activation_max": Kind.MAX,
    "activation_rms": Kind.PEAK_RMS,
    "grad_norm": Kind.PEAK_NORM,
    "weight_norm": Kind.PEAK_NORM,
    "update_ratio": Kind.PEAK_RMS,
}
#: Below that of `log_*` calls, so that a row begins with the user's own names.
_PRIORITY = 0
#: A watch lives as long as its model, which holds its hooks.
_live: weakref.WeakSet[WatchHandle] = weakref.WeakSet()


class WatchHandle:
    """Watches a model until `remove()`, or the end of its `with` block."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        name: str,
        scaler: Any,
        every: int,
        stats: Iterable[str],
        include: str | Iterable[str] | None,
    ) -> None:
        self._every = positive("watch", "every", every, "a number of steps")
        chosen = _checked_stats(stats)
        self._scaler = _checked_scaler(scaler)
        if scaler is None and offers.is_scaler(held := getattr(optimizer, "scaler", None)):
            self._scaler = held  # Accelerate's optimizer has it.
        optimizer = _checked_optimizer(model, optimizer, chosen)
        self._session = scope.current_run()
        self._thread = threading.get_ident()
        self._name = name
        replaced = [each for each in list(_live) if each._name == name and self._replaces(each)]
        self._gauge = gauge = Gauge(
            model, optimizer, chosen, include, self._find_scaler, self._warn
        )
        try:
            for layer in gauge.layers:
                check_name(name, f"/activation_max/{layer.name}")
        except (TypeError, ValueError) as error:
            gauge.close()
            raise named(error, "watch", name) from None
        for each in replaced:
            each.remove()
        self._block: WeightedBlock | None = None
        self._steps = 0
        layer_names.note_watch(name, takes_scaler=True)
        _live.add(self)
        offers.gauges.add(gauge)
        process.step_listeners.append(weakref.WeakMethod(self._on_step))
        if self._session is not None:
            self._session.attention = True
        self._prepare(self._session, self._session.step if self._session else 0)

    def _replaces(self, other: WatchHandle) -> bool:
        """Say whether a watch of the same name is over with its run. Raises if it is in the way."""
        if other._session is not None and other._session.closed:
            return True
        if other._session is None or self._session in (None, other._session):
            raise ValueError(
                f'watch: name="{self._name}" is in use. To watch a second model, pass another '
                "name. To watch this one anew, call remove() on the first handle."
            )
        return False

    def remove(self) -> None:
        """Take all hooks off the model and the optimizer. Safe to repeat."""
        if self in _live:
            _live.discard(self)
            process.step_listeners.remove(weakref.WeakMethod(self._on_step))
        self._gauge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        session = scope.current_run()
        if isinstance(error, Exception) and session is not None and self in _live:
            self._on_step(session, session.step + 1, False)  # As when the run itself fails.
        self.remove()

    def __repr__(self) -> str:
        return f"<watch {self._name!r} of {len(self._gauge.layers)} layers>"

    def _find_scaler(self) -> Any:
        return self._scaler or offers.scaler_of(scope.current_run())

    def _warn(self, message: str) -> None:
        session = self._session
        notices = general if session is None or session.closed else session.notices
        notices.tell(f'watch(name="{self._name}") met {message}')

    def _follows(self, session: Session) -> bool:
        """It follows the run that `log_*` calls would reach, but not that of another thread."""
        if session is self._session:
            return True
        is_free = (self._session is None or self._session.closed) and not session.is_attach
        return (is_free or self._thread == threading.get_ident()) and session is scope.current_run()

    def _prepare(self, session: Session | None, step: int) -> None:
        """Switch the gauge on if the step after `step` is to be measured."""
        done = self._steps if session is not None and session.has_jumped else step
        self._gauge.switch((done + 1) % self._every == 0)

    def _on_step(self, session: Session, step: int, goes_back: bool) -> None:
        if not self._follows(session):
            return
        gauge = self._gauge
        self._steps += not goes_back
        if goes_back:
            if (
                gauge.is_on and session.stepped
            ):  # As for `log_*`, a load at the start drops nothing.
                gauge.take()
        elif gauge.is_on and (results := gauge.take()) is not None:
            self._session = session
            try:
                self._log(session, results)
            except ValueError as error:  # Names that are taken, or too many.
                gauge.fail(error)
        if gauge.is_closed:
            self.remove()
        self._prepare(session, step)

    def _log(self, session: Session, results: devices.Pending) -> None:
        if self._block is None or self._block.session is not session:
            kinds = {name: _KINDS[stat] for name, stat in self._gauge.names(self._name).items()}
            self._block = WeightedBlock(session, kinds, _PRIORITY)
        is_alone = session.bind().world_size == 1
        self._block.log(devices.Derived(_unweighted, [results]) if is_alone else results)


def _unweighted(results: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
    """Weights only matter among ranks, and a lone rank's rows are made faster if all are 1.

    But a norm's weight is the rank's own figure, in which the health checks look for a NaN.
    """
    values, weights = results
    return values, np.where(np.isfinite(weights), weights != 0, weights)


def _checked_stats(stats: Any) -> list[str]:
    chosen = list(stats) if isinstance(stats, Iterable) and not isinstance(stats, str) else [stats]
    if not chosen or not all(isinstance(stat, str) and stat in SERIES for stat in chosen):
        raise ValueError(f"watch: stats must be some of {tuple(SERIES)}, got {stats!r:.80}.")
    return chosen


def _checked_scaler(scaler: Any) -> Any:
    if scaler is not None and not offers.is_scaler(scaler):
        raise TypeError(f"watch: scaler must be a torch.amp.GradScaler, got {scaler!r:.60}.")
    return scaler


def _checked_optimizer(model: Any, optimizer: Any, stats: list[str]) -> Any:
    """Return the optimizer that takes the steps, from inside Accelerate's or Lightning's."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch: model must be a torch.nn.Module, got {type(model).__name__}.")
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    if optimizer is None and "update" in stats:
        raise ValueError('watch: the stat "update" needs the optimizer. Pass it after the model.')
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"watch: optimizer must be a torch optimizer or None, got {type(optimizer).__name__}. "
            "If the model has several, pass None, or watch each part under a name of its own."
        )
    return optimizer
