import json
import math
import shutil

import numpy as np
import pytest

from steplog import Run, list_runs, log, open_run
from steplog._base.escaping import encodable
from steplog._base.settings import Settings
from steplog.store.format.files import open_folder
from steplog.store.format.paths import check_run_dir, new_run_dir
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Event, LogRecord
from steplog.store.read import cache
from steplog.store.read.snapshot import StoredRun

JOURNAL = "attempt-0001/journal-000001.jsonl"


def batch(numbers, low=None, high=None, high_rank=None):
    """The series "x" at steps 1, 2, 3..."""
    numbers = np.array(numbers, dtype=float)
    size = len(numbers)
    return Rows(
        steps=np.arange(1, size + 1),
        times=np.zeros(size),
        values=[{"x": x} for x in numbers.tolist()],
        names=["unused", "x"],
        offsets=np.arange(size + 1),
        ids=np.ones(size, dtype=np.intp),
        numbers=numbers,
        low=numbers if low is None else np.array(low, dtype=float),
        high=numbers if high is None else np.array(high, dtype=float),
        high_rank=np.array([-1] * size if high_rank is None else high_rank, dtype=np.int32),
    )


def stored(job, rows, **options):
    one = job(**options)
    one.writer.add_rows(rows)
    one.close()


def test_numbers_come_back_exactly_from_strict_json(job, tmp_path):
    numbers = [0.1, math.nan, 2.0**53, math.inf, -math.inf, 5e-324]
    config = {"clip": math.inf, "word": "NaN", "deep": [{"x": -math.inf}], "big": 2**70}
    stored(job, batch(numbers), config=config)
    for text in (tmp_path / JOURNAL).read_text().splitlines():
        json.loads(text, parse_constant=pytest.fail)
    json.loads((tmp_path / "attempt-0001/manifest.json").read_text(), parse_constant=pytest.fail)
    np.testing.assert_array_equal(open_run(tmp_path).series("x").values, numbers)
    assert open_run(tmp_path).config == config


def test_extremes_of_several_ranks_are_read_back(job, tmp_path):
    low, high, ranks = [1, 5, 2, 7], [3, 5, math.nan, 7], [1, -1, 2, 1]
    stored(job, batch([2, 5, math.nan, 7], low, high, ranks), rank_count=3)
    series = open_run(tmp_path).series("x")
    np.testing.assert_array_equal([series.low, series.high, series.high_rank], [low, high, ranks])


def test_one_rank_stores_only_extremes_that_differ(job, tmp_path):
    stored(job, batch([2, 5], [1, 5], [3, 5], [0, 0]))
    series = open_run(tmp_path).series("x")
    np.testing.assert_array_equal(
        [series.low, series.high, series.high_rank], [[1, 5], [3, 5], [0, 0]]
    )
    assert (tmp_path / JOURNAL).read_text().count("extremes") == 1


def test_the_last_value_of_a_step_wins_and_ranges_are_half_open(job, tmp_path):
    job().add([3, 1, 2, 4], {"x": 1}).add([2], {"x": np.float32(9)}).close()
    series = open_run(tmp_path).series("x", start=2, stop=4)
    assert (series.steps.tolist(), series.values.tolist()) == ([2, 3], [9, 1])
    assert series.times.tolist() == [1002, 1003]
    assert len(open_run(tmp_path).series("x", start=9, max_points=5)) == 0


def test_a_commit_replaces_the_provisional_points_up_to_its_step(job, tmp_path):
    one = job(rank_count=3).add([1, 2, 4], {"x": 1, "y": 1}, provisional=True, missing=(1, 2))
    one.add([2], {"x": 5}).close()
    run = open_run(tmp_path)
    x = run.series("x")
    assert (x.steps.tolist(), x.values.tolist()) == ([2, 4], [5, 1])
    assert (x.provisional.tolist(), x.missing) == ([False, True], {4: (1, 2)})
    assert run.series("y").steps.tolist() == [1, 2, 4]


@pytest.mark.parametrize("limit", [1, 2, 3, 7, 100])
def test_thinning_keeps_spikes_and_nans_within_the_limit(job, tmp_path, limit):
    numbers = np.random.default_rng(0).random(3000)
    numbers[[500, 501, 502, 2000]] = 99, math.nan, -99, 50
    high = numbers.copy()
    high[1200] = 1000
    stored(job, batch(numbers, high=high, high_rank=[1] * 3000), rank_count=2)
    series = open_run(tmp_path).series("x", max_points=limit)
    assert len(series) <= limit
    np.testing.assert_array_equal(series.values, numbers[series.steps - 1])
    wanted = [501, 500, 502, 1200, 0, 2999] + [2000] * (limit == 100)
    assert set(wanted[:limit]) <= set(series.steps - 1)


