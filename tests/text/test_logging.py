"""`configure_logging` in one process."""

import io
import logging
import os
import re
import sys
import time
import tracemalloc
import warnings
from datetime import datetime, timedelta

import pytest
from launch import script
from single import python, start

import steplog as sl
from steplog.recording import hosting
from steplog.text.gathering import MAX_HELD, WarningPool
from steplog.text.lines import Line
from steplog.text.repeats import Repeats


def said(text):
    """The lines without their timestamps and padding."""
    return [" ".join(re.sub(r"^[-\d :.+]+ ", "", line).split()) for line in text.splitlines()]


@pytest.fixture
def name(request):
    return request.node.name


def test_own_debug_shows_and_a_library_shows_only_from_warning(capsys, tmp_path):
    library = logging.getLogger("chatty")
    library.setLevel(logging.DEBUG)
    file = tmp_path / "new" / "train.log"
    options = {"own": "mine", "levels": {"chatty.io": "INFO", "mine.data": "ERROR"}, "file": file}
    with sl.configure_logging("DEBUG", **options), start(tmp_path / "r"):
        logging.getLogger("mine.model").debug("a")
        logging.getLogger("mine.data").warning("no")
        logging.getLogger("minefield").info("no")
        library.info("no")
        library.warning("b")
        logging.getLogger("chatty.io").info("c")
        sl.log("d")
        library.error("e")
    out, err = capsys.readouterr()
    first = ["DEBUG mine.model: a", "WARNING chatty: b", "INFO chatty.io: c"]
    assert (said(out), said(err)) == ([*first, "d"], ["ERROR chatty: e"])
    assert said(file.read_text()) == [*first, "INFO steplog: d", "ERROR chatty: e"]
    assert [record.message for record in sl.open_run(tmp_path / "r").logs()] == list("abcde")


def test_no_line_doubles_and_undoing_restores_everything(tmp_path):
    done = python(
        """
        import logging, sys, warnings, steplog as sl
        from rich.logging import RichHandler
        logging.basicConfig(level="INFO", format="basic %(message)s")
        logging.root.addHandler(logging.FileHandler("theirs.log"))
        log, lone, rich = map(logging.getLogger, ["__main__", "lone", "pretty"])
        lone.propagate = False
        rich.addHandler(RichHandler())

        def state():
            root = logging.root
            return (root.level, log.level, [(h, h.filters[:]) for h in root.handlers],
                    logging.getLogRecordFactory(), warnings.showwarning, sys.excepthook)

        before = state()
        first, second = sl.configure_logging("DEBUG"), sl.configure_logging("DEBUG")
        first.undo()
        log.debug("a"); lone.warning("b"); rich.warning("c"); logging.info("d")
        second.undo()
        assert state() == before
        log.info("e")
        sl.configure_logging()
        logging.basicConfig(force=True)
        log.info("f")
        """,
        tmp_path,
    )
    expected = ["DEBUG __main__: a", "WARNING lone: b", "WARNING pretty: c", "INFO __main__: f"]
    assert (said(done.stdout), done.stderr) == (expected, "basic e\n")
    assert (tmp_path / "theirs.log").read_text().split() == list("acde")


def test_caplog_still_sees_records(caplog, capsys, name):
    with sl.configure_logging():
        sl.get_logger(name).info("seen")
    assert caplog.messages == ["seen"]
    assert capsys.readouterr().out.count("seen") == 1


def test_get_logger_keeps_its_own_level_and_file(capsys, tmp_path, name):
    for _ in range(2):
        log = sl.get_logger(name, "DEBUG", tmp_path / "own.log")
    with sl.configure_logging("ERROR"):
        log.debug("a")
    assert said(capsys.readouterr().out) == [f"DEBUG {name}: a"]
    assert said((tmp_path / "own.log").read_text()) == [f"DEBUG {name}: a"]


