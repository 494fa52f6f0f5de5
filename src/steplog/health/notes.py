"""What each rank's monitor tells rank 0's."""

from __future__ import annotations

from typing import NamedTuple

import msgspec


class _HealthNote(msgspec.Struct, tag=True, array_like=True):
    pass


class Sample(_HealthNote):
    """System figures, by series name."""

    values: dict[str, float]


class Timings(_HealthNote):
    """By name, the total milliseconds and the number of timed intervals since the last note."""

    sections: dict[str, tuple[float, float]]


class First(NamedTuple):
    """A rank's first NaN or infinity under one name."""

    step: int
    value: float
    #: How many names the rank had used before this one.
    place: int
    #: Whether it showed when a group was left, which the other ranks may have yet to do.
    on_leaving: bool


class NonFinite(_HealthNote):
    """By name, in the order logged."""

    firsts: dict[str, First]
    era: int


class Whereabouts(_HealthNote):
    """What a rank is doing during a stall."""

    stack: str
    #: "group" and "slow" (compiling, or saving a checkpoint) explain a pause; "" does not.
    excuse: str


encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Sample | Timings | NonFinite | Whereabouts).decode
