"""What a script must store and return, in plain Python, by the rules of the docs.

It keeps every logged value, and computes each point from them afresh.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runtime.model.scripts import Meter


class Sample(NamedTuple):
    name: str
    value: float
    weight: float
    rank: int
    #: The lowest rank that holds the same data.
    copy_of: int
    #: How many starts and restarts came before, and the step. None until that step ends.
    when: tuple[int, float] | None = None


def statistic(kind, samples):
    first = {}
    for sample in sorted(samples, key=lambda sample: sample.rank):
        first.setdefault((sample.when, sample.copy_of), sample.rank)
    samples = [sample for sample in samples if sample.rank == first[sample.when, sample.copy_of]]
    samples.sort(key=lambda sample: (sample.rank, sample.when))
    values = [sample.value for sample in samples]
    steps = defaultdict(list)
    for sample in samples:
        steps[sample.when].append(sample)

    def mean(function):
        return sum(function(s.value) * s.weight for s in samples) / sum(s.weight for s in samples)

    average = mean(float)
    newest = {sample.rank: sample.value for sample in steps[max(steps)]}
    return {
        "averaged": average,
        "dict": average,
        "averaged_exponent": math.exp(average),
        "std": math.sqrt(mean(lambda value: (value - average) ** 2)),
        "summed": sum(values),
        "max": max(values),
        "min": min(values),
        "last": sum(newest.values()) / len(newest),
        "sharded_norm": max(math.hypot(*(s.value for s in step)) for step in steps.values()),
        "gathered": values,
        "distribution": [len(values), sum(values)],
        "meter": sum(values),
    }[kind]


def statistics(samples, earlier=()):
    """Return the value of each name in `samples`. Totals count the `earlier` ones too."""
    values = {}
    for name in {sample.name for sample in samples}:
        meter = Meter.named(name)
        counted = samples if meter.reset else [*earlier, *samples]
        values[name] = statistic(meter.kind, [each for each in counted if each.name == name])
    return values


@dataclass(frozen=True)
class State:
    """A run as of a finished step, which is also what a checkpoint holds."""

    step: int = 0
    window_start: int = 0
    window: tuple = ()
    earlier: tuple = ()
    latest: dict = field(default_factory=dict)


@dataclass
class Book:
    """Where values go: the run, or one entry into a group."""

    path: str = ""
    divert: bool = True
    ranks: int = 0
    samples: list = field(default_factory=list)
    left: list = field(default_factory=list)
    failed: bool = False

    def end_step(self, rank, when):
        self.samples = [
            sample._replace(when=when) if sample.rank == rank and not sample.when else sample
            for sample in self.samples
        ]


class Point(NamedTuple):
    start: int
    rank: int
    name: str
    step: int
    value: object
    closing: bool


class Model:
    """Has a method for each verb of a script, which takes the rank first."""

    def __init__(self):
        self.points, self.saved, self.start = [], {}, 0

    def play(self, job):
        """Return what each rank's calls of `compute` give."""
        self.world, self.log_every = range(job.world_size), job.log_every
        self.run, self.entries = Book(), {}
        self.stacks = [[self.run] for _ in self.world]
        self.newest_group = {}
        self.results = [[] for _ in self.world]
        self.begin(State(), resumed=False)
        for rank, verb, args in job.calls:
            if verb not in ("pause", "barrier", "flush", "state_dict", "kill"):
                getattr(self, verb)(rank, *args)
        if job.killed:
            self.commit(min(self.at))
        else:
            self.end(closing=True)
        return self.results

    def visible(self):
        series = defaultdict(dict)
        for point in sorted(self.points, key=lambda point: (point.start, -point.rank)):
            series[point.name][point.step] = point.value
        return dict(series)

    def store(self, step, values, prefix="", rank=0, closing=False):
        for name, value in values.items():
            if not name.startswith("gathered"):
                self.points.append(Point(self.start, rank, prefix + name, step, value, closing))

    def begin(self, state, resumed):
        self.start += 1
        self.state, self.origin = state, state if resumed else None
        self.at = [state.step for _ in self.world]
        self.ends, self.stepped = set(), set()

    def hide(self):
        def stays(point):
            if self.origin is None or point.step > self.origin.step:
                return False
            return not (point.closing and point.step > self.origin.window_start)

        self.points = [point for point in self.points if point.start == self.start or stays(point)]

    def add(self, step):
        """Move the run's values up to `step` into the open window."""
        due = [each for each in self.run.samples if each.when and each.when[1] <= step]
        self.run.samples = [each for each in self.run.samples if each not in due]
        self.state = replace(self.state, step=step, window=(*self.state.window, *due))

    def end_window(self):
        state = self.state
        values = statistics(state.window, state.earlier)
        earlier = (*state.earlier, *state.window)
        self.state = State(state.step, state.step, (), earlier, state.latest | values)
        return values

    def commit(self, upto):
        for step in sorted(end for end in self.ends if self.state.step < end <= upto):
            crosses = step // self.log_every > self.state.step // self.log_every
            self.add(step)
            if crosses:
                self.store(step, self.end_window())

    def end(self, closing):
        """Write the unfinished window, and what was logged after the last step as one more."""
        for rank in self.world if closing else self.stepped:
            self.run.end_step(rank, (self.start, self.at[rank] + 1))
            for group in self.stacks[rank][1:]:
                group.end_step(rank, (self.start, math.inf))
        evaluated = any(point.start == self.start for point in self.points)
        self.commit(last := max(self.at))
        values = self.end_window()
        if self.stepped or (closing and not evaluated):
            self.store(last, values, closing=True)
        self.add(last + 1)
        self.store(last + 1, self.end_window())

    def log(self, rank, name, value, weight):
        copy_of = Meter.named(name).replicas(rank, len(self.world))[0]
        for book in reversed(self.stacks[rank]):
            if weight:
                book.samples.append(Sample(name, value, weight, rank, copy_of))
            if book.divert:
                break

    def step(self, rank, to):
        if not self.stepped:
            self.hide()
        self.stepped.add(rank)
        self.at[rank] = step = to or self.at[rank] + 1
        self.ends.add(step)
        for book in self.stacks[rank]:
            book.end_step(rank, (self.start, step))

    def write(self, rank, name, value, step):
        self.store(self.at[rank] if step is None else step, {name: value}, rank=rank)

    def enter(self, rank, name, divert, local):
        path = f"{self.stacks[rank][-1].path}{name}/"
        if local or rank == 0:
            self.entries[path] = Book(path, divert, 1 if local else len(self.world))
        self.stacks[rank].append(self.entries[path])

    def leave(self, rank, failed):
        self.newest_group[rank] = group = self.stacks[rank].pop()
        group.end_step(rank, (self.start, math.inf))
        group.left.append(rank)
        group.failed |= failed
        if len(group.left) == group.ranks and not group.failed:
            step = max(self.at[each] for each in group.left)
            self.store(step, statistics(group.samples), group.path, min(group.left))

    def compute_group(self, rank):
        self.results[rank].append(statistics(self.newest_group[rank].samples))

    def compute(self, rank):
        self.commit(self.at[rank])
        state = self.state
        self.results[rank].append(state.latest | statistics(state.window, state.earlier))

    def save(self, rank, number):
        self.commit(self.at[rank])
        latest = {
            name: value
            for name, value in self.state.latest.items()
            if not isinstance(value, list) or name.startswith("gathered.total")
        }
        self.saved[number] = replace(self.state, latest=latest)

    def load(self, rank, number):
        self.restart(rank, self.saved[number])

    def rewind(self, rank, step):
        self.restart(rank, State(step, step))

    def restart(self, rank, state):
        if rank == self.world[-1]:  # A script has the ranks' calls one after another.
            self.end(closing=False)
            self.begin(state, resumed=True)
