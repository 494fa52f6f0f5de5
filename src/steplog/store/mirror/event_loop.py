"""The event loop on which the mirror's fsspec driver runs: one for each process."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Callable
from typing import Any


class _Loop(asyncio.SelectorEventLoop):
    """Does on its own thread what asyncio gives to a pool, such as looking up a host's name.

    Python shuts all pools before `atexit`, which is when many runs close and send their last rows.
    """

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def loop_of(pid: int) -> _Loop:
    loop = _Loop()
    threading.Thread(target=loop.run_forever, name="steplog-mirror-io", daemon=True).start()
    return loop
