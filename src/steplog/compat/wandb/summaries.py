"""`wandb.summary`: each name's last value, and what the script sets there."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from steplog import devices
from steplog.compat.wandb.configs import AttributeDict, as_items
from steplog.devices import Pending

#: Before the name of a series that holds what a script has set.
PREFIX = "summary/"


class Stored(Pending):
    """A series' last value, as an earlier attempt left it. It is read when it is asked for."""

    def __init__(self, read: Callable[[str], np.ndarray], name: str) -> None:
        self._read, self._name = read, name

    def ready(self) -> bool:
        return True

    def result(self) -> Any:
        """The store has only floats, and a script may count on from an epoch."""
        value = self._read(self._name)[-1:].tolist()[0]
        return int(value) if isinstance(value, float) and value.is_integer() else value


class WandbSummary(AttributeDict):
    """Reading a value that was given as a tensor waits for its device."""

    #: By flat name: numbers, text, what is `Pending`, or media as they were given.
    _last: dict[str, Any]
    #: `_step`, `_runtime` and `_timestamp` of the last row. They can be read, but are not listed.
    _own: dict[str, float]
    _store: Callable[[dict[str, Any]], None]
    _statistics: Callable[[str], dict[str, Any]]

    def __init__(
        self,
        last: dict[str, Any],
        own: dict[str, float],
        store: Callable[[dict[str, Any]], None],
        statistics: Callable[[str], dict[str, Any]],
    ) -> None:
        """`store` also notes the values in `last`. `statistics` are those of `define_metric`."""
        vars(self).update(_last=last, _own=own, _store=store, _statistics=statistics)

    def update(self, d: Any = (), **more: Any) -> None:  # type: ignore[override]
        self._store({**(d if isinstance(d, Mapping) else as_items(d)), **more})

    def __getitem__(self, key: str) -> Any:
        if key in self._last:
            return self._statistics(key) or _arrived(self._last[key])
        if key in self._own:
            return self._own[key]
        inside = [name for name in self if name.startswith(f"{key}.")]
        if not inside:
            raise KeyError(key)
        keys = dict.fromkeys(name[len(key) + 1 :].partition(".")[0] for name in inside)
        return _Branch(self, key, {part: self[f"{key}.{part}"] for part in keys})

    def __contains__(self, key: object) -> bool:
        is_known = key in self._last or key in self._own
        return is_known or any(name.startswith(f"{key}.") for name in self)

    def __setitem__(self, key: str, value: Any) -> None:
        self._store({key: value})

    def __delitem__(self, key: str) -> None:
        del self._last[key]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._last))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __len__(self) -> int:
        return len(self._last)


class _Branch(dict[str, Any]):
    """A nested dict of the summary, so that `summary["val"]["best"] = 1` is stored."""

    def __init__(self, summary: WandbSummary, key: str, items: dict[str, Any]) -> None:
        super().__init__(items)
        self._summary, self._key = summary, key

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._summary[f"{self._key}.{key}"] = value


def _arrived(value: Any) -> Any:
    if not isinstance(value, Pending):
        return value
    devices.ship()
    while not value.ready():
        time.sleep(0.0005)
    return value.result()
