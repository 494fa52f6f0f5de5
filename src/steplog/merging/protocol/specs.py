"""What a rank declares about a meter before it sends values for it."""

from __future__ import annotations

import hashlib

import msgspec

from steplog.meters import Kind

MAX_NAMES = 100_000


class Spec(msgspec.Struct, frozen=True, array_like=True):
    """One meter of one run or group."""

    name: str
    kind: Kind
    round: int | None = None
    reset: bool = True
    priority: float = 100
    #: For `Kind.CUSTOM`: the class's registered name, and its blueprint as JSON.
    meter_class: str = ""
    blueprint: str = ""
    #: A little-endian bit mask of the ranks that hold the same data, or empty.
    replicas: bytes = b""
    #: Whether `replicas` joins several process groups, and so names only part of its class.
    nested: bool = False

    def describe(self) -> str:
        """Say what must agree wherever this name is logged."""
        what = self.meter_class or self.kind.name.lower()
        return what if self.reset else f"{what} with reset=False"

    def key(self) -> int:
        """Return a number, exact in a float64, that every rank derives alike without talking."""
        identity = (self.name, self.describe(), self.replicas, self.nested)
        digest = hashlib.blake2b(msgspec.msgpack.encode(identity), digest_size=7).digest()
        return int.from_bytes(digest, "big") >> 3
