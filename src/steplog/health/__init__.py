"""A run's own checks: system series, non-finite values, stalls and stragglers."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steplog.recording.extensions import Extension
    from steplog.recording.session import Session


def attach(session: Session) -> Extension:
    """Return one rank's health checks. They load here, to keep `import steplog` quick."""
    from steplog.health.monitor import Monitor

    return Monitor(session)
