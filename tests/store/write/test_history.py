"""A fork's history holds exactly what its parent showed, whatever that has been through."""

import random

import pytest
from single import start

import steplog as sl


def columns(series):
    fields = "steps", "values", "times", "low", "high"
    ranks = [
        r for r, v in zip(series.high_rank, series.values, strict=True) if isinstance(v, float)
    ]
    return repr([getattr(series, field).tolist() for field in fields]), ranks, series.missing


@pytest.mark.parametrize("seed", range(12))
def test_the_history_is_the_parents_visible_points(tmp_path, job, seed):
    draw, step = random.Random(seed), None
    for _ in range(draw.randint(1, 4)):
        settings = {"journal_bytes": draw.choice([300, 2**20]), "worth_sealing": 1}
        attempt = job(tmp_path / "a", rank_count=draw.choice([1, 3]), **settings)
        step = draw.randint(0, step) if step and draw.random() < 0.8 else None
        attempt.begin(step, step and draw.choice([None, step - 1]))
        step = step or 0
        for step in range(step + 1, step + draw.randint(2, 15)):  # noqa: B020
            names = draw.sample("abcd", 2)
            values = {n: draw.choice([draw.random(), float("nan"), f"t{step}"]) for n in names}
            flags = draw.choice([{}, {}, {"closing": True}, {"provisional": True, "missing": (1,)}])
            attempt.add([step], values, **flags).flush()
            if draw.random() < 0.2:
                attempt.add([draw.randint(0, step)], {"a": draw.random()}, "write")
        attempt.close(draw.choice(["finished", "failed"]))
    fork = draw.randint(step // 2, step)
    with start(tmp_path / "b", parent=tmp_path / "a", health=False) as run:
        run.rewind(fork)
    parent, child = sl.open_run(tmp_path / "a"), sl.open_run(tmp_path / "b")
    expected = {name: parent.series(name, stop=fork + 1) for name in parent.names()}
    assert {name: columns(child.series(name)) for name in child.names()} == {
        name: columns(series) for name, series in expected.items() if len(series)
    }
    assert child.damage == []
