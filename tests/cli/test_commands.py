import json
import math
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

import steplog
from steplog.store.format import crashes
from steplog.store.format.files import LocalFolder
from steplog.store.format.schema import LOGS, Event, LogRecord

NAN = math.nan
ODD = "[red]x[/red]\x1b]0;title\x07\x9b2J\u202e"


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def uncolored(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def first_column(result):
    return [line.split()[0] for line in result.stdout.splitlines()[1:]]


@pytest.fixture
def sweep(store):
    for name, lr, losses in (("a", 0.1, [3, 2, 4]), ("b", 0.01, [3, 1, NAN]), ("c", 1.0, [5])):
        series = {"train/loss": [0.5], "val/loss": losses, "margin": losses}
        store(f"runs/{name}", series, config={"opt": {"lr": lr}, "depth": 2, "clip": NAN})


def test_ls_shows_the_best_validation_value_and_only_the_config_that_differs(cli, sweep):
    header, *rows = cli("ls", "runs", "--sort", "best").stdout.splitlines()
    assert header.split() == ["run", "status", "step", "updated", "min", "val/loss", "opt.lr"]
    assert [re.sub(r"\w+ ago", "", row).split() for row in rows] == [
        ["b", "finished", "(nonfinite)", "3", "1", "(now", "nan)", "0.01"],
        ["a", "finished", "3", "2", "0.1"],
        ["c", "finished", "1", "5", "1.0"],
    ]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("", "cba"),
        ("-s run", "abc"),
        ("-s opt.lr -r", "cab"),
        ("-s val/loss:max", "cab"),
        ("-s margin -r", "acb"),  # Its last value, and b's is NaN.
        ("-m margin:min -s best", "bac"),
    ],
)
def test_ls_sorts(cli, sweep, options, order):
    assert first_column(cli("ls", "runs", *options.split())) == list(order)


