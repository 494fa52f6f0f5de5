"""What `define_metric` has said of a run's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from steplog.compat.wandb.errors import UsageError

_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    "min": np.fmin.reduce,
    "max": np.fmax.reduce,
    "mean": np.mean,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}
_BEST = {"minimize": "min", "maximize": "max"}


class MetricDefinition(NamedTuple):
    name: str
    step_metric: str | None = None
    step_sync: bool = True
    #: By the word under which `wandb.summary` gives it, a key of `_STATISTICS`.
    summary: dict[str, str] = {}  # noqa: RUF012

    def statistics(self, values: np.ndarray) -> dict[str, float]:
        return {word: float(_STATISTICS[each](values)) for word, each in self.summary.items()}


class MetricDefinitions:
    """A name's own definition counts, or else the first with a `*` that it matches."""

    def __init__(self) -> None:
        self._defined: dict[str, MetricDefinition] = {}
        self._found: dict[str, MetricDefinition | None] = {}

    def __bool__(self) -> bool:
        return bool(self._defined)

    def define(
        self,
        name: str,
        step_metric: str | MetricDefinition | None,
        step_sync: bool | None,
        summary: str | None,
        goal: str | None,
    ) -> MetricDefinition:
        """Add to what has been said of `name`."""
        if not isinstance(name, str) or not name or "*" in name[:-1]:
            raise UsageError(f'define_metric: got {name!r}. Pass a name such as "loss" or "val/*".')
        words = {word: word for word in (summary or "").lower().split(",") if word in _STATISTICS}
        if "best" in (summary or ""):
            words["best"] = _BEST.get(goal or "", "min")
        axis = step_metric.name if isinstance(step_metric, MetricDefinition) else step_metric
        old = self._defined.get(name, MetricDefinition(name))
        is_synced = old.step_sync if step_sync is None else step_sync
        new = MetricDefinition(name, axis or old.step_metric, is_synced, old.summary | words)
        self._defined[name], self._found = new, {}
        return new

    def of(self, name: str) -> MetricDefinition | None:
        if name not in self._found:
            globs = (
                d for n, d in self._defined.items() if n[-1] == "*" and name.startswith(n[:-1])
            )
            self._found[name] = self._defined.get(name) or next(globs, None)
        return self._found[name]
