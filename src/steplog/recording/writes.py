"""`run.write`: finished values, which are stored without being merged."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from steplog import devices
from steplog._base.notices import Notices
from steplog.devices import Pending
from steplog.merging.protocol.messages import Write
from steplog.recording import capture
from steplog.runtime.names import check_name, named
from steplog.runtime.session import Session
from steplog.runtime.stream import Later
from steplog.values import ValueType, type_of
from steplog.values.arrays import OnDevice

_SOURCE = "run.write()"


def captured(value: Any) -> tuple[str, Any]:
    """Return what sort of series the value belongs in, and a copy of it or a `Pending` for one."""
    if (found := type_of(value)) is not None:
        return found.noun, _from_devices(found, found.capture(value))
    try:
        return "a number", capture.number(value)
    except TypeError:
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"expected a number or a str, got {type(value).__name__}{shape}. Wrap rows or a "
            "DataFrame in Table(...), pixels or a figure in Image(...), and others in Audio, Video "
            "or Histogram. A list may hold Images."
        ) from None


def _from_devices(kind: ValueType[Any, Any], value: Any) -> Any:
    """The value, or if it has arrays on a device, a `Pending` for it."""
    if not (parts := kind.on_device(value)):
        return value
    # The same value may be written twice, and the worker replaces an array when it arrives.
    away: list[tuple[OnDevice, Any]] = [(part, part.array) for part in parts]
    away = [(part, array) for part, array in away if devices.is_array(array)]

    def arrived(*arrays: Any) -> Any:
        for (part, _), array in zip(away, arrays, strict=True):
            part.array = array
        return kind.arrived(value)

    return devices.Derived(arrived, [devices.capture_array(array) for _, array in away])


def _finished(row: dict[str, Any], notices: Notices) -> dict[str, Any]:
    finished = {}
    for name, value in row.items():
        try:
            value = value.result() if isinstance(value, Pending) else value
        except (TypeError, ValueError) as error:
            notices.say(f"value {name}", f'A value of "{name}" is left out: {error}')
            continue
        if isinstance(value, int):
            value = int(value) if abs(value) < 2**63 else float(value)
        finished[name] = value
    return finished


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
                what, row[name] = captured(value)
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
        return Write(step, after, now, _finished(row, session.notices))

    needs = [value for value in row.values() if isinstance(value, Pending)]
    session.bind()
    session.stream.push(Later(next(iter(row)), needs, make))
    if needs:
        session.ship()
