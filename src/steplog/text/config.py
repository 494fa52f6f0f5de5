"""`configure_logging` and `get_logger`. Arguments are checked before anything is changed."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import importlib
import logging
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from typing_extensions import Self

from steplog._base.process import is_multiprocessing_child
from steplog._base.python310 import add_note, level_names
from steplog.text import lines, router, uncaught
from steplog.text.handlers import Handler, is_torch
from steplog.text.outputs import AppendedFile

_ALWAYS_OWN = ("__main__", "__mp_main__", "steplog")
#: The loggers from `get_logger`, and whether each has a level of its own.
_mine: dict[str, bool] = {}
_current: Configuration | None = None
_hooked = False


class Configuration:
    """What `configure_logging` has set up. As a context manager, it is undone on leaving."""

    def __init__(
        self,
        level: int,
        own: list[str],
        third_party: int,
        levels: dict[str, int],
        to: router.Router,
    ) -> None:
        self._level, self._third_party, self._levels = level, third_party, levels
        self._own = {*_ALWAYS_OWN, *own, *_mine}
        self._router = to
        self._handler = Handler(to, self._threshold)
        #: By logger, the level that it had and the one that it was given.
        self._changed: dict[logging.Logger, tuple[int, int]] = {}
        self._showwarning = warnings.showwarning

    def undo(self) -> None:
        """Put logging back as it was. Does nothing if it is undone or replaced already."""
        global _current
        if _current is not self:
            return
        self._router.uninstall()
        _current = None
        self._handler.uninstall()
        uncaught.uninstall()
        if warnings.showwarning == self._log_warning:
            warnings.showwarning = self._showwarning
        for logger, (before, given) in self._changed.items():
            if logger.level == given:
                logger.setLevel(before)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _install(self) -> None:
        global _current
        _current = self
        self._router.install()
        # Never raised: other people's handlers keep getting what they got.
        self._set_level("", min(logging.root.level, self._third_party))
        for name in self._own:
            self._claim(name)
        for name, level in self._levels.items():
            if not is_torch(name) or level < logging.getLogger(name).getEffectiveLevel():
                self._set_level(name, level)
        self._handler.install()
        uncaught.install()
        warnings.showwarning = self._log_warning

    def _claim(self, name: str) -> None:
        self._own.add(name)
        if not _mine.get(name):
            named = next((self._levels[n] for n in _lineage(name) if n in self._levels), None)
            self._set_level(name, self._level if named is None else named)

    def _set_level(self, name: str, level: int) -> None:
        logger = logging.getLogger(name)
        self._changed[logger] = self._changed.get(logger, (logger.level,))[0], level
        logger.setLevel(level)

    def _threshold(self, name: str) -> int:
        """Own loggers are left to their levels; a library may have set its own to DEBUG."""
        if name in self._own:
            return logging.NOTSET
        lineage = _lineage(name)
        if not self._own.isdisjoint(lineage):
            return logging.NOTSET
        return next((self._levels[n] for n in lineage if n in self._levels), self._third_party)

    def _log_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: Any = None,
        line: str | None = None,
    ) -> None:
        logger = logging.getLogger("py.warnings")
        if file is not None or _current is not self:
            self._showwarning(message, category, filename, lineno, file, line)
        elif logger.isEnabledFor(logging.WARNING):
            text = f"{category.__name__}: {message} ({filename}:{lineno})"
            logger.handle(
                logger.makeRecord(logger.name, logging.WARNING, filename, lineno, text, (), None)
            )


def configure_logging(
    level: int | str = "INFO",
    *,
    own: str | Iterable[str] = (),
    third_party: int | str = "WARNING",
    levels: Mapping[str, int | str] | None = None,
    file: str | os.PathLike[str] | None = None,
    tz: str | datetime.tzinfo | None = None,
) -> Configuration:
    """Send Python's logging and warnings to the console, to `file` and to the open run.

    Call it on every rank. A second call replaces the first; `.undo()` on the result ends it.

    Args:
        level: For your own loggers: `__main__`, those in `own`, and those from `get_logger`.
        own: Names of your packages or loggers. Each includes those below it.
        third_party: The level for all other loggers.
        levels: Levels for named loggers, and those below them.
        file: A file to append to. Its folder is made if need be.
        tz: The time zone of timestamps, such as "Europe/Berlin". None means the machine's.
    """
    call = "configure_logging"
    if not isinstance(levels, Mapping | None):
        raise TypeError(f"{call}: levels must map names to levels, got {levels!r:.60}.")
    names = list(own) if isinstance(own, Iterable) and not isinstance(own, str) else [own]
    settings = (
        _level(call, "level", level),
        [_name(call, "own", name) for name in names],
        _level(call, "third_party", third_party),
        {
            _name(call, "levels", name): _level(call, f"levels[{name!r}]", value)
            for name, value in (levels or {}).items()
        },
    )
    zone = _zone(tz)
    opened = None if file is None else _open(call, "file", file)
    if any(is_torch(name) and value < logging.WARNING for name, value in settings[3].items()):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch")  # Now, since importing it resets its loggers' levels.
    if _current is not None:
        _current.undo()
    configuration = Configuration(*settings, router.Router(opened, zone))
    configuration._install()
    _hook_process()
    return configuration


def get_logger(
    name: str, level: int | str | None = None, filename: str | os.PathLike[str] | None = None
) -> logging.Logger:
    """Return the standard logger `name`, and count it as your own.

    `level` overrides that of `configure_logging`. `filename` gets this logger's lines too.
    """
    logger = logging.getLogger(_name("get_logger", "name", name))
    number = None if level is None else _level("get_logger", "level", level)
    if filename is not None:
        file = _open("get_logger", "filename", filename)
        if any(isinstance(h, _FileHandler) and h.path == file.path for h in logger.handlers):
            file.close()
        else:
            logger.addHandler(_FileHandler(file))
    known = name in _mine
    _mine[name] = _mine.get(name, False) or number is not None
    if number is not None:
        logger.setLevel(number)
    if _current is not None and not known:
        _current._claim(name)
    return logger


class _FileHandler(logging.Handler):
    """One logger's own file: all of rank 0's lines, and the others' from WARNING up."""

    def __init__(self, file: AppendedFile) -> None:
        super().__init__()
        self.path, self._router = file.path, router.Router(file, None)

    def handle(self, record: logging.LogRecord) -> bool:
        rank, who = router.place()
        serious = record.levelno >= logging.WARNING
        if serious or not rank:
            self._router.write(lines.from_record(record)._replace(who=who if serious else ""))
        return True


