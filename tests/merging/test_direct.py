"""The shortcut for a lone rank must give the very rows of the reducer and the ledger."""

import math
import random

import pytest
from simulated import World

from steplog.merging.direct import DirectRows
from steplog.merging.protocol.outputs import Merged
from steplog.meters import Kernel, Kind

KINDS = [kind for kind in Kind if kind.kernel is not Kernel.OBJECT]
ODD = [math.nan, math.inf, -math.inf, 1e308, -1e200, 800.0, 0.0, 2**70]


class Lone:
    """One rank whose every step is offered to the shortcut first, if it has one."""

    def __init__(self, direct):
        self.world = World(1)
        self.rank = self.world.ranks[0]
        self.direct = DirectRows(self.rank.folder, self.world.ledger) if direct else None
        self.rows, self.taken = [], 0

    def store(self):
        if self.direct is not None:
            entries = [number for entry, _ in self.rank.stream for number in entry]
            batches, taken = self.direct.take(entries)
            for _ in range(taken // 3):
                self.rank.stream.popleft()
            for batch in batches:
                assert all(tuple(row) == batch.names for row in batch.values)
                self.rows += zip(batch.steps, batch.times, batch.values, strict=True)
                self.taken += len(batch.steps)
        self.world.deliver()
        for rows in (out for out in self.world.outputs if isinstance(out, Merged)):
            self.rows += zip(rows.steps.tolist(), rows.times.tolist(), rows.values, strict=True)
        self.world.outputs[:] = [out for out in self.world.outputs if not isinstance(out, Merged)]


def train(lone, seed, odd):
    rng = random.Random(seed)
    meters = [
        {
            "name": f"m{index}",
            "kind": rng.choice(KINDS),
            "round": rng.choice([None, None, 0, 3]),
            "reset": rng.random() < 0.7,
            "priority": rng.choice([1, 100, 100, 200]),
        }
        for index in range(rng.randint(1, 9))
    ]
    shapes = [rng.choices(meters, k=rng.randint(0, 12)) for _ in range(3)]
    weights = rng.choice([[1.0], [1.0, 3, 0.1, 512]])
    for _ in range(120):
        for meter in rng.choices(shapes, [8, 1, 1])[0]:
            value = rng.choice([rng.uniform(-9, 9), rng.uniform(1, 9), rng.randint(1, 2**30)])
            value = value % 9 + 0.5 if meter["kind"] is Kind.EXPONENT else value
            weight = rng.choice(weights) if meter["kind"].sampled else 1.0
            if rng.random() < odd:
                value, weight = rng.choice([(rng.choice(ODD), weight), (value, 0 * weight)])
            if meter["kind"].kernel is Kernel.PEAK_OF_MEANS:  # It takes float32 magnitudes.
                value = abs(value) % 1e38
            lone.rank.log(value=value, weight=weight, **meter)
        jump = rng.choice([1, 1, 1, 5])
        lone.rank.step(lone.rank.at + jump, 0 if rng.random() < odd else rng.randint(1, 9) / 8)
        if rng.random() < odd:
            rng.choice([lambda: lone.rank.ask("state"), lambda: lone.rank.restart(3)])()
        if rng.random() < 0.4:
            lone.store()
    lone.rank.ask("final")
    lone.store()
    return lone


@pytest.mark.parametrize("odd", [0, 0.02])
def test_the_shortcut_gives_the_rows_totals_and_state_of_the_long_way(odd):
    taken = 0
    for seed in range(60):
        quick, slow = (train(Lone(direct), seed, odd) for direct in (True, False))
        # `repr` tells 1 from 1.0, shows the order of names, and takes NaN for NaN.
        assert repr(quick.rows).replace("-0.0", "0.0") == repr(slow.rows).replace("-0.0", "0.0")
        assert quick.world.answers() == slow.world.answers()
        taken += quick.taken / max(len(slow.rows), 1) / 60
    assert taken > (0.3 if odd else 0.7)


def test_the_shortcut_takes_no_step_while_a_group_is_open_or_a_step_is_half_folded():
    lone = Lone(True)

    def step():
        lone.rank.log("loss", 1.0)
        lone.rank.step()
        before = lone.taken
        lone.store()
        return lone.taken - before

    assert [step() for _ in range(4)] == [0, 0, 1, 1]
    lone.rank.log("loss", 3.0)
    lone.store()
    assert (step(), lone.rows[-1][2], step()) == (0, {"loss": 2.0}, 1)
    lone.rank.enter("val")
    lone.store()
    lone.rank.book = 0
    assert step() == 0
