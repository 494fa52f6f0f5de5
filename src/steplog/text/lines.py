"""One message, and how it reads on a console and in a file.

Only a message's first line starts at the margin, and no control character of its own survives.
"""

from __future__ import annotations

import logging
import re
from datetime import datetime, tzinfo
from typing import NamedTuple

from steplog._base.escaping import encodable

MAX_CHARACTERS = 32_768

_STYLES = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_COLOURS = (
    (logging.ERROR, "\x1b[1;31m"),
    (logging.WARNING, "\x1b[33m"),
    (logging.INFO, "\x1b[32m"),
)
#: The last line's second and time zone, and their text, which takes as long to make as the rest.
_shown: tuple[int | None, tzinfo | None, str] = (None, None, "")


class Line(NamedTuple):
    time: float
    level: int
    logger: str
    message: str
    #: Such as "ranks 0-7"; empty where that goes without saying.
    who: str = ""

    @property
    def level_name(self) -> str:
        return str(logging.getLevelName(self.level))


def fit(message: str) -> str:
    """Return text that UTF-8 can carry. A long one keeps both ends, as a traceback must."""
    if (excess := len(message) - MAX_CHARACTERS) > 0:
        half = MAX_CHARACTERS // 2
        note = f"[... {excess:,} characters cut: the limit is {MAX_CHARACTERS:,} ...]"
        message = f"{message[:half]} {note} {message[-half:]}"
    return encodable(message)


def from_record(record: logging.LogRecord) -> Line:
    try:
        has_more = record.exc_info or record.exc_text or record.stack_info
        message = logging.Formatter().format(record) if has_more else record.getMessage()
    except Exception as error:
        template = record.msg if isinstance(record.msg, str) else type(record.msg).__name__
        where = f"{record.pathname}:{record.lineno}"
        message = f"{template} [cannot be formatted at {where}: {error!r}]"
    return Line(record.created, record.levelno, fit(str(record.name)), fit(message.rstrip()))


def for_console(line: Line, tz: tzinfo | None, colour: bool) -> str:
    global _shown
    second, zone, clock = _shown
    if int(line.time) != second or tz is not zone:
        clock = f"{datetime.fromtimestamp(second := int(line.time), tz):%H:%M:%S}"
        _shown = second, tz, clock
    return _render(line, clock, colour)


def for_file(line: Line, tz: tzinfo | None) -> str:
    moment = datetime.fromtimestamp(line.time, tz).astimezone(tz)
    return _render(line, moment.isoformat(" ", "milliseconds"), False)


def _render(line: Line, when: str, colour: bool) -> str:
    level, logger = f"{line.level_name:<7}", f"{_inert(line.logger)}:"
    if colour:
        style = next((style for least, style in _COLOURS if line.level >= least), _DIM)
        when, level, logger = _DIM + when + _PLAIN, style + level + _PLAIN, _DIM + logger + _PLAIN
    who = f"[{line.who}] " if line.who else ""
    return f"{when} {level} {who}{logger} {_inert(line.message)}\n"


def _inert(text: str) -> str:
    if text.isprintable():
        return text
    text = _STYLES.sub("", text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\n    ")
