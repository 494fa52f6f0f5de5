import errno
import json
import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from single import tuned

import steplog as sl
from steplog import Histogram, Image, open_run
from steplog._base.settings import DEFAULT
from steplog.store.format import files
from steplog.store.write import sealing

SEGMENT = "attempt-0001/segment-000001.parquet"
# Seals even a tiny run at close, with each name in a row group of its own.
EAGER = {"worth_sealing": 1, "group_points": 1}


def kinds(run):
    return sorted({path.suffix for path in run.glob("*/*-*")})


def test_a_modest_run_takes_12_bytes_a_point_and_opens_in_pandas_and_duckdb(tmp_path):
    table = np.random.default_rng(0).lognormal(size=(10_000, 20))
    names = [f"m{i:02}" for i in range(20)]
    with sl.Run(tmp_path, loggers=[], health=False) as run:
        for row in table.tolist():
            sl.log_dict(dict(zip(names, row, strict=True)))
            run.step()
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 12 * table.size
    frame = pd.read_parquet(sorted(tmp_path.glob("*/*.parquet")))
    wide = frame.pivot(index="step", columns="name", values="value")
    np.testing.assert_array_equal(wide[names], table)
    query = f"select count(*), max(value) from '{tmp_path}/*/*.parquet' where name = 'm07'"
    assert duckdb.sql(query).fetchall() == [(10_000, table[:, 7].max())]
    np.testing.assert_array_equal(open_run(tmp_path).table()["value"], table.ravel())


def everything(path):
    run = open_run(path)
    found = [run.names(), run.table().to_pydict(), str(run).splitlines()[2:]]
    for name in run.names():
        for options in ({}, {"start": 2, "stop": 5}, {"max_points": 3}):
            fields = vars(run.series(name, **options)).values()
            found.append([f.tolist() if isinstance(f, np.ndarray) else f for f in fields])
    assert run.damage == []
    return repr(found)


VALUES = st.floats() | st.sampled_from(["", "é\n", 7, Histogram([0, 1, 2], [3, 4])])
ROWS = st.fixed_dictionaries(
    {
        "steps": st.lists(st.integers(0, 6), min_size=1, max_size=3),
        "values": st.dictionaries(st.sampled_from(["b", "a", "A", "", "é/😀"]), VALUES),
        "source": st.sampled_from(["window", "group", "write"]),
        "closing": st.booleans(),
        "provisional": st.booleans(),
        "missing": st.sampled_from([(), (1, 2)]),
    }
)
STARTS = st.sampled_from([None, (None, None), (3, 3), (4, 2)])


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    attempts=st.lists(st.tuples(STARTS, st.lists(ROWS, max_size=6)), min_size=1, max_size=3),
    group_points=st.sampled_from([1, 4, 100]),
)
def test_sealing_changes_nothing_that_a_reader_sees(job, tmp_path_factory, attempts, group_points):
    seen = []
    # Unsealed; sealed from memory; and sealed from the journals, as after a stall of the disk.
    for worth, file_bytes, backlog in ((math.inf, math.inf, 4), (1, 300, 100), (1, 300, 0)):
        path, warnings = tmp_path_factory.mktemp("run"), []
        bounds = {"worth_sealing": worth, "journal_bytes": file_bytes, "seal_backlog": backlog}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: None)
            for start, rows in attempts:
                one = job(path, name="run", group_points=group_points, **bounds)
                if start:
                    one.begin(*start)
                for row in rows:
                    one.add(**row).flush()
                warnings.append(len(one.close().warnings))
        assert (".jsonl" if worth == 1 else ".parquet") not in kinds(path)
        seen.append((everything(path), warnings))
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize("backlog", [4, 0])
def test_extremes_images_and_histograms_survive_sealing(tmp_path, backlog):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    with tuned(seal_backlog=backlog, **EAGER)(tmp_path, log_every=2, loggers=[]) as run:
        for value in (1.0, 3.0, 5.0, 5.0):
            sl.log_averaged("x", value)
            run.step()
        run.write({"i": Image(pixels, "cat"), "h": Histogram([0, 1], [4], 2.5), "y": 1, "t": "NaN"})
    assert kinds(tmp_path) == [".parquet"]
    stored = open_run(tmp_path)
    x, (image,), (histogram,) = stored.series("x"), *(stored.series(n).values for n in "ih")
    assert np.array([x.values, x.low, x.high]).tolist() == [[2, 5], [1, 5], [3, 5]]
    assert (image.to_numpy().tolist(), image.caption) == (pixels.tolist(), "cat")
    assert (list(histogram.counts), histogram.sum) == ([4], 2.5)
    assert (stored.series("t").values.tolist(), stored.names()) == (["NaN"], [*"xihyt"])