def test_a_reader_follows_the_writer_across_files(job, tmp_path):
    one = job(journal_bytes=100).flush()
    run = open_run(tmp_path)
    assert (run.status, run.names()) == ("running", [])
    for step in range(1, 10):
        one.add([step], {"x": step}).flush()
        assert run.series("x").values.tolist() == list(range(1, step + 1))
    one.writer.set_config({"lr": 1})
    one.close("failed", "Traceback\nValueError: no")
    assert (run.status, run.error, run.config) == ("failed", "Traceback\nValueError: no", {"lr": 1})
    assert {path.stem[-1] for path in tmp_path.glob("*/*-*")} == {"1", "2", "3"}


def test_a_snapshot_stays_as_it_was_while_later_ones_see_more(job, tmp_path):
    def seen(run):
        return (
            run.status,
            run.step,
            run.names(),
            len(run.series("x")),
            len(run.logs() + run.events()),
        )

    one, run = job().begin().add([1, 2], {"x": 1}), StoredRun(open_folder(tmp_path))
    one.writer.add_logs([LogRecord(5.0, 2, 0, "INFO", "main", "early")])
    one.flush()
    early = run.snapshot()
    assert seen(early) == ("running", 2, ["x"], 2, 1)
    one.writer.add_logs([LogRecord(6.0, 3, 0, "INFO", "main", "late")])
    one.writer.add_event(Event(6.0, 3, "stall", "late"))
    one.add([3], {"x": 1, "y": 1}).close("failed")
    job().begin(1, 1).add([2, 3, 4], {"x": 1}).close()
    for _ in range(2):
        assert seen(run.snapshot()) == ("finished", 4, ["x"], 4, 3)
        assert seen(early) == ("running", 2, ["x"], 2, 1)


def test_a_snapshot_outlives_the_sealing_of_its_journal(job, tmp_path):
    one = job().add(range(400), {f"{i}{'x' * 100}": 1 for i in range(10)} | {"y": 2}).flush()
    run = StoredRun(open_folder(tmp_path), Settings(cache_bytes=0)).snapshot()
    assert len(run.names()) == 11
    one.close()
    assert not (tmp_path / JOURNAL).exists()
    assert (run.series("y").values.tolist(), run.damage()) == ([2] * 400, [])


def test_readers_stay_right_when_the_cache_is_too_small(job, tmp_path):
    one, run = job().flush(), StoredRun(open_folder(tmp_path), Settings(cache_bytes=2000))
    for stop in range(20, 101, 20):
        one.add(range(stop - 20, stop), {"x": 1}).flush()
        assert run.snapshot().series("x").steps.tolist() == list(range(stop))
        assert cache._cache.size <= 2000


def test_deleted_attempts_are_damage_until_they_are_back(job, tmp_path):
    for step in range(5):
        job(tmp_path / "run", append=True).add([step], {"x": 1}).close()
    for name in "attempt-0001", "attempt-0003", "attempt-0004":
        (tmp_path / "run" / name).rename(tmp_path / name)
    run = open_run(tmp_path / "run")
    assert run.damage == [
        f"{run.path}/attempt-0001: the folder is missing",
        f"{run.path}/attempt-0003: the folder is missing, as are those up to attempt-0004",
    ]
    for folder in tmp_path.glob("attempt-*"):
        folder.rename(tmp_path / "run" / folder.name)
    assert (run.damage, len(run.series("x"))) == ([], 5)


def test_a_torn_tail_is_read_once_it_is_whole(job, tmp_path, recwarn):
    job().add([1, 2], {"x": 1}).flush()
    whole = (tmp_path / JOURNAL).read_bytes()
    (tmp_path / JOURNAL).write_bytes(whole[:-9])
    run = open_run(tmp_path)
    assert run.series("x").steps.tolist() == [1]
    (tmp_path / JOURNAL).write_bytes(whole)
    assert run.series("x").steps.tolist() == [1, 2]
    assert not recwarn


@pytest.mark.parametrize(
    "value",
    [
        b"\xff\x00",
        b'"word"',
        b'{"type":"histogram","edges":[1,0],"counts":[1]}',
        b'{"type":"image","path":"../../other.png","width":1,"height":1}',
    ],
)
def test_a_damaged_line_is_skipped_and_reported(job, tmp_path, value):
    job().add([1, 3], {"x": 1}).close()
    first, last = (tmp_path / JOURNAL).read_bytes().splitlines(keepends=True)
    damaged = b'{"step":2,"time":0,"values":{"x":1,"y":%s}}\n' % value
    (tmp_path / JOURNAL).write_bytes(first + damaged + last)
    run = open_run(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"journal-000001\.jsonl: line 2"):
        assert run.series("x").steps.tolist() == [1, 3]
    assert (run.names(), len(run.damage)) == (["x"], 1)


