"""`run.write`: finished values, which are stored without being merged."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from steplog.devices import Pending
from steplog.merging.protocol.messages import Write
from steplog.recording import capture
from steplog.runtime.names import check_name, named
from steplog.runtime.session import Session
from steplog.runtime.stream import Later
from steplog.values import CLASSES, type_of

_SOURCE = "run.write()"


def _captured(value: Any) -> tuple[str, Any]:
    """Return what sort of series the value belongs in, and a copy of it."""
    if (kind := type_of(value)) is not None:
        return kind.noun, kind.capture(value)
    try:
        return "a number", capture.number(value)
    except TypeError as error:
        got = str(error).partition(". ")[0].removeprefix("expected a scalar, ")
        *most, last = (each.__name__ for each in CLASSES)
        raise TypeError(
            f"expected a number, {', '.join(most)} or {last}, {got}. Convert it."
        ) from None


def _finished(value: Any) -> Any:
    value = value.result() if isinstance(value, Pending) else value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else float(value)
    return value


def write(session: Session, metrics: Mapping[str, Any], step: int, call: str = "run.write") -> None:
    """Send values for `step`. If one item is refused, none is written."""
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"{call}: expected a mapping of names to values, got {type(metrics).__name__}."
        )
    claims = session.book.claims
    row: dict[str, Any] = {}
    new: dict[str, str] = {}
    with session.lock:
        for name, value in metrics.items():
            try:
                name = check_name(name)
                what, row[name] = _captured(value)
                if claims.check(name, _SOURCE, what, len(new)):
                    new[name] = what
            except (TypeError, ValueError) as error:
                raise named(error, call, name) from None
        for name, what in new.items():
            claims.claim(name, _SOURCE, what)
    if not row:
        return
    after, now = session.step, time.time()

    def make() -> Write:
        return Write(step, after, now, {name: _finished(value) for name, value in row.items()})

    needs = [value for value in row.values() if isinstance(value, Pending)]
    session.bind()
    session.stream.push(Later(next(iter(row)), needs, make))
    if needs:
        session.ship()