def test_names_are_in_order_of_first_step_whatever_arrived_first(job, tmp_path):
    one = job().add([5], {"late": 1}).add([2], {"written": 1}, "write")
    one.add([2], {"val": 1}, "group").add([2], {"z": 1, "a": 1}).close()
    assert open_run(tmp_path).names() == ["z", "a", "val", "written", "late"]


def test_a_series_is_read_without_the_other_names_or_steps(job, tmp_path, monkeypatch):
    one, table = job(journal_bytes=3 * 2**20), np.random.default_rng(0).random((24, 10_000))
    for step, row in enumerate(table.tolist()):
        one.add([step], {f"n{i}": value for i, value in enumerate(row)})
    one.close()
    sizes, read = [], files.LocalFolder.read

    def counted(self, name, *span):
        data = read(self, name, *span)
        if name.endswith(".parquet"):
            sizes.append(len(data))
        return data

    monkeypatch.setattr(files.LocalFolder, "read", counted)
    run = open_run(tmp_path)
    assert len(run.names()) == 10_000
    sizes.clear()
    np.testing.assert_array_equal(run.series("n1234").values, table[:, 1234])
    assert len(sizes) == len(list(tmp_path.glob("*/*.parquet"))) > 1
    assert max(sizes) < 12 * DEFAULT.group_points
    sizes.clear()
    assert (run.series("n1234", start=1, stop=3).steps.tolist(), len(sizes)) == ([1, 2], 1)


def test_a_slow_run_is_sealed_by_age(job, tmp_path, until):
    one = job(journal_age=0, **EAGER).add([1], {"x": 1})
    until(lambda: kinds(tmp_path) == [".parquet"])
    one.add([2], {"x": 2}).flush()
    assert open_run(tmp_path).series("x").values.tolist() == [1, 2]


