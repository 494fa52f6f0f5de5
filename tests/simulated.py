"""Ranks and rank 0 without threads or clocks: the test decides what is folded and sent when."""

from collections import deque

import msgspec

from steplog._base.settings import Settings
from steplog.merging.kernels import cells
from steplog.merging.ledger import checkpoint
from steplog.merging.ledger.ledger import Ledger
from steplog.merging.protocol.messages import Ask, Closed, GroupId, Left, Message, Restart
from steplog.merging.protocol.outputs import AddressedAnswer, Merged
from steplog.merging.protocol.specs import Spec
from steplog.merging.reducer import SLOTS, Declare, Open, Reducer, Use
from steplog.meters import Kind


class Rank:
    def __init__(self, rank, log_every, warn, world_size=1):
        self.rank = rank
        self.folder = Reducer(rank, log_every, warn, world_size)
        self.stream = deque()  # (entry, event or None)
        self.outbox = deque()
        self.at = 0
        self.clock = 0.0
        self.book = 0
        self._codes = {}
        self._entered = 0

    def push(self, event):
        self.stream.append(((0, 0, 0), event))

    def _code(self, spec):
        if (self.book, spec) not in self._codes:
            self.push(Declare(self.book, spec))
            slot = 1 + sum(book == self.book for book, _ in self._codes)
            self._codes[self.book, spec] = self.book * SLOTS + slot
        return self._codes[self.book, spec]

    def log(self, name, value, weight=1.0, kind=Kind.AVERAGE, replicas=(), **options):
        mask = sum(1 << rank for rank in replicas).to_bytes(2, "little") if replicas else b""
        code = self._code(Spec(name, kind, replicas=mask, **options))
        if kind is Kind.GATHER:
            self.push(Use(code, lambda meter: meter.log(value, self.rank)))
        elif kind is Kind.DISTRIBUTION:
            self.push(Use(code, lambda meter: meter.log(value)))
        else:
            numbers = cells.addend(value) if kind in (Kind.SUM, Kind.RATE) else (value, weight)
            self.stream.append(((code, *numbers), None))

    def step(self, to=None, seconds=1.0):
        self.at = self.at + 1 if to is None else to
        self.clock += seconds * 1e9
        self.stream.append(((-self.at, 1000.0 + self.at, self.clock), None))

    def enter(self, path):
        self.book = self._entered = self._entered + 1
        self.group = GroupId(path, self._entered)
        self.push(Open(self.book, self.group))

    def leave(self, failed=False):
        self.push(Left(self.group, self.at, 0.0, 2.0, failed))
        self.book = 0

    def restart(self, step):
        self.push(Restart(step))
        self.at, self.clock = step, 0.0

    def ask(self, topic, token="token"):
        self.push(Ask(token, topic, self.group if topic == "group" else None))

    def close(self):
        self.push(Closed("finished"))

    def fold(self, count=None):
        part = [self.stream.popleft() for _ in range(min(count or 10**9, len(self.stream)))]
        entries = [number for entry, _ in part for number in entry]
        self.folder.feed(entries, [event for _, event in part if event is not None])

    def post(self):
        data = msgspec.msgpack.encode(self.folder.take())
        self.outbox += msgspec.msgpack.decode(data, type=list[Message])


class World:
    def __init__(self, size, log_every=1, timeout=600.0, dense=False, **settings):
        """`dense`: the ranks pack their steps as those of a large world do."""
        self.warnings = {}
        warn = self.warnings.setdefault
        self.ranks = [Rank(rank, log_every, warn, 1024 if dense else size) for rank in range(size)]
        self.ledger = Ledger(size, log_every, timeout, warn, Settings(**settings))
        self.outputs = []
        self.now = 0.0

    def advance(self, seconds=0.0):
        self.now += seconds
        self.outputs += self.ledger.advance(self.now)

    def deliver(self, *ranks):
        """Send all that these ranks (or all) have logged."""
        for rank in ranks or self.ranks:
            rank.fold()
            rank.post()
            while rank.outbox:
                self.ledger.receive(rank.rank, rank.outbox.popleft(), self.now)
        self.advance()

    def shuffle(self, random, coalesce=False):
        """Send everything, in random slices and a random interleaving."""
        while busy := [rank for rank in self.ranks if rank.stream or rank.outbox]:
            rank = random.choice(busy)
            match random.randrange(5):
                case 0:
                    rank.fold(random.randint(1, 12))
                case 1:
                    rank.post()
                case 2 if coalesce:
                    rank.folder.coalesce(random.choice([2, 4]))
                case 3:
                    self.advance()
                case _ if rank.outbox:
                    self.ledger.receive(rank.rank, rank.outbox.popleft(), self.now)
        self.deliver()

    def finish(self):
        for rank in self.ranks:
            rank.close()
        self.deliver()
        self.outputs += self.ledger.finish(self.now, 0.0)

    def rows(self, provisional=False):
        return [
            out
            for out in self.outputs
            if isinstance(out, Merged) and out.provisional == provisional
        ]

    def series(self, name, provisional=False):
        return {
            step: row[name]
            for rows in self.rows(provisional)
            for step, row in zip(rows.steps.tolist(), rows.values, strict=True)
            if name in row
        }

    def extremes(self, name):
        return {
            step: (rows.low[at], rows.high[at], rows.high_rank[at])
            for rows in self.rows()
            for row, step in enumerate(rows.steps.tolist())
            for at in range(rows.offsets[row], rows.offsets[row + 1])
            if rows.names[rows.ids[at]] == name
        }

    def answers(self):
        return [out.answer for out in self.outputs if isinstance(out, AddressedAnswer)]

    def computed(self):
        return checkpoint.load_values(self.answers()[-1].values)
