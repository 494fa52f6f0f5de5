"""Letting a thread have the GIL that it cannot get by itself.

A thread that waits for the GIL asks for it after 5 ms in which nobody has let go of it. A loop that
lets go more often, but too briefly for the other to wake, as `print` does, can so keep it for
seconds. Hence a thread notes when it is due to run, and `step()` sleeps briefly if one is late.
"""

from __future__ import annotations

import math
import time

from steplog._base.process import at_fork

#: Seconds after which a thread is late, that it is given, and between tries that do not help.
_LATE, _GIVEN, _LONGEST_PAUSE = 0.002, 0.0005, 1.0

#: The monotonic time from which `give_way` has something to do.
late_at = math.inf
_expected: dict[Turn, float] = {}


class Turn:
    """One thread's. Any thread may call, also from a signal handler."""

    def __init__(self) -> None:
        #: Until the next try, and the monotonic time of that.
        self.pause = self.next_try = 0.0

    def expect(self, moment: float) -> None:
        """The thread should run by this monotonic time, or by one that was given before."""
        _expected.setdefault(self, max(moment + _LATE, self.next_try))
        _update()

    def take(self) -> None:
        """The thread is running."""
        if _expected.pop(self, None) is not None:
            _update()


def _update() -> None:
    global late_at
    late_at = min(_expected.copy().values(), default=math.inf)


def give_way() -> None:
    """Sleep a moment. A thread that does not run even so is blocked, and gets fewer tries."""
    now = time.monotonic()
    if late := {turn: at for turn, at in _expected.copy().items() if at <= now}:
        time.sleep(_GIVEN)
    for turn, at in late.items():
        if _expected.get(turn) == at:
            turn.pause = min(2 * turn.pause + _GIVEN, _LONGEST_PAUSE)
            _expected[turn] = turn.next_try = now + turn.pause
        else:
            turn.pause = 0.0
    _update()


at_fork(after_in_child=_expected.clear)