def test_a_brief_list_reads_no_series_of_runs_that_were_checked_as_they_trained(cli, sweep):
    for path in Path("runs").glob("*/*/manifest.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"judged": True}))
    next(Path("runs/a").glob("*/journal-*")).write_text("broken\n")
    result = cli("ls", "runs", "--brief")
    assert result.stdout.split()[:5] == ["run", "status", "step", "updated", "opt.lr"]
    assert (first_column(result), result.stderr) == (list("cba"), "")


def test_ls_gives_strict_json_from_a_url(cli, sweep, tmp_path):
    (run,) = strict(cli("ls", f"file://{tmp_path}/runs/b", "--json").stdout)
    best = {"name": "val/loss", "direction": "min", "value": 1, "step": 2, "last": "NaN"}
    assert (run["best"], run["config"]["clip"]) == ([best], "NaN")


def test_the_step_of_a_resumed_live_run_is_its_newest_visible_one(cli, store):
    store("run", {"x": [1] * 9}, status="failed")
    store("run", {"x": [1] * 2}, start=4, status="running")
    (run,) = strict(cli("ls", "run", "--json").stdout)
    assert (run["status"], run["step"]) == ("running", 6)


@pytest.mark.parametrize("command", ["ls", "show", "export"])
def test_damage_goes_to_stderr_and_the_rest_is_read(cli, store, command):
    store("run", {"loss": [7.5, 8.5]})
    (journal,) = Path("run").glob("*/journal-*")
    journal.write_bytes(b"broken\n" + journal.read_bytes())
    result = cli(command, "run")
    assert "7.5" in result.stdout
    assert re.fullmatch(r"steplog: warning: .*line 1 is damaged.*\n", result.stderr)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("ls nowhere", "There is no folder nowhere"),
        ("show nowhere", "There is no folder nowhere"),
        ("show runs/a/attempt-0001/manifest.json", "is a file"),
        ("ls unknown://x", "such as s3://"),
        ("view runs/a/attempt-0001", "Pass the run's folder"),
        ("import memory://logs new", "Download them first"),
        ("ls runs -m val/los", "Did you mean 'val/loss'"),
        ("ls runs -s lr", "Did you mean 'opt.lr'"),
        ("tail runs/a -l loud", "Unknown level 'loud'"),
        ("tag runs", "holds 3 runs"),
        ("export runs/a -o a.xlsx", "--format"),
        ("export runs/a -o runs/a/a.csv --force", "inside a run"),
        ("export runs/a -o runs/b/attempt-0001/a.csv", "inside a run"),
        ("export runs/a -o nowhere/a.csv", "There is no folder"),
        ("report runs -o runs", "is a folder"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(cli, sweep, command, said):
    result = cli(*command.split(), code=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert said in result.stderr


def test_show_keeps_a_one_step_spike_dip_and_nan_in_noise(cli, store):
    values = np.random.default_rng(0).normal(0, 0.01, 3000)
    values[[700, 1500, 2300]] = 50, -50, NAN
    store("run", {"x": values.tolist()})
    (row,) = re.findall(r"^x .*", cli("show", "run", "--ascii").stdout, re.MULTILINE)
    line = row.split()[-1]
    assert re.sub("[~=]", "", line) == "#_!"
    assert [line.index(mark) for mark in "#_!"] == [
        len(line) * i // 3000 for i in (700, 1500, 2300)
    ]


def test_show_keeps_a_spike_that_its_window_averages_away(cli):
    with steplog.Run("run", log_every=100, loggers=[], health=False) as run:
        for step in range(1000):
            steplog.log_averaged("x", 60 if step == 450 else 10 - step // 100 + step % 2)
            run.step()
    (row,) = re.findall(r"^x .*", cli("show", "run", "--ascii").stdout, re.MULTILINE)
    assert re.fullmatch(r"[._]+#+[._]+", row.split()[-1])


@pytest.mark.parametrize("values", [[1e308, -1e308], [NAN], [math.inf, 1], [0, 0], ["a", 1]])
def test_unusual_series_are_shown_without_complaint(cli, store, values):
    store("run", {"x": values})
    assert cli("show", "run").stderr == ""
    assert strict(cli("show", "run", "--json").stdout)["series"]["x"]["points"] == len(values)


@pytest.mark.parametrize("command", ["ls", "show"])
@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_long_and_wide_text_fits_80_columns(store, on_terminal, command, locale):
    for n in (1, 2):
        series = {"損失/" * 30 + "loss": [-1.23456e-100, 123456789012345.0], "x": [1, 2]}
        config = {f"key{i}" * 9: "語" * 70 * n for i in range(4)}
        store(f"runs/{n}", series, config=config, events=[Event(1.0, 1, "stall", "word " * 50)])
    text = uncolored(on_terminal(command, "runs", LC_ALL=locale))
    assert 70 < max(map(cell_len, text.splitlines())) <= 80
    assert text.isascii() == (locale == "C")


@pytest.mark.parametrize("command", ["ls", "show", "tail", "export"])
def test_control_codes_and_markup_reach_a_terminal_as_text(store, on_terminal, command):
    more = {"logs": [(0, ODD, ODD)], "events": [Event(1.0, 1, ODD, ODD)], "error": ODD}
    store(ODD.replace("/", ""), {f"{ODD} loss": [1], "t": [ODD]}, config={ODD: ODD}, **more)
    text = uncolored(on_terminal(command, ".", COLUMNS="300"))
    assert "[red]x" in text
    assert r"\x1b]0;title\x07\x9b2J\u202e" in text
    assert text.replace("\n", "").isprintable()


def test_tail_counts_the_last_lines_after_choosing_by_rank_and_level(cli, store):
    logs = [(1, "ERROR", "a"), (1, "WARNING", "b"), (1, "ERROR", "c"), (0, "ERROR", "d")]
    store("run", logs=[*logs, (1, "INFO", "e")])
    result = cli("tail", "run", "-n", 2, "--rank", 1, "--level", "warning", "--json")
    assert [strict(line)["message"] for line in result.stdout.splitlines()] == ["b", "c"]
    assert cli("tail", "run", "-n", 0).stdout == ""


def test_following_gives_each_line_once_across_attempts_and_ends_on_ctrl_c(store, spawn):
    first = store("run", logs=[(0, "INFO", "one")], status="running")
    tail = spawn("tail", "-f", "run")
    assert tail.stdout.readline().endswith(" one\n")
    crashes.write(Path("run"), 1, [LogRecord(5.0, 1, 1, "ERROR", "test", "crash")], None)
    assert tail.stdout.readline().endswith(" crash\n")
    store("run", logs=[(0, "INFO", "two")])
    assert tail.stdout.readline().endswith(" two\n")
    first.add_logs([LogRecord(2000.0, 2, 0, "INFO", "test", "late")])
    assert tail.stdout.readline().endswith(" late\n")
    tail.send_signal(signal.SIGINT)
    assert (tail.wait(60), tail.stdout.read()) == (0, "")
    assert "Traceback" not in tail.stderr.read()


def test_following_goes_on_when_the_folder_is_made_anew(store, spawn):
    store("run", logs=[(0, "INFO", "old")])
    tail = spawn("tail", "-f", "run")
    assert "finished" in tail.stderr.readline()
    shutil.rmtree("run")
    store("run", logs=[(0, "INFO", "new")])
    assert [tail.stdout.readline().split()[-1] for _ in range(2)] == ["old", "new"]


@pytest.mark.parametrize("command", ["tail -f", "export", "export --format jsonl"])
def test_a_closed_pipe_ends_a_command_quietly(store, spawn, command):
    store("run", {"x" * 200: [0.5] * 1000}, logs=[(0, "INFO", "one")], status="running")
    process = spawn(*command.split(), "run")
    assert process.stdout.readline()
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (0, "")


def test_version_and_usage_errors(cli):
    assert cli("--version").stdout == f"steplog {steplog.__version__}\n"
    assert "--nope" in cli("ls", "--nope", code=2).stderr


def test_starting_the_command_imports_no_heavy_library():
    code = "import sys, steplog.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"bokeh", "pyarrow", "torch", "starlette", "fsspec", "pandas"}.isdisjoint(loaded)


def test_tail_prints_attempts_that_overlapped_in_order_of_time(cli, store):
    writers = [store("run", status="running") for _ in range(2)]
    for second in range(6):
        writers[second % 2].add_logs(
            [LogRecord(1000.0 + second, 1, 0, "INFO", "test", str(second))]
        )
    assert all(writer.barrier(False).wait(60) for writer in writers)
    assert [line[-1] for line in cli("tail", "run", "-n", 4).stdout.splitlines()] == list("2345")


def test_tail_puts_late_lines_in_their_place_and_reads_only_the_end_of_a_long_log(
    cli, store, tmp_path, monkeypatch
):
    writer = store("run", status="running")
    for line in range(60_000):  # Every seventh is stored 500 lines late.
        moment = line - 500.5 * (line % 7 == 0)
        writer.add_logs([LogRecord(moment, line, int(line == 3), "INFO", "test", str(moment))])
    writer.close("finished")
    writer.join()
    moments = sorted(line - 500.5 * (line % 7 == 0) for line in range(60_000))

    def tail(*options):
        return [
            float(line.split()[-1]) for line in cli("tail", "run", *options).stdout.splitlines()
        ]

    assert tail("--all") == moments
    assert tail("--rank", 1) == [3]
    sizes, read = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda *a: sizes.append(len(got := read(*a))) or got)
    assert tail("-n", 700) == moments[-700:]
    assert 0 < sum(sizes) < next(tmp_path.glob(f"run/*/{LOGS}*")).stat().st_size / 4


@pytest.mark.parametrize("options", [["--all"], ["-n", 3]])
def test_tail_adds_only_those_lines_of_a_crash_file_that_were_not_stored(
    cli, store, tmp_path, options
):
    lines = [LogRecord(float(at), 1, 1, "ERROR", "test", f"at-{at}") for at in (1, 2, 4)]
    writer = store("run", status="running")
    writer.add_logs([lines[0], LogRecord(3.0, 1, 0, "INFO", "test", "at-3"), lines[2]])
    writer.close("failed")
    writer.join()
    crashes.write(tmp_path / "run", 1, lines, "Traceback")
    shown = [line[-1] for line in cli("tail", "run", *options).stdout.splitlines()]
    assert shown == list("1234" if options == ["--all"] else "234")
