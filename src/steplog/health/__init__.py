"""A run's own checks: system series, non-finite values, spikes, stalls and stragglers."""

import functools
import inspect
from collections.abc import Callable

from steplog.runtime.session import Session
from steplog.runtime.worker.engine import Engine
from steplog.runtime.worker.extensions import Extension
from steplog.store.format.schema import Event


def monitor_of(session: Session, engine: Engine) -> Extension:
    """Return one rank's health checks. They load here, to keep `import steplog` quick."""
    from steplog.health.monitor import Monitor

    return Monitor(session, engine)


def alerts_to(on_event: Callable[[Event], object]) -> Callable[[Session, Engine], Extension]:
    """Check `Run`'s argument, and return what makes the extension that calls it."""
    if not callable(on_event):
        raise TypeError(f"Run: on_event must be a function or None, got {on_event!r:.60}.")
    if inspect.iscoroutinefunction(on_event):
        raise TypeError(
            "Run: on_event is called on a thread without an event loop, so it cannot be async. "
            "Pass lambda event: asyncio.run(f(event))."
        )
    from steplog.health.alerts import Alerts

    return functools.partial(Alerts, on_event)
