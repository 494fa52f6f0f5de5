"""Importing a large library on one of steplog's threads."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from steplog._base.libraries import check_pyarrow
from steplog._base.process import at_fork

_importing = threading.RLock()


@contextmanager
def holding_forks() -> Iterator[None]:
    """A child that is forked during an import would hang on its own import of that module."""
    _watch_forks()
    with _importing:
        yield


@functools.cache
def _watch_forks() -> None:
    release = _importing.release
    at_fork(before=_importing.acquire, after_in_parent=release, after_in_child=release)


def prepare_for_exit() -> None:
    """Import now what pandas needs and Python refuses at exit, when a table may yet be encoded."""
    with suppress(RuntimeError):  # It is exiting already.
        importlib.import_module("concurrent.futures.thread")


@functools.cache
def arrow() -> Any:
    """pyarrow, with its `parquet`, and ready to convert Python's objects."""
    check_pyarrow()
    with holding_forks():
        importlib.import_module("pyarrow.parquet")
        pyarrow = importlib.import_module("pyarrow")
        pyarrow.array([0])  # The first one imports pandas, if that is installed.
    return pyarrow
