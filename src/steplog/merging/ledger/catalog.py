"""The meters of one run or group, as rank 0 knows them from the ranks' declarations."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steplog import meters
from steplog.merging.kernels import objects
from steplog.merging.kernels.cells import Floats, Indices
from steplog.merging.protocol.outputs import Warn
from steplog.merging.protocol.specs import MAX_NAMES, Spec
from steplog.meters import Kernel, Kind

#: The "rank" of a spec from a checkpoint, which any live declaration outranks.
CHECKPOINT = math.inf
_PART = "an item of a meter's dict"
_TIMINGS, _MOST_TIMINGS = (Kind.STOPWATCH, Kind.FREQUENCY, Kind.RATE), 1000


class CatalogArrays(NamedTuple):
    """The catalog as arrays."""

    #: All declared keys, ascending; the meter that each feeds (or -1); its replica set (or 0).
    keys: Floats
    meters: Indices
    replica_sets: Indices
    #: By meter: its place in a row, and whether its value needs more than the packed formulas.
    places: Indices
    special: NDArray[np.bool_]


class Catalog:
    """Numbers the names, and settles which declaration of a name counts: the lowest rank's."""

    def __init__(self, warn: Warn, prefix: str = "", timings: set[str] | None = None) -> None:
        self.warn = warn
        #: The stored names of timers and rates. A run's groups add to the run's.
        self.timings = set() if timings is None else timings
        self.prefix = prefix
        #: By meter index. `names` are the stored ones, with the prefix.
        self.specs: list[Spec] = []
        self.names: list[str] = []
        self.by_key: dict[int, Spec] = {}
        #: Meters whose kind has changed, in order. What was accumulated for them is void.
        self.replaced: list[int] = []
        #: The step that the run went back to without a saved state, if it did.
        self.totals_restart_at: int | None = None
        self._indices: dict[str, int] = {}
        self._orders: list[tuple[float, int]] = []
        self._keys: dict[Spec, int] = {}
        self._muted: set[int] = set()
        self._replica_sets: dict[tuple[bytes, bool], int] = {(b"", False): 0}
        self._declarations = 0

    def declare(self, spec: Spec, rank: float) -> int | None:
        """Take note of a declaration; return its meter, or None if its values will not count."""
        if spec not in self._keys:
            self._keys[spec] = key = spec.key()
            self.by_key[key] = spec
            self._replica_sets.setdefault((spec.replicas, spec.nested), len(self._replica_sets))
            self._changed()
            self.warn_of_restarted_total(spec)
        self._declarations += 1
        order = (rank, self._declarations)
        index = self._indices.get(spec.name)
        if index is None:
            return self._add(spec, order)
        held, holder = self.specs[index], self._orders[index][0]
        agrees = spec == held or spec.describe() == held.describe()
        if not agrees:
            self._warn_of_conflict((rank, spec), (holder, held))
        if rank < holder:
            self.specs[index], self._orders[index] = spec, order
            self._changed()
            if not agrees:
                self.replaced.append(index)
                self._check_class(index)
        return index if (agrees or rank < holder) and index not in self._muted else None

    def part(self, index: int, key: str) -> int | None:
        """Return the meter index under which one item of a dict-valued meter is stored."""
        whole = self.specs[index]
        spec = Spec(f"{whole.name}/{key}", Kind.CUSTOM, priority=whole.priority, meter_class=_PART)
        found = self._indices.get(spec.name)
        if found is None:
            return self._add(spec, self._orders[index], check=False)
        if self.specs[found].meter_class == _PART:
            return found
        self.warn(
            f"part {self.names[found]}",
            f'The item "{key}" of "{self.names[index]}" is not stored: another meter has its name.',
        )
        return None

    def is_meter(self, name: str) -> bool:
        """Say whether `name` is a meter's own, and not that of one item of its value."""
        return self.specs[self._indices[name]].meter_class != _PART

    def mute(self, name: str) -> None:
        """Let no more values of `name` count."""
        if (index := self._indices.get(name)) is not None and index not in self._muted:
            self._muted.add(index)
            self.replaced.append(index)
            self._changed()

    def _add(self, spec: Spec, order: tuple[float, int], check: bool = True) -> int | None:
        if len(self.specs) >= MAX_NAMES:
            self.warn(
                "too many names",
                f'The ranks together use more than {MAX_NAMES:,} names; "{self.prefix}{spec.name}" '
                "and later new ones are not stored.",
            )
            return None
        index = self._indices[spec.name] = len(self.specs)
        self.specs.append(spec)
        self.names.append(self.prefix + spec.name)
        if spec.kind in _TIMINGS and len(self.timings) < _MOST_TIMINGS:
            self.timings.add(self.names[-1])
        self._orders.append(order)
        self._changed()
        if check:
            self._check_class(index)
        return None if index in self._muted else index

    def _check_class(self, index: int) -> None:
        spec = self.specs[index]
        self._muted.discard(index)
        if spec.kind is Kind.CUSTOM:
            try:
                objects.new_meter(spec)
            except meters.UnknownMeter:
                self._muted.add(index)
                self.warn(
                    f"unknown {spec.meter_class}",
                    f'"{self.names[index]}" is not stored: rank 0 has not defined the meter class '
                    f"{spec.meter_class}. Define or import it on every rank before logging.",
                )
            except Exception as error:
                self._muted.add(index)
                self.report(index, error)

    def warn_of_restarted_total(self, spec: Spec) -> None:
        if self.totals_restart_at is not None and not spec.reset:
            self.warn(
                "totals restart",
                f'Totals (reset=False) such as "{spec.name}" restart from nothing after step '
                f"{self.totals_restart_at}, since rewind() has no saved meters. To keep them, save "
                "run.state_dict() and call load_state_dict().",
            )

    def report(self, index: int, error: Exception) -> None:
        """Warn that a user's meter raised."""
        name = self.names[index]
        self.warn(
            f"meter {name}",
            f'The meter of "{name}" raised {error!r} on rank 0; its values may be missing.',
        )

    def _warn_of_conflict(self, *sides: tuple[float, Spec]) -> None:
        (low, kept), (high, lost) = sorted(sides, key=lambda side: side[0])
        other = "in the checkpoint" if high == CHECKPOINT else f"on rank {high}"
        self.warn(
            f"conflict {self.prefix}{kept.name}",
            f'"{self.prefix}{kept.name}" is logged as {kept.describe()} on rank {low} but as '
            f"{lost.describe()} {other}. Only the values logged as {kept.describe()} are kept; "
            "give the other a name of its own.",
        )

    def _changed(self) -> None:
        self.__dict__.pop("tables", None)

    def meter_of(self, spec: Spec) -> int:
        """Return the meter that values declared with `spec` feed, or -1."""
        index = self._indices.get(spec.name, -1)
        if index < 0 or index in self._muted:
            return -1
        held = self.specs[index]
        return index if held is spec or held.describe() == spec.describe() else -1

    def replica_set(self, spec: Spec) -> int:
        return self._replica_sets[spec.replicas, spec.nested]

    @cached_property
    def tables(self) -> CatalogArrays:
        keys = sorted(self.by_key)
        declared = [self.by_key[key] for key in keys]
        shown = sorted(
            range(len(self.specs)), key=lambda i: (-self.specs[i].priority, self._orders[i])
        )
        special = [
            spec.round is not None or not spec.reset or spec.kind.kernel is Kernel.SUM
            for spec in self.specs
        ]
        return CatalogArrays(
            np.array(keys, np.float64),
            np.array([self.meter_of(spec) for spec in declared], np.intp),
            np.array([self.replica_set(spec) for spec in declared], np.intp),
            np.argsort(np.array(shown, np.intp)),
            np.array(special, np.bool_),
        )

    def nested_sets(self) -> dict[int, int]:
        """Return the rank mask of each replica set that comes from nested process groups."""
        return {
            number: int.from_bytes(mask, "little")
            for (mask, nested), number in self._replica_sets.items()
            if nested
        }


@lru_cache(maxsize=64)
def classes_of(masks: tuple[int, ...]) -> list[int]:
    """For each mask, return the position of the first mask that overlaps link it to."""
    unions: dict[int, int] = {}
    for position, mask in enumerate(masks):
        linked = [first for first, union in unions.items() if union & mask]
        for first in linked:
            mask |= unions.pop(first)
        unions[min(linked, default=position)] = mask
    return [next(first for first, union in unions.items() if union & mask) for mask in masks]
