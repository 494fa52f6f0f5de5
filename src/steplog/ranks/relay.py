"""One rank of each node posts the frames of its neighbours, which spares the store's server.

The relay is only a shortcut. A neighbour keeps its frames until the relay says that they are in the
store. If that takes too long it posts them itself, and the hub drops what comes twice. So a relay
that dies or hangs delays its node once, and is the only rank to fall silent.

The ranks of a node meet at a datagram socket in Linux's abstract namespace, named for the channel.
The first to bind it is the relay, and when that one is gone, the next to notice. No call waits.
"""

import contextlib
import math
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

#: Of the frames in one datagram. A rank that has more posts them itself.
MAX_BYTES = 64 << 10
#: Seconds that a neighbour waits for the relay's word, and then does without the relay.
PATIENCE, DISTRUST = 0.5, 30.0

_NUMBER = struct.Struct("<Q")  # Of the frame after those handed over, or after those posted.
_SENDER = struct.Struct("3I")  # Linux's `ucred`: process, user and group.
_MAX_GATHERED = 32


class HandedOver(NamedTuple):
    """A neighbour's frames."""

    address: bytes
    end: int
    frames: bytes


class NodeSocket:
    """A rank's place on its node: the relay's, or a neighbour's. Making it may raise OSError."""

    def __init__(self, name: str) -> None:
        self._address = b"\0" + name.encode()
        self._waiting_since: float | None = None
        self._awaited = 0
        self._distrusted_until = -math.inf
        self._open()

    def _open(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        try:
            self._socket.bind(self._address)
            self.is_relay = True
        except OSError:
            self._socket.bind("")  # Any free name.
            self.is_relay = False

    def close(self) -> None:
        self._socket.close()

    def _received(self) -> Iterator[HandedOver]:
        """Yield what has come from processes of this user."""
        with contextlib.suppress(OSError):  # which is how it says that there is no more
            for _ in range(_MAX_GATHERED):
                data, extra, _, address = self._socket.recvmsg(
                    _NUMBER.size + MAX_BYTES, socket.CMSG_SPACE(_SENDER.size)
                )
                is_ours = extra and _SENDER.unpack(extra[0][2])[1] == os.getuid()
                if is_ours and address and len(data) >= _NUMBER.size:
                    yield HandedOver(address, _NUMBER.unpack_from(data)[0], data[_NUMBER.size :])

    # The relay.

    def gather(self) -> list[HandedOver]:
        return list(self._received())

    def confirm(self, handed: HandedOver) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendto(_NUMBER.pack(handed.end), handed.address)

    # A neighbour.

    def confirmed(self) -> int:
        """Return how many of this rank's frames the relay has newly said are in the store."""
        return max((word.end for word in self._received()), default=0)

    def hand_over(self, frames: list[bytes], first: int, now: float) -> bool:
        """Take all undelivered frames, from number `first` on. False if the rank must post them."""
        if self._waiting_since is not None and first < self._awaited:
            if now - self._waiting_since < PATIENCE:
                return True
            self._distrusted_until = now + DISTRUST
        self._waiting_since = None
        if now < self._distrusted_until:
            return False
        end = first + len(frames)
        try:
            self._socket.sendto(b"".join([_NUMBER.pack(end), *frames]), self._address)
        except ConnectionRefusedError:
            with contextlib.suppress(OSError):
                self.close()
                self._open()
            return False
        except OSError:  # Its queue is full.
            return False
        self._waiting_since, self._awaited = now, end
        return True
