"""`wandb.watch`: the layers' statistics, stored with the values of `wandb.log`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from steplog._base.process import is_instance
from steplog.devices import Derived, Pending
from steplog.values.layers import note_watch

if TYPE_CHECKING:
    from steplog.watching.gauge import Gauge

_STATS = {
    "gradients": ["grad"],
    "parameters": ["weight"],
    "all": ["grad", "weight", "activation"],
    None: [],
}


class WatchedModels:
    """A run's watched models. W&B knows no optimizer, so `log_freq` counts backward passes."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._by_prefix: dict[str, _WatchedModel] = {}

    def add(self, models: Any, log: str | None, log_freq: int, idx: int | None) -> None:
        """Refuses what W&B refuses. Of what only steplog cannot watch, it warns."""
        if log not in _STATS:
            raise ValueError(f"wandb.watch: log must be one of {[*_STATS]}, got {log!r:.60}.")
        for model in (models := _listed(models)):
            if not is_instance(model, "torch.nn", "Module"):
                raise TypeError(f"wandb.watch: expected a torch module, got {type(model)}.")
        if not _STATS[log]:
            return
        from steplog.watching.gauge import Gauge

        period = max(1, int(log_freq))
        self.remove(models)
        for number, model in enumerate(models, idx or 0):
            while (prefix := f"layers_{number}" if number else "layers") in self._by_prefix:
                number += 1
            try:
                gauge = Gauge(model, None, _STATS[log], None, lambda: None, self._failed)
            except (TypeError, ValueError) as error:
                self._warn(f"watch {error}", f"wandb.{error} This model is not watched.")
            else:
                gauge.switch(True)
                note_watch(prefix, takes_scaler=False)
                self._by_prefix[prefix] = _WatchedModel(model, gauge, period)

    def _failed(self, message: str) -> None:
        self._warn(message, f"wandb.watch met {message}")

    def remove(self, models: Any = None) -> None:
        for prefix, watched in list(self._by_prefix.items()):
            if models is None or any(watched.model is model for model in _listed(models)):
                self._by_prefix.pop(prefix).gauge.close()

    def due(self) -> list[tuple[str, Pending]]:
        """Return the points of each model whose time has come: the worst since its last ones."""
        points: list[tuple[str, Pending]] = []
        for prefix, (_, gauge, period) in self._by_prefix.items():
            if gauge.passes < period or (results := gauge.take()) is None:
                continue
            points += [
                (name, Derived(functools.partial(_value, position), [results]))
                for position, name in enumerate(gauge.names(prefix))
            ]
        return points


class _WatchedModel(NamedTuple):
    model: Any
    gauge: Gauge
    period: int


def _listed(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple) else [models]


def _value(position: int, results: Any) -> float | None:
    values, weights = results
    return float(values[position]) if weights[position] else None
