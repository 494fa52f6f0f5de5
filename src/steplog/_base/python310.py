"""What Python 3.11 added and 3.10 lacks. Each stands for the call that its docstring names."""

import logging
import re
import sys
from datetime import date, datetime
from types import FrameType

_ISO_TIME = r"""(?ax)
    (?P<year>\d{4}) (?P<dash>-?)
    (?: (?P<month>\d\d) (?P=dash) (?P<day>\d\d) | W(?P<week>\d\d) (?:(?P=dash)(?P<weekday>\d))? )
    (?: . (?P<clock>\d\d (?:(?::\d\d){1,2} | (?:\d\d){1,2})?) (?:[.,](?P<fraction>\d+))?
        (?: [ ]? (?P<zone>Z | [+-]\d\d (?:(?::\d\d){1,2} | (?:\d\d){1,2})?) )? )?
"""


def level_names() -> dict[str, int]:
    """`logging.getLevelNamesMapping()`."""
    return dict(logging._nameToLevel)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`. Python 3.10 prints no notes, so there it joins the message."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({note})"
    else:
        error.args = (*error.args, note)


def method_name(frame: FrameType) -> str:
    """`frame.f_code.co_qualname`. On 3.10 the class of the first argument stands for its own."""
    code = frame.f_code
    if sys.version_info >= (3, 11):
        return code.co_qualname
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return f"{type(first).__name__}.{code.co_name}"


def from_iso_format(text: str) -> datetime:
    """`datetime.fromisoformat(text)`, which on 3.10 reads no Z, +0100 or nanoseconds."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if (found := re.fullmatch(_ISO_TIME, text)) is None:
            raise
    year = int(found["year"])
    if found["week"]:
        day = date.fromisocalendar(year, int(found["week"]), int(found["weekday"] or 1))
    else:
        day = date(year, int(found["month"]), int(found["day"]))
    zone = (found["zone"] or "").replace("Z", "+00")
    zone = zone and zone[0] + _with_colons(zone[1:])
    clock, fraction = _with_colons(found["clock"] or ""), found["fraction"] or ""
    return datetime.fromisoformat(f"{day}T{clock}.{fraction:0<6.6}{zone}")


def _with_colons(clock: str) -> str:
    digits = clock.replace(":", "").ljust(6, "0")
    return f"{digits[:2]}:{digits[2:4]}:{digits[4:]}"