def test_stuck_sealing_holds_up_neither_rows_nor_a_failed_close(job, tmp_path, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(sealing, "import_pyarrow", lambda: (entered.set(), release.wait(60)))
    one = job(journal_bytes=1).add([1], {"x": 1}).flush().add([2], {"x": 1})
    assert entered.wait(60)
    for step in range(3, 10):
        one.add([step], {"x": 1}).flush()
    one.close("failed")
    assert kinds(tmp_path) == [".jsonl"]
    release.set()
    assert open_run(tmp_path).series("x").steps.tolist() == list(range(1, 10))


def test_a_full_disk_leaves_the_journal_in_place(job, tmp_path, monkeypatch):
    write = Path.write_bytes

    def half(path, data):
        if "segment" not in path.name:
            return write(path, data)
        write(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", half)
    job(**EAGER).add([1, 2], {"x": 1}).close()
    run = open_run(tmp_path)
    assert (kinds(tmp_path), len(run.series("x")), run.status) == ([".jsonl"], 2, "finished")


@pytest.mark.parametrize("harm", ["flipped", "cut", "emptied", "deleted"])
def test_a_damaged_segment_is_reported_and_the_rest_reads(job, tmp_path, harm):
    job(journal_bytes=1, **EAGER).add([1], {"x": 1, "y": 1}).flush().add(
        [2], {"x": 2, "y": 2}
    ).close()
    path = tmp_path / SEGMENT
    data = bytearray(path.read_bytes())
    if harm == "flipped":
        values = pq.read_metadata(path).row_group(0).column(3)
        data[values.data_page_offset + values.total_compressed_size - 1] ^= 1
    path.write_bytes({"cut": data[:-20], "emptied": b""}.get(harm, data))
    if harm == "deleted":
        path.unlink()
    run = open_run(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"segment-000001\.parquet"):
        assert run.series("x").values.tolist() == [2]
    assert run.series("y").values.tolist() == ([1, 2] if harm == "flipped" else [2])
    assert (sorted(run.names()), len(run.damage)) == (["x", "y"], 1)


WRITER = """
import os, signal, sys
from steplog._base.settings import Settings
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer
settings = Settings(journal_bytes=2000, seal_backlog=1000)
calls, fatal = 0, int(sys.argv[3])

def watch(event, arguments):
    global calls
    touched = event in ("open", "os.rename", "os.remove") and str(arguments[0])
    if touched and (".parquet" in touched or event == "os.remove"):
        calls += 1
        if calls == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
w = Writer(
    sys.argv[1], name=None, config={}, rank_count=1, append=False, warn=sys.exit, settings=settings
)
for step in range(int(sys.argv[2])):
    w.add_rows(Rows.single(step, 0.0, {"x": step, "y": -step}))
    w.barrier(False).wait()
    print(step, flush=True)
w.close("finished").wait()
"""


def start_writer(path, steps, fatal_call=0):
    command = [sys.executable, "-c", WRITER, path, str(steps), str(fatal_call)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


@pytest.mark.parametrize("fatal_call", range(1, 7))
def test_a_kill_at_any_stage_of_sealing_loses_nothing(tmp_path, fatal_call):
    with start_writer(tmp_path, 200, fatal_call) as child:
        acknowledged = len(child.stdout.read().split())
    assert child.returncode == -9
    run = open_run(tmp_path)
    values = run.series("x").values.tolist()
    assert len(values) >= acknowledged > 0
    assert (values, run.damage) == (list(range(len(values))), [])


def test_a_reader_sees_no_gap_or_duplicate_while_another_process_seals(tmp_path):
    with start_writer(tmp_path, 1500) as child:
        child.stdout.readline()
        follower, sizes = open_run(tmp_path), [0]
        while sizes[-1] < 1500 or child.poll() is None:
            assert child.poll() in (None, 0)
            for run in (follower, open_run(tmp_path)):
                values = run.series("x").values.tolist()
                assert (values, run.damage) == (list(range(len(values))), [])
                assert len(values) >= sizes[-1]
                sizes.append(len(values))
    assert kinds(tmp_path) == [".parquet"]


def test_a_journal_sealed_right_after_its_listing_is_found(job, tmp_path, monkeypatch):
    one, read = job(**EAGER).add([1, 2], {"x": 1}).flush(), files.LocalFolder.read

    def late(self, name, *span):
        if name.startswith("journal"):
            one.close()
        return read(self, name, *span)

    monkeypatch.setattr(files.LocalFolder, "read", late)
    assert open_run(tmp_path).series("x").steps.tolist() == [1, 2]
    assert kinds(tmp_path) == [".parquet"]


def test_a_read_only_folder_opens(job, tmp_path):
    job(tmp_path / "run", **EAGER).add([1], {"x": 1}).close()
    job(tmp_path / "run", **EAGER).add([2], {"x": 2}).close("failed")
    script = """
import ctypes, json, os, steplog
if os.geteuid() == 0:  # Without its capabilities, root is bound by permissions too.
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0
try:
    open("attempt-0001/probe", "w")
except PermissionError:
    print(json.dumps(steplog.open_run(".").series("x").values.tolist()))
"""
    paths = [tmp_path / "run", *(tmp_path / "run").rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=paths[0])
    finally:
        for path in paths:
            path.chmod(0o755)
    assert json.loads(printed) == [1, 2]


@pytest.mark.parametrize(("steps", "sealed"), [(100, False), (10_000, True)])
def test_a_run_left_open_is_sealed_at_exit_unless_it_is_tiny(tmp_path, steps, sealed):
    script = f"""
import atexit, sys
atexit.register(lambda: print("pyarrow" in sys.modules, "pandas" in sys.modules))
import steplog as sl
from steplog import Histogram, Image, open_run
from steplog._base.settings import DEFAULT
from steplog.store.write import sealing
run = sl.Run(sys.argv[1], loggers=[])
for step in range({steps}):
    sl.log_averaged("x", step)
    run.step()
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed.split() == [str(sealed), "False"]
    assert (tmp_path / SEGMENT).exists() == sealed
    assert len(open_run(tmp_path).series("x")) == steps


def test_wide_buckets_keep_their_extremes_and_nans(tmp_path):
    numbers = np.random.default_rng(0).random(12_000)
    numbers[[100, 7000, 7001]] = math.nan
    with sl.Run(tmp_path, loggers=[]) as run:
        for number in numbers.tolist():
            sl.log_averaged("x", number)
            run.step()
    wanted = {0, 11_999, 100, 7000}
    for start in (0, 4000, 8000):
        bucket = numbers[start : start + 4000]
        wanted |= {start + np.nanargmin(bucket), start + np.nanargmax(bucket)}
    assert set(open_run(tmp_path).series("x", max_points=11).steps - 1) == wanted
