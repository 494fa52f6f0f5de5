"""Finding out which rank this is, and building its engine."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from steplog import ranks
from steplog._base.notices import Notices
from steplog._base.threads import Flag
from steplog.runtime.plan import Config, Plan
from steplog.runtime.stream import Stream
from steplog.runtime.waiting import Waiters
from steplog.runtime.worker.engine import Engine, Identity
from steplog.runtime.worker.follower import Follower
from steplog.runtime.worker.leader import Leader
from steplog.runtime.worker.outlet import Outlet
from steplog.runtime.worker.thread import TICK

if TYPE_CHECKING:
    from steplog.runtime.forking import Fork


class RankWatch:
    """Stands in for the engine of a session that has yet to learn its rank.

    The process group may come and go before the session's next call, and only it tells the rank.
    """

    urgent = False

    def __init__(self) -> None:
        self.done = Flag()
        #: In the first process group.
        self.seen: Identity | None = None

    def tick(self) -> float:
        with contextlib.suppress(RuntimeError):  # The group is being destroyed.
            if (link := ranks.find_link()) is not None:
                seen = Identity(ranks.get_rank(), ranks.get_world_size(), link)
                if ranks.find_link() is link:
                    self.seen = seen
                    self.done.set()
        return TICK / 2


def identify(plan: Plan, watch: RankWatch | None) -> Identity:
    if watch is not None:
        watch.done.set()
        if watch.seen is not None and ranks.identity_may_change():
            return watch.seen
    return Identity(0, 1) if plan.local else Identity(ranks.get_rank(), ranks.get_world_size())


def open_engine(
    plan: Plan,
    who: Identity,
    config: Config,
    stream: Stream,
    waiters: Waiters,
    notices: Notices,
    fork: Fork | None,
) -> Engine:
    """On rank 0 of a run, this starts the threads of the store, the mirror and the loggers."""
    if who.rank:
        return Follower(plan, who, stream, waiters, notices)
    outlet = None
    if plan.target is not None:
        from steplog.runtime.forking import cut_off  # here, since it loads the store's reader

        outlet = Outlet(plan, config, who.world_size, notices, fork.origin if fork else None)
        if fork is not None:
            fork.tell(outlet)
        elif plan.target.attached is None and (origin := cut_off(plan.target.dir)):
            outlet.copy_history(origin, origin.path)
    return Leader(plan, who, stream, waiters, notices, outlet)