def _lineage(name: str) -> list[str]:
    """Return "a.b.c", "a.b" and "a"."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _name(call: str, argument: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{call}: {argument} takes a logger's name, got {name!r:.60}.")
    if not name:
        raise ValueError(f'{call}: {argument} got an empty name. For the root logger pass "root".')
    return name


def _level(call: str, argument: str, level: object) -> int:
    number = level_names().get(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int) or isinstance(number, bool) or number < 0:
        raise ValueError(
            f'{call}: {argument} must be "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL" or a '
            f"number, got {level!r:.60}."
        )
    return min(max(number, 1), logging.CRITICAL)  # To a logger, 0 would mean "ask my parent".


def _zone(tz: object) -> datetime.tzinfo | None:
    if tz is None or isinstance(tz, datetime.tzinfo):
        return tz
    if tz == "UTC":  # Which needs no time zone database.
        return datetime.timezone.utc
    import zoneinfo

    if isinstance(tz, str):
        with contextlib.suppress(KeyError, ValueError, OSError):
            return zoneinfo.ZoneInfo(tz)
    raise ValueError(
        f'configure_logging: unknown time zone {tz!r:.60}. Pass a name such as "Europe/Berlin" or '
        "a tzinfo. If this machine has no time zone database, install tzdata."
    )


def _open(call: str, argument: str, path: object) -> AppendedFile:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{call}: {argument} must be a path or None, got {path!r:.60}.")
    try:
        return AppendedFile(path)
    except OSError as error:
        add_note(error, f"{call}: pass a {argument} that can be appended to, not {path!r}.")
        raise


def _hook_process() -> None:
    global _hooked
    if not _hooked:
        _hooked = True
        atexit.register(router.report_repeats, everything=True)
    if is_multiprocessing_child():
        from multiprocessing.util import Finalize

        # A forked child ends without running atexit.
        Finalize(None, router.report_repeats, kwargs={"everything": True}, exitpriority=0)
