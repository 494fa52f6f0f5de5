"""Lets a logger be copied or pickled, as when a framework sends it to the ranks that it spawns."""

import threading
from typing import Any

_OF_THREADS = (type(threading.RLock()), threading.Event, threading.local)


class Copyable:
    """A copy gets new locks, events and thread-local values."""

    def __getstate__(self) -> dict[str, Any]:
        held = vars(self).items()
        return {name: _New(type(x)) if isinstance(x, _OF_THREADS) else x for name, x in held}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({n: x.kind() if isinstance(x, _New) else x for n, x in state.items()})


class _New:
    def __init__(self, kind: type) -> None:
        self.kind = kind
