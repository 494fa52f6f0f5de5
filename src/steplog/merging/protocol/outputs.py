"""What merging hands on, for the store, the loggers and the ranks that asked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from steplog.merging.kernels.cells import Cells, Floats, Indices
from steplog.merging.protocol.messages import Answer, Note, Text, Topic, Write

#: Called with a cause and a message; the receiver says each cause once.
Warn: TypeAlias = Callable[[str, str], None]


class Binned(dict[str, Any]):
    """What `DistributionMeter.compute` returned, marked apart from a user's own dict."""


class Merged(msgspec.Struct):
    """Rows, as dicts and with their numeric points again in columns."""

    steps: NDArray[np.int64]
    times: Floats
    values: list[dict[str, Any]]
    names: Sequence[str]
    offsets: NDArray[np.int64]
    ids: Indices
    numbers: Floats
    low: Floats
    high: Floats
    high_rank: NDArray[np.int32]
    #: The row and name of each `Binned` in `values`.
    binned: list[tuple[int, str]] = []
    from_group: bool = False
    closing: bool = False
    provisional: bool = False
    missing: tuple[int, ...] = ()

    def keep(self, values: dict[str, Any]) -> None:
        """Cut a single row down to `values`, which are some of its own."""
        if len(values) == len(self.values[0]):
            return
        kept = np.array([self.names[index] in values for index in self.ids], np.bool_)
        self.values, self.offsets = [values], np.array([0, kept.sum()])
        self.ids, self.numbers = self.ids[kept], self.numbers[kept]
        self.low, self.high, self.high_rank = self.low[kept], self.high[kept], self.high_rank[kept]
        self.binned = [(0, name) for _, name in self.binned if name in values]


class PlainRows(NamedTuple):
    """Rows of whole windows that all have `names`, with finite numbers and without extremes."""

    names: tuple[str, ...]
    steps: list[int]
    times: list[float]
    values: list[dict[str, Any]]


class Stepped(NamedTuple):
    """Steps of wide windows, merged over ranks but not yet over time. Nothing stores them."""

    names: Sequence[str]
    #: By step, one for each built-in meter that has a value then. ID is its place in `names`.
    cells: Cells


class Begun(msgspec.Struct, frozen=True):
    """The first step since the start or a restart. `step` is None after a fresh start."""

    step: int | None
    #: Where the window that is being continued began, if one is.
    window_start: int | None


class Restarted(msgspec.Struct, frozen=True):
    """All ranks went back to a checkpoint; what follows replaces the steps after `step`."""

    step: int


class Said(msgspec.Struct, frozen=True):
    """A rank's line of text."""

    rank: int
    text: Text


class Noted(msgspec.Struct, frozen=True):
    """A rank's note."""

    rank: int
    note: Note


class AddressedAnswer(msgspec.Struct, frozen=True):
    """An answer, to be sent once the outputs before it are as safe as its topic demands."""

    ranks: list[int]
    topic: Topic
    answer: Answer


Output: TypeAlias = Merged | Stepped | Write | Begun | Restarted | Said | Noted | AddressedAnswer
