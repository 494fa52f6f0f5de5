"""A batch of rows on its way to the store and the loggers."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from steplog.values import CLASSES, Value

if TYPE_CHECKING:
    from numpy.typing import NDArray

Source: TypeAlias = Literal["window", "group", "write"]


@dataclass(slots=True, kw_only=True, eq=False)
class Rows:
    """R rows as ready-made dicts, and their N numeric points again as columns.

    Row `i` owns the points `offsets[i]:offsets[i + 1]`: one for each number in `values[i]`, in
    any order. A batch is shared between threads, so nobody changes it.
    """

    steps: NDArray[np.int64]
    times: NDArray[np.float64]  # Unix seconds
    values: list[dict[str, Value]]  # in display order
    names: Sequence[str]  # append-only; may be another table in the next batch
    offsets: NDArray[np.int64]
    ids: NDArray[np.intp]  # into `names`
    numbers: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    high_rank: NDArray[np.int32]  # -1: no extremes, and low = high = number
    source: Source = "window"
    closing: bool = False  # a window cut short by the end of the attempt
    provisional: bool = False
    missing: tuple[int, ...] = ()  # ranks

    def __len__(self) -> int:
        return len(self.values)

    def without(self, places: Container[tuple[int, str]]) -> Rows:
        """Leave out values that are no numbers, by row and name, and the rows that this empties."""
        left = [
            {name: value for name, value in values.items() if (row, name) not in places}
            for row, values in enumerate(self.values)
        ]
        kept = np.flatnonzero(list(map(len, left)))
        offsets = np.append(self.offsets[kept], self.offsets[-1])
        steps, times, values = self.steps[kept], self.times[kept], [*filter(None, left)]
        return replace(self, steps=steps, times=times, values=values, offsets=offsets)

    @classmethod
    def single(
        cls, step: int, time: float, values: dict[str, Value], source: Source = "write", **rest: Any
    ) -> Rows:
        """One row without extremes. `rest` are `closing`, `provisional` and `missing`."""
        numeric = {k: v for k, v in values.items() if not isinstance(v, CLASSES)}
        numbers = np.array(list(numeric.values()), dtype=np.float64)
        return cls(
            steps=np.array([step], dtype=np.int64),
            times=np.array([time], dtype=np.float64),
            values=[dict(values)],
            names=list(numeric),
            offsets=np.array([0, len(numeric)], dtype=np.int64),
            ids=np.arange(len(numeric), dtype=np.intp),
            numbers=numbers,
            low=numbers,
            high=numbers,
            high_rank=np.full(len(numeric), -1, dtype=np.int32),
            source=source,
            **rest,
        )
