"""Points whose step is not the run's, such as the number of a validation batch, or a recall's k.

The store takes each step for a training step, so a resume from step s hides the points beyond s,
even those from before the checkpoint. These travel in the checkpoint, and are written again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from steplog.integrations.adapter import Adapter, flat

#: The most points that a checkpoint carries, at about 20 bytes each.
MAX_POINTS = 100_000


class OwnSteps:
    """Writes such points on rank 0, and remembers those that a resume would hide."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        #: By name and step, the value and the step of the weights when it was logged.
        self._ahead: dict[tuple[str, int], tuple[Any, int]] = {}
        #: By name, the number of the next evaluation batch.
        self._batches: dict[str, int] = {}

    def write(self, logs: Mapping[str, Any], step: Any) -> None:
        stored, now = self._adapter.write(logs, step), self._adapter.step
        if not stored or step <= now:
            return
        for name, value in stored.items():
            has_room = len(self._ahead) < MAX_POINTS or (name, int(step)) in self._ahead
            if has_room and (plain := _plain(value)) is not None:
                self._ahead[name, int(step)] = plain, now
            else:
                self._adapter.warn(
                    "own steps",
                    f'"{name}" is stored at step {step}, beyond the run\'s step {now}. A resume '
                    f"would hide it: a checkpoint carries at most {MAX_POINTS:,} such numbers or "
                    "texts, and no pictures. series(name, attempt=...) would still read it.",
                )

    def write_batch(self, logs: Mapping[str, Any], number: int) -> None:
        """Write an evaluation batch's values. Where its number starts over, the series goes on."""
        rows: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for name, value in flat(logs).items():
            step = max(number, self._batches.get(name, 0))
            rows[step][name], self._batches[name] = value, step + 1
        for step, row in rows.items():
            self.write(row, step)

    def state(self) -> dict[str, Any] | None:
        """Plain data for a checkpoint, or None if there is nothing to carry."""
        now = self._adapter.step
        self._ahead = {key: held for key, held in self._ahead.items() if key[1] > now}
        if not self._ahead and not self._batches:
            return None
        points = [[name, step, value] for (name, step), (value, _) in self._ahead.items()]
        return {"points": points, "batches": dict(self._batches)}

    def restore(self, state: Mapping[str, Any] | None, step: int) -> None:
        """Write again what was logged up to `step`, from which the run has just been resumed."""
        points = {(name, at): value for name, at, value in state["points"]} if state else {}
        points |= {key: value for key, (value, when) in self._ahead.items() if when <= step}
        self.clear()
        self._batches = dict(state["batches"]) if state else {}
        rows: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        for (name, at), value in points.items():
            rows[at][name] = value
            if name in self._batches:
                self._batches[name] = max(self._batches[name], at + 1)
        for at in sorted(rows):
            self.write(rows[at], at)

    def clear(self) -> None:
        self._ahead, self._batches = {}, {}


def _plain(value: Any) -> int | float | str | None:
    """What `torch.load` takes without trusting the file."""
    value = value.item() if hasattr(value, "item") else value
    return next((kind(value) for kind in (int, float, str) if isinstance(value, kind)), None)