def test_a_time_zone_changes_only_the_timestamps(tmp_path, name):
    before = time.tzname, os.environ.get("TZ"), logging.Formatter.converter
    with sl.configure_logging(file=tmp_path / "log", tz="Asia/Kolkata"):
        began = time.time()
        sl.get_logger(name).info("x")
        assert (time.tzname, os.environ.get("TZ"), logging.Formatter.converter) == before
    moment = datetime.fromisoformat((tmp_path / "log").read_text()[:29].replace(",", "."))
    assert moment.utcoffset() == timedelta(hours=5, minutes=30)
    assert began - 0.002 <= moment.timestamp() <= time.time()


def test_critical_is_never_lost(capsys):
    with sl.configure_logging(99, third_party=99):
        for _ in range(20):
            logging.getLogger("library").critical("x")
    assert said(capsys.readouterr().err) == ["CRITICAL library: x"] * 20


def test_warnings_are_captured(capsys):
    with warnings.catch_warnings(), sl.configure_logging():
        warnings.simplefilter("always")
        warnings.warn("100% old", FutureWarning, stacklevel=1)
    (line,) = said(capsys.readouterr().out)
    assert line.startswith(f"WARNING py.warnings: FutureWarning: 100% old ({__file__}:")


def test_repeats_are_held_back_and_counted_in_the_run(capsys, tmp_path, name):
    with sl.configure_logging(), start(tmp_path):
        log = sl.get_logger(name)
        for index in range(100):
            log.error("bad")
            log.warning("batch %d", index)
            log.info("step %d", index)
    run = sl.open_run(tmp_path)
    errors = ["bad"] * 5 + ["Held back 95 more of: bad"]
    assert [record.message for record in run.logs("ERROR")] == errors
    assert said(capsys.readouterr().err) == [f"ERROR {name}: {text}" for text in errors]
    assert [record.message for record in run.logs() if record.level == "WARNING"] == [
        *(f"batch {index}" for index in range(50)),
        "Held back 50 more like: batch 99",
    ]
    assert sum(record.level == "INFO" for record in run.logs()) == 100


def test_flood_control_loses_no_count_in_bounded_memory():
    repeats, accounted = Repeats(), 0

    def counted(lines):
        return sum(int(line.message.split()[2]) for line in lines)

    tracemalloc.start()
    for index in range(7 * 6000):
        line = Line(0.0, logging.ERROR, "a", f"{index // 7:01000}")
        due, passes = repeats.admit(line, None, 0.0)
        accounted += passes + counted(due)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert size < 2_000_000
    assert accounted + counted(repeats.expire(60.0)) == 7 * 6000
    assert repeats.admit(line, None, 60.0) == ([], True)


def test_a_warning_waits_for_all_ranks_or_a_moment():
    gathering, line = WarningPool(3, 2.0), Line(0.0, logging.WARNING, "a", "b")
    for rank in (0, 0, 2):
        gathering.add(rank, line, 0, 0.0)
    assert gathering.release(0.0) == []
    gathering.add(1, line, 0, 0.0)
    assert [held.ranks for held in gathering.release(0.0)] == [{0, 1, 2}]
    assert [held.ranks for held in gathering.release(2.0)] == [{0}]
    for index in range(MAX_HELD + 1):
        gathering.add(0, line._replace(message=str(index)), 0, 0.0)
    assert len(gathering.release(0.0)) == MAX_HELD // 2 + 1


def test_a_notice_of_steplog_is_shown_and_stored_once(capsys, tmp_path):
    with sl.configure_logging(), start(tmp_path) as run:
        hosting.warn(run, "test", "Mind this.")
    assert said(capsys.readouterr().out) == ["WARNING steplog: Mind this."]
    assert [record.message for record in sl.open_run(tmp_path).logs()] == ["Mind this."]


