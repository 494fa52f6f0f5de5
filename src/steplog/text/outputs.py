"""The console and log files.

A line is one write, so lines of several threads or processes do not mix. No lock is waited for
without limit, since a signal handler may have interrupted whoever its holder waits for.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from steplog._base.escaping import encodable
from steplog._base.process import at_fork

_PATIENCE = 1.0
_CLEAR_LINE = "\r\x1b[K"


class _PrintLock:
    """Held while printing, and across a fork: a child must not inherit a stream in mid-write."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.forked = False

    def take(self) -> None:
        self.lock.acquire(timeout=_PATIENCE)

    def give_back(self) -> None:
        try:
            self.lock.release()
        except RuntimeError:  # `take` gave up.
            return

    def start_afresh(self) -> None:
        self.lock, self.forked = threading.RLock(), True


_printing = _PrintLock()
at_fork(
    before=_printing.take,
    after_in_parent=_printing.give_back,
    after_in_child=_printing.start_afresh,
)


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, OSError, ValueError):
        return False


def show(stream: TextIO | None, text: str, *, guest: bool = False) -> None:
    """Write and flush, or raise OSError or ValueError. A `guest` shares another's terminal."""
    if stream is None:
        return
    try:
        _printing.take()
        tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        if tqdm is None or not is_terminal(stream):
            _write(stream, text)
        else:
            with _clear_of_bars(tqdm, stream, guest) as prefix:
                _write(stream, prefix + text)
    except BrokenPipeError:
        # What is left in the buffer would fail again at exit, and make the exit status 120.
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
    finally:
        _printing.give_back()


def _write(stream: TextIO, text: str) -> None:
    try:
        try:
            stream.write(text)
        except UnicodeEncodeError as error:
            encoding = getattr(stream, "encoding", None) or error.encoding
            stream.write(encodable(text, encoding))
    except RuntimeError:  # A signal handler has interrupted a write to this stream.
        os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
    try:
        stream.flush()
    except RuntimeError:  # Likewise; the text goes out with the next flush.
        return


@contextlib.contextmanager
def _clear_of_bars(tqdm: Any, stream: TextIO, guest: bool) -> Iterator[str]:
    """Take tqdm's bars off the screen meanwhile. Gives what to write before the text."""
    if _printing.forked or not getattr(tqdm, "_instances", None):
        # Another process may have a bar on this line. It draws it again at its next update.
        yield _CLEAR_LINE if guest or _printing.forked else ""
    else:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(RuntimeError):
                stack.enter_context(tqdm.external_write_mode(file=stream))
            yield ""
            with contextlib.suppress(RuntimeError):
                stack.close()


class AppendedFile:
    """Appended to in UTF-8, unbuffered, so a kill loses nothing and a fork repeats nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("ab", buffering=0)

    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
