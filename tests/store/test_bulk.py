"""The grid of all series holds what the store's own reader gives for each."""

import json

import numpy as np
import pytest
from viewer.page_kit import write_attempt

from steplog.store.format.files import open_folder
from steplog.store.read.bulk.following import GridReader
from steplog.store.read.snapshot import StoredRun
from steplog.store.write.columns import from_journal
from steplog.store.write.segment_writing import encode_segment

NAMES = ["z", "often", "rare", "tokens", "late"]


def random_rows(random, first, count):
    """With NaNs, extremes, texts, provisional rows, and steps that are logged again."""
    rows = []
    for step in range(first, first + count):
        values = {name: random.normal() for name in ("z", "often")}
        values |= {"rare": random.normal()} if step % 40 == 0 else {}
        values |= {"late": random.normal()} if step > 500 else {}
        more = {"extremes": {"z": [values["z"] - 1, values["z"] + 50, 1]}} if step % 7 == 0 else {}
        luck = random.random()
        if luck < 0.02:
            values["often"] = "NaN"
        elif luck < 0.03:
            values["often"] = {"type": "text", "text": "no number"}
        elif luck < 0.04:
            more = {"extremes": {"z": [values["z"], "Infinity", 1]}}
        elif luck < 0.06:
            rows.append((step, {"z": 1e6}, {"provisional": True, "missing": [1]}))
        elif luck < 0.08:
            rows.append((step - int(random.integers(30)), {"often": 99.0}, {"source": "write"}))
        rows += [(step, values, more), (step * 10**9, {"tokens": 1.0 * step}, {"source": "write"})]
    rows.append((first + count, {"z": -1e3}, {"provisional": True, "missing": [1]}))
    return [{"step": s, "time": 1.0, "values": values, **more} for s, values, more in rows]


def assert_same(run, reader, first, stop):
    names = run.names()
    while (grid := reader.read(run, names, seconds=0)) is None:
        pass
    for name in names:
        row, points = reader.rows[name], run.points(name, first, stop)
        points = points.take(~points.is_other())
        three = np.stack([points.numbers, points.low, points.high])
        columns = (points.steps >> grid.shift[row]) - (grid.first[row] >> grid.shift[row])
        low, high = np.full((2, grid.columns), np.nan)
        finite = np.where(np.isfinite(three), three, np.nan)
        np.fmin.at(low, columns, np.fmin.reduce(finite))
        np.fmax.at(high, columns, np.fmax.reduce(finite))
        np.testing.assert_array_equal(grid.low[row], low.astype(np.float32), name)
        np.testing.assert_array_equal(grid.high[row], high.astype(np.float32), name)
        assert set(np.flatnonzero(grid.bad[row])) == set(columns[~np.isfinite(three).all(axis=0)])
    return grid


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("first", "last"), [(-(2**63), 2**63 - 1), (250, 520)])
def test_a_grid_follows_appends_seals_and_resumes(tmp_path, seed, first, last):
    random, stored = np.random.default_rng(seed), StoredRun(open_folder(tmp_path))
    reader = GridReader(first, last)
    for attempt, step, more in (1, 0, {}), (2, 400, {}), (3, 600, {"append": True}):
        folder = write_attempt(
            tmp_path, number=attempt, resumed=step or None, status="running", **more
        )
        for number in 1, 2:
            journal = folder / f"journal-{number:06}.jsonl"
            for _ in range(2):
                count = int(random.integers(100, 200))
                with journal.open("a") as file:
                    file.writelines(
                        json.dumps(r) + "\n" for r in random_rows(random, step + 1, count)
                    )
                step += count
                assert_same(stored.snapshot(), reader, first, last + 1)
            if random.random() < 0.7:
                columns = from_journal(journal.read_bytes(), NAMES)
                data = encode_segment(columns, NAMES, attempt, lambda: False, 300)
                (folder / f"segment-{number:06}.parquet").write_bytes(data)
                journal.unlink()
    grid = assert_same(stored.snapshot(), reader, first, last + 1)
    assert reader.read(stored.snapshot(), NAMES) is grid
    assert grid.shift[reader.rows["z"]] <= 3  # The steps of "tokens" cost it no detail.
