"""The keys and byte formats that a hub and its spokes share.

Joining. A store can outlive a restart, so all traffic lies under a random prefix that the hub
picks. A spoke appends its rank and a nonce to `hello`; the hub answers with nonce and prefix.

To rank 0. Spokes append numbered frames to the inbox that `epoch` selects, up to a byte budget
for each epoch, which bounds the store while rank 0 stalls. The hub advances the epoch, then reads
and deletes the old inbox. So an append is safe if the epoch is unchanged after it; otherwise the
spoke repeats it, and the hub drops what it has seen. The hub also answers a repeat with a receipt,
so a spoke that always loses this race still advances. Each append starts at a rank's first frame
that may be missing, so it does not matter who makes it: see `relay`.

From rank 0. Each rank has numbered letters, which it reads, deletes and counts in `taken`. A large
message is stored once, as a parcel that the letters point to and its last reader deletes.
"""

import struct
from typing import Protocol

HELLO = struct.Struct("<I16s")  # rank, nonce
FRAME = struct.Struct("<IQIB")  # rank, sequence number, payload size, kind
LETTER = struct.Struct("<QQII")  # frames received; the parcel's number, pieces and readers

# Kinds of frame: a message; a piece with more to come; a last piece; a sign of having joined.
WHOLE, PIECE, LAST_PIECE, JOINED = range(4)

MAX_WRITE = 4 << 20  # TCPStore resets a connection that sends a value over 8 MiB.
MAX_LETTER = 16 << 10


class Keys(Protocol):
    """A key-value store whose operations are atomic, ordered, and never wait for a key.

    Two things are not promised: `write` may set its items one by one, in their order; and appends
    keep their order only among those of one writer.
    """

    def exists(self, key: str) -> bool: ...
    def read(self, key: str) -> bytes | None: ...
    def write(self, items: dict[str, bytes]) -> None: ...
    def append(self, key: str, value: bytes) -> None: ...
    def add(self, key: str, amount: int) -> int: ...
    def delete(self, key: str) -> None: ...


def epoch_budget(world_size: int) -> int:
    return max(64 << 10, (32 << 20) // world_size)


def hello_key(channel: str) -> str:
    return f"steplog/{channel}/hello"


def answer_key(channel: str, rank: int) -> str:
    return f"steplog/{channel}/answer/{rank}"


class Names:
    """The keys under one hub's prefix."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.epoch = f"{prefix}/epoch"
        self.taken = f"{prefix}/taken"

    def inbox(self, epoch: int) -> str:
        return f"{self.prefix}/inbox/{epoch % 2}"

    def receipt(self, rank: int) -> str:
        return f"{self.prefix}/receipt/{rank}"

    def letter(self, rank: int, number: int) -> str:
        return f"{self.prefix}/letter/{rank}/{number}"

    def pieces(self, parcel: int, count: int) -> list[str]:
        return [f"{self.prefix}/parcel/{parcel}/{index}" for index in range(count)]

    def readers(self, parcel: int) -> str:
        return f"{self.prefix}/parcel/{parcel}/readers"
