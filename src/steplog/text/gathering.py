"""Rank 0's wait for the other ranks' copies of a warning. No threads and no clock of its own."""

from __future__ import annotations

from dataclasses import dataclass, field

from steplog.text.lines import Line

MAX_HELD = 1000


@dataclass(slots=True)
class Gathered:
    line: Line
    step: int
    since: float
    ranks: set[int] = field(default_factory=set)


class WarningPool:
    """A rank's second copy of a warning joins the other ranks' second copies, and so on."""

    def __init__(self, world_size: int, hold: float) -> None:
        self._world_size, self._hold = world_size, hold
        self._held: dict[tuple[str, int, str], list[Gathered]] = {}
        self._size = 0

    def add(self, rank: int, line: Line, step: int, now: float) -> None:
        copies = self._held.setdefault((line.logger, line.level, line.message), [])
        copy = next((copy for copy in copies if rank not in copy.ranks), None)
        if copy is None:
            copies.append(copy := Gathered(line, step, now))
            self._size += 1
        copy.ranks.add(rank)

    @property
    def full(self) -> bool:
        return self._size > MAX_HELD

    def release(self, now: float) -> list[Gathered]:
        """Remove what all ranks have said or has waited long enough; if full, the older half."""
        due, keep = [], MAX_HELD // 2 if self.full else MAX_HELD
        for key, copies in list(self._held.items()):
            while copies and (
                len(copies[0].ranks) == self._world_size
                or now - copies[0].since >= self._hold
                or self._size > keep
            ):
                due.append(copies.pop(0))
                self._size -= 1
            if not copies:
                del self._held[key]
        return sorted(due, key=lambda gathered: gathered.line.time)