def test_awkward_text_stays_text_on_an_ascii_console(monkeypatch, tmp_path, name):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(console := io.BytesIO(), "ascii"))
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's raise on a bad format.
    with sl.configure_logging(file=tmp_path / "log"), start(tmp_path / "r"):
        log = sl.get_logger(name)
        log.info("é \udc80 \x1b[31mred\x1b[2J\nnext")
        log.info("%d", "many")
        log.info("a" * 50_000 + "z" * 50_000)
    first, second, third, fourth = console.getvalue().decode().splitlines()
    assert first.endswith(r"\xe9 \udc80 red\x1b[2J")
    assert second == "    next"
    assert "%d [cannot be formatted at" in third
    note = "[... 67,232 characters cut: the limit is 32,768 ...]"
    assert fourth.endswith(cut := f"{'a' * 16384} {note} {'z' * 16384}")
    assert r"é \udc80" in (tmp_path / "log").read_text("utf-8")
    assert sl.open_run(tmp_path / "r").logs()[-1].message == cut


def test_a_closed_pipe_does_not_stop_training(tmp_path):
    done = python(
        """
        import os, steplog as sl
        read, write = os.pipe()
        os.dup2(write, 1); os.close(read)
        sl.configure_logging(file="log")
        with sl.Run("r", loggers=[]):
            for index in range(3):
                sl.get_logger("a").info("line %d", index)
        """,
        tmp_path,
    )
    (line,) = said(done.stderr)
    assert line.startswith("WARNING steplog: Cannot print to stdout")
    assert (tmp_path / "log").read_text().count("a: line") == 3
    assert len(sl.open_run(tmp_path / "r").logs()) == 4


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_warns_once(capsys, name):
    with sl.configure_logging(file="/dev/full"):
        sl.get_logger(name).info("a")
        sl.get_logger(name).info("b")
    out, err = capsys.readouterr()
    assert (len(said(out)), err.count("Cannot write /dev/full")) == (2, 1)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"level": "LOUD"}, ValueError, "'LOUD'"),
        ({"levels": {"a": None}}, ValueError, r"levels\['a'\]"),
        ({"levels": ["a"]}, TypeError, "levels must map"),
        ({"own": [os]}, TypeError, "logger's name"),
        ({"tz": "Mars/Olympus"}, ValueError, "Mars/Olympus"),
        ({"file": 3}, TypeError, "file must be a path"),
        ({"file": "."}, OSError, "can be appended to"),
    ],
)
def test_a_mistake_raises_and_leaves_the_configuration(options, error, text, capsys):
    with sl.configure_logging():
        with pytest.raises(error, match=text):
            sl.configure_logging(**options)
        logging.getLogger("__main__").info("still")
    assert said(capsys.readouterr().out) == ["INFO __main__: still"]


def test_signal_handlers_threads_and_forks_log_at_once(tmp_path):
    done = script(
        """
        import itertools, os, signal, threading, steplog as sl
        sl.configure_logging(file="log")
        log, numbers, done = sl.get_logger("a"), itertools.count(), threading.Event()

        def say(*_):
            log.info("line %d", next(numbers))

        def chatter():
            while not done.is_set():
                say()

        def on_alarm(*_):
            say()
            if not done.is_set():
                signal.setitimer(signal.ITIMER_REAL, 0.001)

        with sl.Run("r", loggers=[]):
            (thread := threading.Thread(target=chatter)).start()
            for index in range(10):
                if not (pid := os.fork()):
                    log.warning("child %d", index)
                    os._exit(0)
                assert os.waitpid(pid, 0)[1] == 0
            signal.signal(signal.SIGALRM, on_alarm)
            on_alarm()
            for _ in range(3000):
                say()
            done.set()
            signal.setitimer(signal.ITIMER_REAL, 0)
            thread.join()
        open("count", "w").write(str(next(numbers)))
        """,
        cwd=tmp_path,
        env={"PYTHONWARNINGS": "ignore"},
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")
    lines = [f"INFO a: line {n}" for n in range(int((tmp_path / "count").read_text()))]
    expected = sorted([*lines, *(f"WARNING a: child {index}" for index in range(10))])
    assert sorted(said(done.stdout)) == expected
    assert sorted(said((tmp_path / "log").read_text())) == expected
    assert len(sl.open_run(tmp_path / "r").logs()) == len(lines)
