"""What steplog's trainer and framework adapters tell the watches about the loop that they run."""

from __future__ import annotations

from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

from steplog.recording.run import Run
from steplog.runtime.session import Session


class Measuring(Protocol):
    """A `Gauge`, whose module is slow to import."""

    def measure_gradients(self) -> None: ...

    def take(self) -> object: ...


gauges: WeakSet[Measuring] = WeakSet()
_scalers: WeakKeyDictionary[Session, Any] = WeakKeyDictionary()


def gradients_changed() -> None:
    """They have been averaged or rescaled since the backward pass, and not yet clipped."""
    for gauge in list(gauges):
        gauge.measure_gradients()


def trial_ended() -> None:
    """The passes since the last step were no part of the training."""
    for gauge in list(gauges):
        gauge.take()


def is_scaler(value: object) -> bool:
    return hasattr(value, "_get_scale_async")


def use_scaler(run: Run | None, scaler: Any) -> None:
    """Name the `GradScaler` of the loop that steps this run, or None."""
    if run is not None:
        _scalers[run._session] = scaler if is_scaler(scaler) else None


def scaler_of(session: Session | None) -> Any:
    return None if session is None else _scalers.get(session)
