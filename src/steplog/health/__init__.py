"""A run's own checks: system series, non-finite values, stalls and stragglers."""

from steplog.runtime.session import Session
from steplog.runtime.worker.engine import Engine
from steplog.runtime.worker.extensions import Extension


def monitor_of(session: Session, engine: Engine) -> Extension:
    """Return one rank's health checks. They load here, to keep `import steplog` quick."""
    from steplog.health.monitor import Monitor

    return Monitor(session, engine)
