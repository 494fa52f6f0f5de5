import os
import subprocess
import sys

import pytest
from versions import cli_runner

from steplog.cli.app import app
from steplog.store.format.rows import Rows
from steplog.store.format.schema import LogRecord
from steplog.store.write.writer import Writer


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "NO_COLOR", "STEPLOG_TRACEBACK", "STEPLOG_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def store():
    """Writes an attempt. A series is a list of values for steps 1, 2, 3..., None for gaps."""
    writers = []

    def write(dir, series=(), *, config=None, logs=(), events=(), status="finished", **more):
        writer = Writer(dir, name=None, config=config, rank_count=1, append=False, warn=[].append)
        writers.append(writer)
        writer.begin(start := more.get("start"), start)
        series = dict(series)
        for i in range(max(map(len, series.values()), default=0)):
            row = {k: v[i] for k, v in series.items() if i < len(v) and v[i] is not None}
            writer.add_rows(Rows.single((start or 0) + i + 1, 1000.0 + i, row, "window"))
        for rank, level, message in logs:
            writer.add_logs([LogRecord(1000.0, 1, rank, level, "test", message)])
        for event in events:
            writer.add_event(event)
        running = status == "running"
        assert (writer.barrier(False) if running else writer.close(status, more.get("error"))).wait(
            60
        )
        return writer

    yield write
    for writer in writers:
        writer.close("finished", None).wait(60)
        writer.join(60)


@pytest.fixture
def cli():
    def run(*arguments, code=0):
        result = cli_runner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def spawn():
    """Starts the command as a process of its own."""
    processes = []

    def start(*arguments, stdout=subprocess.PIPE, **env):
        command = [sys.executable, "-m", "steplog", *arguments]
        options = {"stdout": stdout, "stderr": subprocess.PIPE, "env": os.environ | env}
        processes.append(subprocess.Popen(command, text=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def on_terminal(spawn):
    def run(*arguments, **env):
        ours, theirs = os.openpty()
        process = spawn(*arguments, stdout=theirs, **{"TERM": "xterm", "LC_ALL": "C.UTF-8"} | env)
        os.close(theirs)
        data = b""
        with open(ours, "rb", buffering=0) as terminal:
            try:
                while chunk := terminal.read(65536):
                    data += chunk
            except OSError:  # How Linux says that the other end has closed.
                pass
        assert process.wait(60) == 0, process.stderr.read()
        return data.decode().replace("\r\n", "\n")

    return run
