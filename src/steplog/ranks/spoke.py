"""The end of a channel on every rank but 0. `wire` describes the protocol.

A frame stays queued until its delivery is certain. Counting letters as taken is a pump's last
store call, because rank 0 may exit, and the store with it, as soon as it sees the count.
"""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable

from steplog.ranks import relay, wire
from steplog.ranks.transport import LinkError

_APPENDS_PER_PUMP = 8
_EMPTY_PUMPS_PER_CHECK = 16  # How often a spoke that awaits a letter looks for a closed channel.
_CLOSED = "rank 0 has closed the channel"


class StoreSpoke:
    """`transport.Spoke` on a key-value store."""

    def __init__(
        self, keys: wire.Keys, channel: str, rank: int, world_size: int, node: str | None = None
    ) -> None:
        if not 0 < rank < world_size:
            raise ValueError(f"Expected a rank from 1 to {world_size - 1}, got {rank}.")
        self._keys = keys
        self._channel = channel
        self._rank = rank
        self._nonce: bytes | None = None
        self._names: wire.Names | None = None
        self._node_name = node
        self._node: relay.NodeSocket | None = None
        self._neighbours: set[bytes] = set()

        self._budget = wire.epoch_budget(world_size)
        self._frames: deque[bytes] = deque()
        self._delivered = 0  # The sequence number of the first queued frame.
        self._posted = 0  # That of the first frame that this spoke has never appended.
        self._epoch = 0
        self._spent = 0
        self.backlog = 0

        self._letters = 0
        self._empty_pumps = 0

    @property
    def has_unposted(self) -> bool:
        return bool(self._frames) and self._posted < self._delivered + len(self._frames)

    @property
    def joined(self) -> bool:
        return self._names is not None

    @property
    def is_relay(self) -> bool:
        return self._node is not None and self._node.is_relay

    def close(self) -> None:
        if self._node is not None:
            self._node.close()

    def send(self, message: bytes) -> None:
        size = min(self._budget, wire.MAX_WRITE) - wire.FRAME.size
        if len(message) <= size:
            self._queue(wire.WHOLE, message)
            return
        for start in range(0, len(message), size):
            kind = wire.PIECE if start + size < len(message) else wire.LAST_PIECE
            self._queue(kind, message[start : start + size])

    def pump(self, expecting: bool, urgent: bool = False) -> list[bytes]:
        gathered = []
        if (node := self._node) is not None and node.is_relay:
            gathered = node.gather()
        elif node is not None and self._frames:
            self._confirm(node.confirmed())
        if not (self._frames or gathered or expecting):
            return []
        names = self._names or self._join()
        if names is None:
            return []
        if gathered or (self._frames and (urgent or not self._hand_over())):
            self._post(names, gathered)
        return self._collect(names) if expecting else []

    def _hand_over(self) -> bool:
        """Leave the frames to the node's relay, if it can have them."""
        node = self._node
        if node is None or node.is_relay or self.backlog > relay.MAX_BYTES:
            return False
        return node.hand_over(list(self._frames), self._delivered, time.monotonic())

    def _queue(self, kind: int, payload: bytes) -> None:
        number = self._delivered + len(self._frames)
        self._frames.append(wire.FRAME.pack(self._rank, number, len(payload), kind) + payload)
        self.backlog += len(self._frames[-1])

    def _confirm(self, delivered: int) -> None:
        while self._delivered < delivered:
            self.backlog -= len(self._frames.popleft())
            self._delivered += 1

    def _join(self) -> wire.Names | None:
        if self._nonce is None:
            self._nonce = os.urandom(16)
            greeting = wire.HELLO.pack(self._rank, self._nonce)
            self._keys.append(wire.hello_key(self._channel), greeting)
        key = wire.answer_key(self._channel, self._rank)
        answer = self._keys.read(key)
        if answer is None or not answer.startswith(self._nonce):
            return None
        self._keys.delete(key)
        self._names = wire.Names(answer.removeprefix(self._nonce).decode())
        if self._node_name is not None:
            with contextlib.suppress(OSError):
                self._node = relay.NodeSocket(f"{self._names.prefix}/{self._node_name}")
        if not self._frames:
            self._queue(wire.JOINED, b"")
        return self._names

    def _post(self, names: wire.Names, gathered: list[relay.HandedOver]) -> None:
        """Append own frames and neighbours'. Those that find no room are left to their ranks."""
        self._follow_epoch(names)
        self._neighbours.update(each.address for each in gathered)
        for _ in range(_APPENDS_PER_PUMP):
            room = min(self._budget * (1 + len(self._neighbours)) - self._spent, wire.MAX_WRITE)
            batch = _fitting([each.frames for each in gathered], room)
            del gathered[len(batch) :]
            own = _fitting(self._frames, room - sum(map(len, batch)))
            if not (batch := batch + own):
                return
            epoch = self._epoch
            self._keys.append(names.inbox(epoch), b"".join(batch))
            self._spent += sum(map(len, batch))
            self._posted = max(self._posted, self._delivered + len(own))
            self._follow_epoch(names)
            if self._epoch == epoch:
                self._confirm(self._delivered + len(own))
                while self._node is not None and gathered:
                    self._node.confirm(gathered.pop())
            else:
                self._confirm(int(self._keys.read(names.receipt(self._rank)) or 0))

    def _follow_epoch(self, names: wire.Names) -> None:
        value = self._keys.read(names.epoch)
        if value is None:
            self._keys.delete(names.inbox(self._epoch))  # A late append would have remade it.
            raise LinkError(_CLOSED)
        if int(value) != self._epoch:
            self._epoch, self._spent = int(value), 0

    def _collect(self, names: wire.Names) -> list[bytes]:
        messages = []
        while (letter := self._keys.read(names.letter(self._rank, self._letters))) is not None:
            delivered, parcel, count, readers = wire.LETTER.unpack_from(letter)
            self._confirm(delivered)
            if count:
                messages.append(self._open_parcel(names, parcel, count, readers))
            else:
                messages.append(letter[wire.LETTER.size :])
            self._keys.delete(names.letter(self._rank, self._letters))
            self._letters += 1
        if not messages:
            self._empty_pumps += 1
            if self._empty_pumps % _EMPTY_PUMPS_PER_CHECK == 0:
                self._follow_epoch(names)
            return messages
        # If the store is gone by now, the messages are still good; the next call reports it.
        with contextlib.suppress(LinkError):
            self._keys.add(names.taken, len(messages))
        return messages

    def _open_parcel(self, names: wire.Names, parcel: int, count: int, readers: int) -> bytes:
        keys = names.pieces(parcel, count)
        pieces = []
        for key in keys:
            if (piece := self._keys.read(key)) is None:
                raise LinkError(_CLOSED)
            pieces.append(piece)
        if self._keys.add(names.readers(parcel), 1) == readers:
            for key in (*keys, names.readers(parcel)):
                self._keys.delete(key)
        return b"".join(pieces)


def _fitting(pieces: Iterable[bytes], room: int) -> list[bytes]:
    """Return the leading pieces that have room."""
    found = []
    for piece in pieces:
        room -= len(piece)
        if room < 0:
            break
        found.append(piece)
    return found
