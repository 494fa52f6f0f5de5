"""Which series are unusual, from when, and how much. docs/layers.md states the rules.

A series is judged by the logarithm of its size, against its own recent past and its own noise.
All is computed on a grid, a thousand series at a time; only the exact steps are read from the run.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from steplog.analysis.best import direction_of
from steplog.analysis.findings.names import role_of
from steplog.analysis.health.verdicts import was_judged
from steplog.store.read.bulk.blocks import LAST_STEP, Wanted, visible_blocks
from steplog.store.read.bulk.grid import Grid
from steplog.store.read.snapshot import Snapshot

_ROWS = 1024
_WINDOW, _STRIDE = 16, 4  # The level is the median of so many cells, found anew after so many.
_FEWEST_CELLS = 8
_SPREADS = 5  # That a rise must clear, beside the factor that follows.
_RISE, _LOSS_RISE = math.log(3), math.log(1.5)
_DRIFT = math.log(20)  # A slow rise, over the lowest level at which the series had settled.
_SCHEDULED = math.log(100)  # A lasting rise of a series that has no noise.
_COLLAPSE = math.log(1e4)
_SETTLED = math.log(1.1)  # The most that a settled level rises from one window to the next.
_HABIT, _HABIT_SIZE = 4, math.log(30)  # So many like spikes are a habit, if small or regular.
_ZERO = np.float32(-100)  # Stands for the logarithm of 0.
_NEAR = 2  # Cells between findings that belong together.
# Scores are powers of ten: a spike to a hundred times the level has 2.
_LASTING, _COLLAPSED, _NAN_ONCE, _NAN_TO_THE_END = 1, 3, 2, 100
_WEIGHTY = 1.5  # From this score on, a finding may be the cause of any other.

_LOSS = re.compile(r"(?i)loss(?![_ ]?(scale|weight|coef))")
_RATE = re.compile(r"(?i)(?<![a-z])(lr|learning[_ ]?rate)(?![a-z])")


@dataclass
class Anomaly:
    name: str
    kind: str  # spike, blowup, collapse or nonfinite
    score: float
    step: int  # At which it begins.
    end: int  # About where it is over.
    value: float | None = None  # The furthest finite value, and its size over the level before.
    times: float | None = None
    follows: str | None = None  # The series that went wrong first, at about that time.
    tied: int = 0  # How many others began at the same step, if this one leads.
    stays: bool = False  # It is not finite up to its last point.


class _Onset(NamedTuple):
    """An anomaly, and how to find its first step: the first in that cell to pass a limit."""

    anomaly: Anomaly
    row: int
    last: int  # The cell's last step.
    below: float = -math.inf
    above: float = math.inf
    prior: float = 0  # How far the series rose at any time, which decides ties.


def anomalies(run: Snapshot, grid: Grid, names: Sequence[str]) -> list[Anomaly]:
    """At most one for each row of `grid`, the most telling first. Use it inside `read`."""
    onsets: list[_Onset] = []
    grid = _without_skipped_steps(run, grid, names)
    for start in range(0, len(names), _ROWS):
        rows = slice(start, start + _ROWS)
        onsets += _Profiles(grid.take(rows), names[rows], start).onsets()
    _find_steps(run, onsets)
    return _ranked(onsets, grid)


def _without_skipped_steps(run: Snapshot, grid: Grid, names: Sequence[str]) -> Grid:
    """If a gradient norm's NaNs were no finding, the health checks put them down to a scaler."""
    spoilt = np.flatnonzero(grid.bad.any(axis=1)).tolist()
    norms = [row for row in spoilt if role_of(names[row]) == "gradient"]
    if not norms or not was_judged(run):
        return grid
    told = {event.name for event in run.events() if event.kind == "nonfinite"}
    bad = grid.bad.copy()
    bad[[row for row in norms if names[row] not in told]] = False
    return replace(grid, bad=bad)


