"""A run that opened in a lone process, which then turns out to be one of several ranks."""

from __future__ import annotations

from steplog import ranks
from steplog.recording import process
from steplog.recording.extensions import Extension
from steplog.recording.leader import Leader


class LateRanks(Extension):
    """Takes in the ranks that Lightning starts. Of others, it can only warn."""

    topic = "late ranks"

    def tick(self, now: float) -> None:
        session, leader = self.session, self.session.engine
        if session.local or not isinstance(leader, Leader) or leader.world_size > 1:
            return
        if (size := ranks.ranks_started_here()) > 1:
            leader.extensions.call("closed")
            leader.grow(size, process.next_channel("run"))
            for make in session.extension_factories:
                leader.extensions.add(make(session))
        elif session.stepped and ranks.find_link() and (size := ranks.get_world_size()) > 1:
            session.notices.say(
                "late ranks",
                f"This run opened as a single process, which is now one of {size} ranks, so it "
                "holds only this rank's values. Open it after init_process_group, or pass "
                "local=True to Run() if only this rank opens it.",
            )
