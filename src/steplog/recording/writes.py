"""`run.write`: finished values, which are stored without being merged."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping
from typing import Any

from steplog.devices import Pending
from steplog.merging.messages import Write
from steplog.merging.rows import MAX_TEXT
from steplog.recording import values
from steplog.recording.names import check_name, named
from steplog.recording.session import Session
from steplog.recording.stream import Later
from steplog.store import Histogram, Image
from steplog.store.schema import encodable

_SOURCE = "run.write()"
MAX_BINS = 100_000  # `log_distribution` gives at most 65,536.
_MAX_COUNT = 2**63 - 1


def _text(text: str, what: str) -> str:
    if len(text) > MAX_TEXT:
        raise ValueError(
            f"{what} may have {MAX_TEXT:,} characters, and this has {len(text):,}. Shorten it, or "
            "save it as a file in run.model_dir."
        )
    return encodable(text)


def _image(image: Image) -> Image:
    image = copy.copy(image)  # The pixels never change, but the caption may.
    if image.caption is not None:
        image.caption = _text(str(image.caption), "a caption")
    return image


def _histogram(histogram: Histogram) -> Histogram:
    if len(histogram.counts) > MAX_BINS:
        raise ValueError(
            f"a histogram may have {MAX_BINS:,} bins, and this has {len(histogram.counts):,}. Use "
            "fewer, or pass the values to log_distribution."
        )
    if max((histogram.nonfinite, *histogram.counts)) > _MAX_COUNT:
        raise ValueError("a histogram's counts must be below 2**63. Scale them down.")
    return histogram


def _captured(value: Any) -> tuple[str, Any]:
    """Return what sort of series the value belongs in, and a copy of it."""
    if isinstance(value, str):
        return "text", _text(value, "a text")
    if isinstance(value, Image):
        return "an image", _image(value)
    if isinstance(value, Histogram):
        return "a histogram", _histogram(value)
    try:
        return "a number", values.number(value)
    except TypeError as error:
        got = str(error).partition(". ")[0].removeprefix("expected a scalar, ")
        raise TypeError(f"expected a number, str, Image or Histogram, {got}. Convert it.") from None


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
