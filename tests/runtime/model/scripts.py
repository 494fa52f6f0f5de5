"""Random scripts: the jobs of one run folder, each a list of calls by its ranks.

A call that waits needs only calls that stand before it in the list, so no script can deadlock.
"""

import random
from typing import NamedTuple

KINDS = (
    *("averaged", "dict", "averaged_exponent", "std", "summed", "max", "min", "last"),
    *("sharded_norm", "gathered", "distribution", "meter"),
)
WEIGHTED = KINDS[:4]


class Meter(NamedTuple):
    """A meter's name says how it is logged."""

    kind: str
    reset: bool
    #: The ranks that hold the same data: "each" on its own, "pairs" of neighbours, or "all".
    copies: str

    @property
    def name(self):
        return f"{self.kind}.{'window' if self.reset else 'total'}.{self.copies}"

    @classmethod
    def named(cls, name):
        kind, span, copies = name.split(".")
        return cls(kind, span == "window", copies)

    def replicas(self, rank, world_size):
        width = {"each": 1, "pairs": 2, "all": world_size}[self.copies]
        return [other for other in range(world_size) if other // width == rank // width]


class Call(NamedTuple):
    rank: int
    verb: str
    args: tuple


class Job(NamedTuple):
    world_size: int
    log_every: int
    calls: list[Call]

    @property
    def killed(self):
        return self.calls[-1].verb == "kill"

    def __str__(self):
        lines = (f"  rank {rank}: {verb}{args}" for rank, verb, args in self.calls)
        return "\n".join([f"{self.world_size} ranks, log_every={self.log_every}", *lines])


def script(seed):
    author = _Author(seed)
    count = author.random.randint(1, 3)
    return [author.job(may_die=number < count - 1) for number in range(count)]


class _Author:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.meters = []
        for kind in self.random.sample(KINDS, 6):
            reset = kind == "dict" or self.chance(0.7)
            self.meters.append(Meter(kind, reset, self.random.choice(["each", "pairs", "all"])))
        #: The step of each checkpoint, by number.
        self.saved = []
        #: After a kill, the step beyond which it is unknown what was stored.
        self.safe = None

    def chance(self, probability):
        return self.random.random() < probability

    def job(self, may_die):
        self.world = range(self.random.choice([1, 2, 2, 2, 3, 3, 4]))
        self.calls, self.at, self.depth = [], [0 for _ in self.world], 0
        safe, self.safe = self.safe, None
        if self.chance(0.85) and (self.saved or safe):
            self.restart(limit=safe)
        if safe is not None:  # Only a step hides what the kill left behind.
            self.maybe_evaluate()
            self.train()
        moves = {
            self.train: 10,
            self.log: 3,
            self.evaluate: 4,
            self.enter: 2,
            self.leave: 3,
            self.probe: 1,
            self.write: 2,
            self.save: 4,
            self.compute: 1,
            self.roll_back: 2,
        }
        for move in self.random.choices(list(moves), moves.values(), k=self.random.randint(8, 40)):
            move()
        while self.depth:
            self.leave()
        if may_die and self.chance(0.6):
            self.die()
        return Job(len(self.world), self.random.choice([1, 1, 2, 3, 5]), self.calls)

    def call(self, rank, verb, *args):
        # The longer pauses outlast a round of the worker, and so cut the rank's stream here.
        if self.chance(0.2 if verb in ("step", "load") else 0.04):
            self.calls.append(Call(rank, "pause", (self.random.choice([0.005, 0.05]),)))
        self.calls.append(Call(rank, verb, args))

    def everywhere(self, verb, *args):
        for rank in self.world:
            self.call(rank, verb, *args)

    def some_ranks(self):
        return self.random.sample(self.world, self.random.randint(1, len(self.world)))

    def log(self, ranks=None):
        for meter in self.random.sample(self.meters, self.random.randint(1, 4)):
            for rank in self.world if ranks is None else ranks:
                for _ in range(self.random.choice([0, 1, 1, 1, 2])):
                    value = self.random.randint(-8, 20) / 4
                    weight = self.random.choice([0, 0.5, 1, 7]) if meter.kind in WEIGHTED else 1
                    self.call(rank, "log", meter.name, value, weight)

    def step(self, rank, to):
        if to > self.at[rank]:
            self.call(rank, "step", None if to == self.at[rank] + 1 else to)
            self.at[rank] = to

    def train(self):
        """Take a step. Now and then the ranks jump, go apart, or some of them run short."""
        self.log()
        to = max(self.at) + self.random.choice([1, 1, 1, 2, 7])
        apart = self.chance(0.25)
        for rank in self.some_ranks() if apart else self.world:
            self.step(rank, self.random.randint(self.at[rank] + 1, to) if apart else to)

    def catch_up(self):
        for rank in self.world:
            self.step(rank, max(self.at))

    def enter(self):
        if self.depth < 3:
            self.depth += 1
            self.everywhere("enter", self.random.choice(["val", "epoch"]), self.chance(0.5), False)

    def leave(self):
        if not self.depth:
            return
        self.depth -= 1
        failing = self.random.choice(self.world) if self.chance(0.05) else None
        for rank in self.world:
            self.call(rank, "leave", rank == failing)
        if failing is None and self.chance(0.3):
            for rank in self.some_ranks():
                self.call(rank, "compute_group")

    def evaluate(self):
        self.enter()
        self.log()
        self.leave()

    def maybe_evaluate(self):
        if self.chance(0.6):
            self.random.choice([self.evaluate, self.evaluate, self.write])()

    def probe(self):
        for rank in self.some_ranks():
            self.call(rank, "enter", "probe", self.chance(0.5), True)
            self.log([rank])
            self.call(rank, "leave", False)

    def write(self):
        if self.chance(0.3):
            self.call(0, "write", "late", self.random.random(), self.random.randint(0, self.at[0]))
        else:
            for rank in self.some_ranks():
                self.call(rank, "write", "note", self.random.random(), None)

    def slowest(self):
        return self.random.choice([rank for rank in self.world if self.at[rank] == min(self.at)])

    def save(self):
        self.call(self.slowest(), "save", len(self.saved))
        self.saved.append(min(self.at))

    def compute(self):
        self.call(self.slowest(), "compute")

    def restart(self, limit=None):
        """Go on from a checkpoint or a bare step, no later than `limit`."""
        self.catch_up()
        usable = [n for n, step in enumerate(self.saved) if limit is None or step <= limit]
        if usable and self.chance(0.85):
            number = self.random.choice(usable[-4:])
            step = self.saved[number]
            self.everywhere("barrier")
            self.everywhere("load", number)
        else:
            step = self.random.randint(0, self.at[0] if limit is None else limit)
            self.everywhere("rewind", step)
        self.at = [step for _ in self.world]

    def roll_back(self):
        for _ in range(self.random.choice([1, 1, 2, 3])):
            self.maybe_evaluate()
            self.restart()

    def die(self):
        """Make the steps so far safe, in either way that the docs promise, and be killed later."""
        self.train()
        self.catch_up()
        self.safe = self.at[0]
        self.everywhere(self.random.choice(["flush", "state_dict"]))
        self.everywhere("barrier")
        for _ in range(self.random.randint(0, 4)):
            self.train()
            self.catch_up()
            if self.chance(0.5):  # Not `evaluate`, which may wait for a rank that is dead.
                self.everywhere("enter", "val", True, False)
                self.log()
                self.everywhere("leave", False)
        self.everywhere("kill")
