"""One source for each stored name, when ranks disagree. Within a rank, the call raises instead."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from steplog.merging.ledger.catalog import Catalog
from steplog.merging.protocol.outputs import Merged
from steplog.merging.protocol.specs import MAX_NAMES


class Sources:
    """Remembers where each name comes from on the lowest rank that uses it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._claims: dict[str, tuple[int, str]] = {}
        self._disputed: set[str] = set()

    def claim(self, names: Iterable[str], source: str, rank: int) -> None:
        for name in names:
            held = self._claims.get(name)
            if held is None:
                if len(self._claims) < MAX_NAMES:
                    self._claims[name] = (rank, source)
                continue
            winner, loser = sorted([held, (rank, source)])
            self._claims[name] = winner
            if winner[1] != loser[1] and winner[0] != loser[0]:
                self._disputed.add(name)
                if loser[1] == "a meter":
                    self._catalog.mute(name)
                self._catalog.warn(
                    f"conflict {name}",
                    f'"{name}" comes from {winner[1]} on rank {winner[0]} but from {loser[1]} on '
                    f"rank {loser[0]}. Only the first is kept; give the other a name of its own.",
                )

    def kept(self, values: dict[str, Any], source: str) -> dict[str, Any]:
        """Return the values whose names belong to `source`."""
        if not self._disputed:
            return values
        return {
            name: value
            for name, value in values.items()
            if name not in self._disputed or self._claims[name][1] == source
        }

    def keep_group(self, row: Merged, rank: int) -> bool:
        """Claim a group's names and take those it loses out of its row; say whether any is left."""
        self.claim(row.values[0], "a group", rank)
        row.keep(self.kept(row.values[0], "a group"))
        return bool(row.values[0])