class _Profiles:
    """Some rows of a grid, with the cells that have a finite value moved to the left."""

    def __init__(self, grid: Grid, names: Sequence[str], start: int) -> None:
        self.grid, self.names, self.start = grid, names, start
        empty = np.isnan(grid.high)
        self.count = grid.columns - empty.sum(axis=1)
        width = -(-max(int(self.count.max()), _WINDOW) // _STRIDE) * _STRIDE
        order = np.argsort(empty, axis=1, kind="stable")
        at = np.minimum(np.arange(width), np.maximum(self.count - 1, 0)[:, None])
        self.columns = np.take_along_axis(order, at, 1)  # The last one fills the row up.
        self.real = np.arange(width) < self.count[:, None]
        cells = self.columns + grid.columns * np.arange(len(names))[:, None]
        self.low, self.high = (
            np.nan_to_num(t.take(cells), copy=False) for t in (grid.low, grid.high)
        )
        with np.errstate(divide="ignore"):
            self.size = np.maximum(np.log(np.maximum(self.high, -self.low)), _ZERO)
        self.is_loss = np.array([bool(_LOSS.search(name)) for name in names])
        self._measure()

    def _measure(self) -> None:
        size, count = self.size, self.count
        ranked = np.sort(self._windows(), axis=2)
        level, least = (ranked[..., 7] + ranked[..., 8]) / 2, ranked[..., 0]
        spread = ranked[..., 13] - level  # One standard deviation, for normal noise.
        judged = np.arange(0, size.shape[1], _STRIDE) < count[:, None]
        usual = np.sort(np.where(judged, spread, np.inf), axis=1)
        usual = usual[np.arange(len(size)), np.maximum(judged.sum(axis=1) - 1, 0) // 2, None]
        # The fewer cells a spread was taken from, the less it is trusted.
        margin = (_SPREADS * (1 + 16 / np.maximum(count, 1)))[:, None] * np.maximum(usual, 0)
        margin = np.maximum(margin, _SPREADS * spread).astype(np.float32)
        level[:, 0] = np.maximum(level[:, 0], size[:, 0])
        level[(ranked[..., 7] == _ZERO) | (count < _FEWEST_CELLS)[:, None]] = np.inf

        slopes = np.sign(np.diff(size, axis=1))
        turns = (slopes[:, 1:] * slopes[:, :-1] < 0).sum(axis=1)
        self.is_smooth = (turns <= np.maximum(count // 10, 2)) & ~self.is_loss
        back = _WINDOW // _STRIDE
        calm = np.zeros(level.shape, bool)
        calm[:, back:] = level[:, back:] <= level[:, :-back] + _SETTLED
        calm &= (self.low >= 0).all(axis=1)[:, None]  # Near a change of sign, any rise is large.
        # A new model's outputs, above all its logits, rest briefly and then grow as it learns.
        calm[np.array(["/activation_" in name for name in self.names]), : 2 * back] = False
        settled = np.minimum.accumulate(np.where(calm, level, np.inf), axis=1)
        quick = level + margin + np.where(self.is_loss, _LOSS_RISE, _RISE)[:, None]
        slow = settled + _DRIFT + np.maximum(_SPREADS * usual, np.where(calm, margin, 0))
        self.level, self.limit = np.where(slow < quick, settled, level), np.minimum(slow, quick)
        self.risen = (size > self.limit.repeat(_STRIDE, axis=1)) & self.real

        # A fall counts from a level that was steady and well clear of zero.
        steady = (ranked[..., -2] - least < _COLLAPSE / 2) & np.isfinite(level)
        steady &= ~self.is_smooth[:, None]
        self.floor = np.where(steady, least - _COLLAPSE, -np.inf)
        self.fallen = (size < self.floor.repeat(_STRIDE, axis=1)) & self.real
        self.spread = spread

    def _windows(self) -> np.ndarray:
        """For each stride, the cells before it. Early ones repeat the few that there are."""
        strides, early = self.size.shape[1] // _STRIDE, _WINDOW // _STRIDE
        each = np.arange(_WINDOW)
        first = [each % (i * _STRIDE or _FEWEST_CELLS) for i in range(early)]
        later = sliding_window_view(self.size, _WINDOW, axis=1)[:, ::_STRIDE][:, : strides - early]
        return np.concatenate([self.size[:, first], later], axis=1)

    def onsets(self) -> Iterator[_Onset]:
        flags = np.stack([t.any(axis=1) for t in (self.risen, self.fallen, self.grid.bad)])
        for row in np.flatnonzero(flags.any(axis=0)).tolist():
            name = self.names[row]
            if name.startswith("system/"):
                continue
            is_measured = not _RATE.search(name)
            rise = self._rise(row) if flags[0][row] and is_measured else None
            fall = self._fall(row) if flags[1][row] and is_measured else None
            nan = self._nonfinite(row, rise) if flags[2][row] else None
            if found := [onset for onset in (nan, rise, fall) if onset]:
                yield max(found, key=lambda onset: onset.anomaly.score)

    def _rise(self, row: int) -> _Onset | None:
        size, risen = self.size[row, : self.count[row]], self.risen[row, : self.count[row]]
        over = size - self.level[row].repeat(_STRIDE)[: len(size)]
        worst = int(np.where(risen, over, 0).argmax())
        raised = size > (self.level[row, worst // _STRIDE] + self.limit[row, worst // _STRIDE]) / 2
        start, stop = worst - _leading(raised[:worst][::-1]), worst + _leading(raised[worst:])
        first = start + int(risen[start:].argmax())
        level, limit = (float(table[row, first // _STRIDE]) for table in (self.level, self.limit))
        peak = first + int(size[first:stop].argmax())
        rise, lasts = float(size[peak]) - level, stop - first > 2
        low, high = float(self.low[row, peak]), float(self.high[row, peak])
        value = high if high >= -low else low
        if lasts or stop == len(size):
            if self.is_smooth[row] and (rise < _SCHEDULED or _is_counter(self.high[row])):
                return None
            if value > 0 and direction_of(self.names[row]) == "max":
                return None
        elif self.is_smooth[row] and first and size[peak] <= size[:first].max() + _SETTLED:
            return None
        if _is_habit(over, rise):
            return None
        score = rise / math.log(10) + _LASTING * lasts
        onset = self._onset(row, "blowup" if lasts else "spike", score, first, stop - 1)
        onset.anomaly.value, onset.anomaly.times = value, math.exp(rise)
        return onset._replace(above=math.exp(limit), prior=rise)

    def _fall(self, row: int) -> _Onset | None:
        size, first = self.size[row, : self.count[row]], int(self.fallen[row].argmax())
        stride = first // _STRIDE
        floor = float(self.floor[row, stride])
        length = _leading(size[first:] < floor)
        if length < (2 if first + length == len(size) else 3) or first < _FEWEST_CELLS:
            return None
        # Zero is nothing new to a series that is there at other times too, after its start.
        if np.count_nonzero(self.low[row, _STRIDE : len(size)] == 0) > length + 2:
            return None
        # An error that is small and noisy may well reach zero.
        if direction_of(self.names[row]) == "min" and self.spread[row, stride] > _LOSS_RISE / 2:
            return None
        onset = self._onset(row, "collapse", _COLLAPSED, first, first + length - 1)
        onset.anomaly.value = float(self.high[row, first])
        # It began within the cell before, whose highest value is still the usual one.
        onset.anomaly.step = self.grid.cell_steps(row, int(self.columns[row, first - 1]))[0]
        return onset._replace(below=math.exp(floor))

    def _nonfinite(self, row: int, rise: _Onset | None) -> _Onset:
        bad = self.grid.bad[row]
        present = np.flatnonzero(bad | ~np.isnan(self.grid.high[row]))
        length = _leading(bad[present[::-1]])
        first = int(present[-length] if length else bad.argmax())
        last = int(present[-1]) if length else first
        score = _NAN_TO_THE_END if length else _NAN_ONCE
        (step, cell_end), end = self.grid.cell_steps(row, first), self.grid.cell_steps(row, last)[1]
        anomaly = Anomaly(self.names[row], "nonfinite", score, step, end, stays=length > 0)
        if rise is None:
            return _Onset(anomaly, self.start + row, cell_end)
        before = rise.anomaly
        if not before.step <= step <= before.end + (_NEAR << int(self.grid.shift[row])):
            return _Onset(anomaly, self.start + row, cell_end, prior=rise.prior)
        anomaly.score, anomaly.end = max(score, before.score), max(end, before.end)
        anomaly.step, anomaly.value, anomaly.times = before.step, before.value, before.times
        return rise._replace(anomaly=anomaly)

    def _onset(self, row: int, kind: str, score: float, first: int, last: int) -> _Onset:
        step, cell_end = self.grid.cell_steps(row, int(self.columns[row, first]))
        end = self.grid.cell_steps(row, int(self.columns[row, last]))[1]
        return _Onset(Anomaly(self.names[row], kind, score, step, end), self.start + row, cell_end)


def _leading(flags: np.ndarray) -> int:
    """How many are true before the first that is not."""
    if not len(flags):
        return 0
    at = int(flags.argmin())
    return len(flags) if flags[at] else at


def _is_counter(values: np.ndarray) -> bool:
    changes = np.diff(values)
    return bool((changes >= 0).all() and (changes % 1 == 0).all() and (changes > 0).sum() >= _HABIT)


def _is_habit(over: np.ndarray, rise: float) -> bool:
    """Whether rises like this one recur, as a step's time does at each checkpoint."""
    like = over >= 0.45 * rise
    starts = np.flatnonzero(like[1:] & ~like[:-1])
    if len(starts) < _HABIT:
        return False
    gaps = np.diff(starts)
    return rise < _HABIT_SIZE or bool(np.ptp(gaps) <= 2 + 0.1 * gaps.min())


def _find_steps(run: Snapshot, onsets: list[_Onset]) -> None:
    """Narrow each beginning from a cell down to a step."""
    vague = [onset for onset in onsets if onset.anomaly.step < onset.last]
    if not vague:
        return
    first, last = np.array([(onset.anomaly.step, onset.last) for onset in vague]).T
    below, above = np.array([(onset.below, onset.above) for onset in vague]).T
    found = np.full(len(vague), LAST_STEP)
    wanted = Wanted([onset.anomaly.name for onset in vague], first, last)
    for _, block in visible_blocks(run, wanted):
        size, rows = np.maximum(block.high, -block.low), block.rows
        past = (size > above[rows]) | (size < below[rows]) | (block.bad & (below[rows] < 0))
        np.minimum.at(found, rows[past], block.steps[past])
    for onset, step in zip(vague, found.tolist(), strict=True):
        if step < LAST_STEP:
            onset.anomaly.step = step


def _ranked(onsets: list[_Onset], grid: Grid) -> list[Anomaly]:
    """Findings that hang together in time are one episode, which its first leads.

    Episodes are gathered around the worst finding that is left, and take its score. A small spike
    cannot lead a large one, since among thousands of series there is always one just before.
    """
    onsets.sort(key=lambda onset: (onset.anomaly.step, -onset.prior, onset.row))
    found = [onset.anomaly for onset in onsets]
    steps, ends, scores = np.array([(a.step, a.end, a.score) for a in found]).reshape(-1, 3).T
    lasts = np.array([a.kind != "collapse" and a.score >= _LASTING + _WEIGHTY for a in found], bool)
    near = _NEAR * 2.0 ** grid.shift[[onset.row for onset in onsets]]
    reach = np.where(lasts, ends, steps) + near
    left, leaders, followers = np.ones(len(found), bool), [], []
    for worst in np.argsort(-scores, kind="stable").tolist():
        if not left[worst]:
            continue
        weighty = np.flatnonzero(left & (scores >= min(_WEIGHTY, 0.6 * scores[worst])))
        furthest = np.maximum.accumulate(reach[weighty])
        chains = np.cumsum(np.append(False, steps[weighty[1:]] > furthest[:-1]))
        chain = chains == chains[np.searchsorted(weighty, worst)]
        first = weighty[chain][0]
        members = left & (steps >= steps[first]) & (steps <= furthest[chain][-1])
        left &= ~members
        leader, others = found[first], [found[i] for i in np.flatnonzero(members) if i != first]
        leader.score = float(scores[worst])
        leader.tied = sum(other.step == leader.step for other in others)
        for other in others:
            other.follows = leader.name
        leaders.append(leader)
        followers += others
    return leaders + followers
