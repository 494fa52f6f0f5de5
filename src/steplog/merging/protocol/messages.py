"""What ranks tell rank 0, in order, and what it answers."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from steplog.merging.protocol.specs import Spec

Topic: TypeAlias = Literal["compute", "state", "flush", "save", "final", "group"]
Status: TypeAlias = Literal["finished", "failed", "interrupted"]

#: The step of a group's values that no `step()` ended. It lies beyond every real step, and is the
#: same on all ranks, wherever each of them stands when it leaves the group.
UNFINISHED = 2**53


class GroupId(NamedTuple):
    """A group as all ranks know it."""

    path: str
    #: How often this path had been entered, from 1.
    entry: int
    #: The only rank in a local group; -1 for a group that all ranks enter.
    owner: int = -1


class State(NamedTuple):
    """The state of a meter object over one step of one rank."""

    key: int
    step: int
    rank: int
    json: str


class _Tagged(msgspec.Struct, tag=True, array_like=True, omit_defaults=True, gc=False):
    pass


class Values(_Tagged):
    """Finished steps of the run (`group` is None), or of a group that is open.

    `cells` and `marks` are float64, cell after cell, so that many messages join into one array.
    """

    group: GroupId | None
    #: The lowest step that this message holds data of, and the sender's last finished step.
    first: int
    passed: int
    cells: bytes
    marks: bytes = b""
    specs: tuple[Spec, ...] = ()
    states: tuple[State, ...] = ()


class DenseSteps(_Tagged):
    """Finished steps of the run that all have the same meters, as `dense` packs them."""

    passed: int
    #: Empty if it is that of the sender's last such message.
    layout: bytes
    lines: bytes
    specs: tuple[Spec, ...] = ()


class Left(_Tagged):
    """The sender has left a group, and has sent all its values."""

    group: GroupId
    step: int
    time: float
    seconds: float
    failed: bool = False


class Release(_Tagged):
    """The sender will not ask for this group's result."""

    group: GroupId


class Write(_Tagged):
    """Finished values for `step`, written when the sender had finished step `after`."""

    step: int
    after: int
    time: float
    values: dict[str, Any]


class Text(_Tagged):
    """A line for the run's log."""

    time: float
    step: int
    level: str
    logger: str
    message: str
    #: How many of its rank's restarts it must not be stored ahead of.
    era: int = 0


class Note(_Tagged):
    """Anything else for rank 0, which merging passes on unread."""

    topic: str
    payload: bytes


class Ask(_Tagged):
    """A request, about the sender's last finished step or about a group.

    Ranks that ask the same thing use the same `token`, so one answer serves them all.
    """

    token: str
    topic: Topic
    group: GroupId | None = None


class Restart(_Tagged):
    """The sender goes on from `step`. Rank 0 adds the checkpoint's meters, if it has any."""

    step: int
    meters: str | None = None


class Closed(_Tagged):
    """The sender will take no more steps."""

    status: Status
    #: The traceback, as a line for the run's log.
    error: Text | None = None
    #: The training clock in ns; the sender's reducer turns it into seconds since its last step.
    elapsed: float = 0.0
    #: An exception or a signal ended it, so the values of an unfinished step are only a part.
    cut_short: bool = False
    time: float = 0.0


Message: TypeAlias = (
    Values | DenseSteps | Left | Release | Write | Text | Note | Ask | Restart | Closed
)


class Answer(msgspec.Struct, array_like=True):
    """Rank 0's reply to an `Ask`, or, with `awaited`, word of whom it is waiting for."""

    token: str
    #: Computed values, and the checkpoint's meters, as JSON.
    values: str = ""
    meters: str = ""
    error: str = ""
    awaited: tuple[int, ...] = ()
    #: The step that `meters` is of. A signal handler may ask in the middle of `step()`.
    step: int = 0
