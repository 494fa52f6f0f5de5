"""The engine of every rank but 0: posts its messages, and takes the answers."""

from __future__ import annotations

from steplog.merging.protocol.messages import Closed, Write
from steplog.ranks import LinkError, Spoke
from steplog.runtime.worker import wire
from steplog.runtime.worker.engine import MAX_WAITING, Engine
from steplog.runtime.worker.extensions import CALL
from steplog.runtime.worker.thread import TICK

#: Undelivered bytes above which finished steps are held back, and held bytes above which they are
#: coalesced.
_MAX_IN_FLIGHT = 4 * 2**20
_MAX_HELD = 32 * 2**20
#: Seconds that a relay gives its neighbours to catch up with a post of its own.
RELAY_LAG = 0.02


def next_post(now: float, world_size: int) -> float:
    """Return when a rank that posts now may do so again. A node's ranks pick the same moment."""
    interval = min(world_size / 4096, 0.25)
    return (now // interval + 1) * interval


class Follower(Engine):
    """Posts in batches: the more ranks, the longer apart, to spare the store and rank 0."""

    spoke: Spoke | None = None
    _post_at = _listened_at = 0.0
    _closed = _lags = False

    def awaited(self) -> tuple[int, ...]:
        return (0,)

    def _tick(self, now: float) -> float:
        self._do_chores(now)
        more = self._fold()
        if self.spoke is None and self.link is not None:
            node = "" if self.world_size >= self._plan.settings.relay_from else None
            self.spoke = self.link.spoke(self._channel, self.rank, self.world_size, node)
        try:
            self._post(now)
        except LinkError as error:
            # Rank 0 may go as soon as it has the last post. If it goes without, it says so itself.
            if not self.closing or not self._closed or (self.spoke and self.spoke.has_unposted):
                self._notices.tell(
                    f"Rank 0 cannot be reached: {error}. What this rank logs from now on is lost."
                )
            self._stop(f"rank 0 cannot be reached: {error}")
            return TICK
        delivered = self._closed and self.spoke is not None and not self.spoke.backlog
        if self.giving_up or (delivered and not self._waiters):
            self._stop("the run is closed")
        if more or self._lags:
            return 0 if more else RELAY_LAG
        spoke = self.spoke
        if spoke is None or spoke.backlog or spoke.is_relay or self._reducer.has_messages:
            return min(TICK, self._post_at - now) if now < self._post_at else TICK
        return self._plan.settings.rest

    def _stop(self, why: str) -> None:
        spoke, self.spoke = self.spoke, None
        if spoke is not None:
            spoke.close()
        super()._stop(why)

    def _post(self, now: float) -> None:
        spoke, reducer = self.spoke, self._reducer
        with self._folding:
            held = reducer.size
        if held > _MAX_HELD:
            self._notices.say(
                "held",
                "Rank 0 is not taking this rank's steps as fast as they come, so they are "
                "coalesced into wider rows. Totals stay exact.",
            )
            with self._folding:
                reducer.coalesce(8)
        if (spoke.backlog if spoke else 0) + reducer.waiting > MAX_WAITING:
            raise LinkError(f"{MAX_WAITING / 2**30:.0f} GiB are waiting for it")
        if spoke is None:
            return
        lagged, self._lags = self._lags, False
        due = self.urgent or now >= self._post_at
        if due and (spoke.backlog < _MAX_IN_FLIGHT or self.urgent) and (messages := self._take()):
            self._post_at = next_post(now, self.world_size)
            for message in messages:
                if isinstance(message, Write):
                    message.values = wire.packed(message.values)
                self._closed |= isinstance(message, Closed)
            spoke.send(wire.encode(messages))
            if spoke.is_relay and not (lagged or self.urgent):
                self._lags = True
                return
        listens = bool(self.extensions) and spoke.joined and not self._closed
        if listens := listens and now - self._listened_at >= self._plan.settings.listen_every:
            self._listened_at = now
        letters = spoke.pump(listens or bool(self._waiters), self.urgent)
        for answer in map(wire.decode_answer, letters):
            if answer.token.startswith(CALL):
                self.extensions.call("called", topic=answer.token.removeprefix(CALL))
            else:
                self._waiters.deliver(answer)
