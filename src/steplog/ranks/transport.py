"""The interface that carries bytes between rank 0 (the hub) and the other ranks (the spokes).

Messages of any size arrive whole, exactly once, and in order for each pair of ranks. No method
waits for another rank, either end may be made first, and all calls come from one thread.
"""

from collections.abc import Iterable
from typing import Protocol


class LinkError(Exception):
    """The channel carries nothing more: its store has failed, or rank 0 has closed it."""


class Hub(Protocol):
    """Rank 0's end of a channel."""

    def poll(self) -> list[tuple[int, bytes]]:
        """The messages that have arrived, each with its sender's rank."""

    def send(self, ranks: Iterable[int], message: bytes) -> None:
        """Queue a message for each of `ranks`, whether or not they have joined yet."""

    def flush(self) -> None:
        """Write what `send` has queued."""

    def all_read(self) -> bool:
        """Whether the spokes have taken everything sent, so that the store may go away."""

    def close(self) -> None:
        """Delete the channel's keys, unread messages included."""


class Spoke(Protocol):
    """Another rank's end of a channel."""

    @property
    def backlog(self) -> int:
        """Bytes not yet certainly delivered. The sender bounds its memory by watching this."""

    @property
    def has_unposted(self) -> bool:
        """Whether some message has certainly not reached the store."""

    @property
    def joined(self) -> bool:
        """Whether rank 0 has answered this spoke's greeting."""

    @property
    def is_relay(self) -> bool:
        """Whether it posts for its node, and so must be pumped even with nothing of its own."""

    def send(self, message: bytes) -> None:
        """Queue a message for rank 0."""

    def pump(self, expecting: bool, urgent: bool = False) -> list[bytes]:
        """Move what can be moved and, if `expecting`, return rank 0's messages.

        What is `urgent` takes no detour. With nothing to move and not `expecting`, this does not
        touch the store.
        """

    def close(self) -> None:
        """Leave the node's other ranks to themselves."""
