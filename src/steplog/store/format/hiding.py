"""Which points of an attempt the later attempts hide."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from steplog.store.format.schema import Manifest

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Horizon:
    """The last step that is still visible, in any row and in a closing window row."""

    step: int = _HIGHEST
    closing_step: int = _HIGHEST

    def behind(self, later: Manifest) -> Horizon:
        """What stays visible when that later attempt hides its share too."""
        start = later.start
        if start is None or later.append:
            return self
        step = min(self.step, _LOWEST if start.step is None else start.step)
        window_start = _HIGHEST if start.window_start is None else start.window_start
        return Horizon(step, min(step, self.closing_step, window_start))

    def hides_all_from(self, start: int | None) -> bool:
        return self.step == _LOWEST or (start is not None and start > self.step)

    def hides(self, step: Any, closing: Any) -> Any:
        """For one row, or elementwise for arrays."""
        return (step > self.step) | (closing & (step > self.closing_step))