def test_rows_outlive_a_damaged_manifest(job, tmp_path):
    job().add([1], {"x": 1}).close()
    (tmp_path / "attempt-0001/manifest.json").write_text("")
    with pytest.warns(RuntimeWarning, match=r"manifest\.json"):
        run = open_run(tmp_path)
    assert (run.series("x").values.tolist(), run.status) == ([1], "lost")


def test_a_newer_format_is_refused(job, tmp_path):
    job(tmp_path / "new").close()
    job(tmp_path / "old").close()
    (tmp_path / "new/attempt-0001/manifest.json").write_text('{"format_version":99,"status":[]}')
    for call in (open_run, check_run_dir):
        with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
            call(tmp_path / "new")
    with pytest.warns(RuntimeWarning, match="format version 99"):
        assert [run.name for run in list_runs(tmp_path)] == ["old"]


def test_mistakes_name_their_cure(job, tmp_path):
    job().add([1], {"train/loss": 1}).close()
    run = open_run(tmp_path)
    for typo in ("loss", "trian/loss"):
        with pytest.raises(KeyError, match="Did you mean 'train/loss'"):
            run.series(typo)
    with pytest.raises(ValueError, match=r"no attempt 2; there are \[1\]"):
        run.series("train/loss", attempt=2)
    with pytest.raises(ValueError, match="unknown level 'loud'"):
        run.logs("loud")
    with pytest.raises(FileNotFoundError, match="list_runs"):
        open_run(tmp_path.parent)
    with pytest.raises(NotADirectoryError, match="is a file"):
        check_run_dir(tmp_path / JOURNAL)


def test_logs_filter_by_least_level_and_rank(job, tmp_path):
    one = job()
    for rank, level in enumerate(["DEBUG", "INFO", "Level 35", "ERROR"]):
        one.writer.add_logs([LogRecord(5.0, 7, rank, level, "main", encodable("a\nb\udc80"))])
    one.close()
    run = open_run(tmp_path)
    assert [r.level for r in run.logs("warning")] == ["Level 35", "ERROR"]
    assert [r.rank for r in run.logs(20)] == [1, 2, 3]
    (record,) = run.logs(rank=0)
    assert (record.time, record.step, record.logger) == (5.0, 7, "main")
    assert record.message == "a\nb\\udc80"


def test_a_line_with_a_lone_surrogate_is_stored_escaped(tmp_path):
    with Run(tmp_path, loggers=[]):
        log("a\nb\udc80")
    assert [record.message for record in open_run(tmp_path).logs()] == ["a\nb\\udc80"]


def test_the_table_holds_the_numeric_points(job, tmp_path):
    one = job().flush()
    assert open_run(tmp_path).table().num_rows == 0
    one.add([2, 1], {"b": 1, "a": 2, "text": "t"}).close()
    assert open_run(tmp_path).table().to_pydict() == {
        "step": [1, 1, 2, 2],
        "time": [1001, 1001, 1002, 1002],
        "name": ["b", "a", "b", "a"],
        "value": [1, 2, 1, 2],
    }


def test_runs_are_found_in_folders_and_at_urls(job, tmp_path):
    root = tmp_path / "runs"
    for place in ("a", "a/eval", "deep/b"):
        job(root / place).add([1], {"x": 4}).close()
    archive = shutil.make_archive(str(tmp_path / "runs"), "zip", root)
    (root / "deep/loop").symlink_to(root)
    assert [run.name for run in list_runs(root)] == ["a", "eval", "b"]
    assert [run.name for run in list_runs(f"file://{root}/a")] == ["a", "eval"]
    assert open_run(f"zip://deep/b::{archive}").series("x").values.tolist() == [4]
    assert list_runs(tmp_path / "nothing") == []


def test_new_folders_are_distinct_and_stay_under_the_root(tmp_path):
    first, second = (new_run_dir(tmp_path, "../my run") for _ in range(2))
    assert first != second
    assert (first.parent, "-my-run-" in first.name) == (tmp_path, True)
    assert not list(tmp_path.iterdir())


def test_the_summary_is_a_plain_table(job, tmp_path):
    one = job(name="demo").add([1], {"loss": 2.5, "a\x1b[31m": math.nan, "note": "hi\n"})
    one.add([1200], {"loss": 0.125, "a\x1b[31m": 3000}).close()
    assert str(open_run(tmp_path)).splitlines() == [
        "Run     demo",
        f"Where   {tmp_path}",
        "Status  finished",
        "Steps   1 to 1,200",
        "",
        "series     points   last    min    max",
        "loss            2  0.125  0.125    2.5",
        "a\\x1b[31m       2  3,000  3,000  3,000  1 nan",
        "note            1   hi\\n",
    ]
