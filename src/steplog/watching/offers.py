"""What the framework adapters tell `watch`, whose caller may not have it at hand."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from steplog.runtime.session import Session

_scalers: WeakKeyDictionary[Session, Any] = WeakKeyDictionary()


def offer_scaler(session: Session, scaler: Any) -> None:
    """Name the `GradScaler` of the loop that steps this run, or None."""
    _scalers[session] = scaler if hasattr(scaler, "_get_scale_async") else None


def scaler_of(session: Session | None) -> Any:
    return None if session is None else _scalers.get(session)
