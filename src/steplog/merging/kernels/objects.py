"""The meter object that stands for a spec, and merging the states of such objects."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

from steplog import meters
from steplog.merging.protocol.messages import State
from steplog.merging.protocol.specs import Spec
from steplog.meters import Kind


class RankedGather(meters.BaseMeter):
    """Gathered values, kept apart by rank so that rank order holds over many steps."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, list[Any]] = {}

    def log(self, value: Any, rank: int) -> None:
        self.values.setdefault(rank, []).append(meters.plain(value))

    def compute(self) -> list[Any]:
        return [value for rank in sorted(self.values) for value in self.values[rank]]

    def merge(self, other_state: dict[str, Any]) -> None:
        for rank, values in other_state["values"].items():
            self.values.setdefault(rank, []).extend(values)

    def state_dict(self) -> dict[str, Any]:
        # Logged values are private copies that nothing changes, so they can be shared.
        return {"values": {rank: list(values) for rank, values in self.values.items()}}


def new_meter(spec: Spec) -> meters.BaseMeter:
    """Return an empty meter. Raises `UnknownMeter` for a class this process has not defined."""
    if spec.kind is Kind.GATHER:
        return RankedGather()
    if spec.kind in (Kind.FREQUENCY, Kind.STOPWATCH):  # Timers log their intervals in ms.
        return meters.AverageMeter(spec.round)
    if spec.kind is not Kind.CUSTOM:
        return spec.kind.meter(round=spec.round)
    meter = meters.build(meters.from_json(spec.blueprint))
    if spec.round is not None:
        meter.round = spec.round
    return meter


def _over_steps(spec: Spec, states: Sequence[State]) -> str:
    if len(states) == 1:
        return states[0].json
    meter = new_meter(spec)
    for state in sorted(states, key=lambda state: state.step):
        meters.merge_into(meter, meters.from_json(state.json), over_time=True)
    return meters.to_json(meter.state_dict())


def widen(states: Iterable[State], ends: list[float], specs: dict[int, Spec]) -> list[State]:
    """Merge each rank's steps into spans that stop at `ends`; later steps stay as they are."""
    spans: dict[tuple[int, int, int], list[State]] = {}
    for state in states:
        span = bisect_left(ends, state.step)
        end = int(ends[span]) if span < len(ends) else state.step
        spans.setdefault((state.key, end, state.rank), []).append(state)
    widened = []
    for (key, end, rank), parts in spans.items():
        try:
            widened.append(State(key, end, rank, _over_steps(specs[key], parts)))
        except Exception:  # a user's faulty meter; it is reported when its step is merged
            widened.append(parts[-1]._replace(step=end, json=""))
    return widened
