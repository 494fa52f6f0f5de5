"""Requests that rank 0 cannot answer yet."""

from __future__ import annotations

import msgspec

from steplog.merging.protocol.messages import Answer, Topic
from steplog.merging.protocol.outputs import AddressedAnswer


class WaitingAsk(msgspec.Struct):
    """One request, from any number of ranks."""

    token: str
    topic: Topic
    since: float
    ranks: list[int] = []
    _told: tuple[int, tuple[int, ...]] = (0, ())

    def answer(self, values: str = "", error: str = "") -> AddressedAnswer:
        return AddressedAnswer(self.ranks, self.topic, Answer(self.token, values, error=error))

    def notice(self, awaited: tuple[int, ...]) -> list[AddressedAnswer]:
        """Tell the askers whom they are waiting for, unless they all know."""
        told, self._told = self._told, (len(self.ranks), awaited)
        if told == self._told or not awaited:
            return []
        return [AddressedAnswer(list(self.ranks), self.topic, Answer(self.token, awaited=awaited))]
