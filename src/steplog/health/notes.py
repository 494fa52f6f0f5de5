"""What each rank's monitor tells rank 0's."""

from __future__ import annotations

import msgspec


class _Note(msgspec.Struct, tag=True, array_like=True):
    pass


class Sample(_Note):
    """System figures, by series name."""

    values: dict[str, float]


class Timings(_Note):
    """By name, the total milliseconds and the number of timed intervals since the last note."""

    sections: dict[str, tuple[float, float]]


class NonFinite(_Note):
    """By name, the step and the value of this rank's first NaN or infinity."""

    firsts: dict[str, tuple[int, float]]


class Whereabouts(_Note):
    """What a rank is doing during a stall."""

    stack: str
    #: "group" and "slow" (compiling, or saving a checkpoint) explain a pause; "" does not.
    excuse: str


encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Sample | Timings | NonFinite | Whereabouts).decode
