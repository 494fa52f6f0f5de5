"""Mirroring to moto's S3 server, through a loopback proxy that counts bytes and can be stopped."""

import contextlib
import http.client
import http.server
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.parse

import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from single import tuned

import steplog as sl

QUICK = {"mirror_every": 0.05, "mirror_retry": 0.02, "mirror_start": 60}


class Proxy:
    def __init__(self, upstream):
        self.upstream, self.port, self.puts = upstream, 0, []
        self.after_change = lambda: None
        self.server, self.connections = None, []
        self.start()

    def start(self):
        proxy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                proxy.connections.append(self.connection)
                with contextlib.suppress(OSError):
                    super().handle()

            def forward(self):
                size = int(self.headers.get("Content-Length", 0))
                body = self.rfile.read(size)
                if len(body) < size:
                    raise ConnectionResetError
                headers = {k: v for k, v in self.headers.items() if k != "Expect"}
                status, headers, answer = proxy.ask(self.command, self.path, body, headers)
                if self.command == "PUT":
                    proxy.puts.append((urllib.parse.unquote(self.path), size))
                if self.command in ("PUT", "DELETE"):
                    proxy.after_change()
                self.send_response_only(status)
                for key, value in headers:
                    if key.lower() != "connection":
                        self.send_header(key, value)
                self.end_headers()
                self.wfile.write(answer)

            do_GET = do_HEAD = do_PUT = do_DELETE = forward

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.port = self.server.server_port
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()
        while self.connections:
            with contextlib.suppress(OSError):
                self.connections.pop().shutdown(socket.SHUT_RDWR)

    def ask(self, method, path, body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as server:
            server.request(method, path, body, headers or {})
            response = server.getresponse()
            return response.status, response.getheaders(), response.read()

    def objects(self):
        """What the bucket holds, by the server's own listing."""
        listing = self.ask("GET", f"/{self.bucket}?list-type=2")[2].decode()
        found = re.findall(r"<Key>run/(.*?)</Key>.*?<Size>(\d+)</Size>", listing, re.DOTALL)
        return {key: int(size) for key, size in found}


@pytest.fixture(scope="module")
def moto_port():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3(moto_port, monkeypatch):
    proxy = Proxy(moto_port)
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}",
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
        "MAX_ATTEMPTS": "1",
        "REQUEST_CHECKSUM_CALCULATION": "when_required",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    proxy.bucket = f"bucket-{os.urandom(4).hex()}"
    proxy.url = f"s3://{proxy.bucket}/run"
    assert proxy.ask("PUT", f"/{proxy.bucket}")[0] == 200
    yield proxy
    proxy.stop()


def quick(**settings):
    return tuned(**QUICK | settings)


Run = quick()


def train(run, *losses):
    for loss in losses:
        sl.log_averaged("loss", loss)
        run.step()
    run.flush()


def losses(where, **options):
    try:
        reader = sl.open_run(where) if not hasattr(where, "series") else where
        return reader.series("loss", **options).values.tolist()
    except (FileNotFoundError, KeyError):
        return []


def local_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def said(caplog, words):
    return [m for r in caplog.records if r.name == "steplog" and words in (m := r.getMessage())]


def script(s3, folder, body, before=""):
    """Runs a job that has taken steps 1 to 3."""
    start = f"""
import os, signal, time
import steplog as sl
run = sl.Run({str(folder)!r}, mirror={s3.url!r}, loggers=[])
{before}
for loss in (1, 2, 3):
    sl.log_averaged("loss", loss)
    run.step()
run.flush()
"""
    return subprocess.run([sys.executable, "-c", start + body], capture_output=True, text=True)


def test_a_live_run_is_read_at_its_url_and_ends_as_the_local_folder(s3, tmp_path, until):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    with Run(tmp_path, mirror=s3.url, config={"lr": 0.5}, loggers=[]) as run:
        run.write({"picture": sl.Image(pixels)})
        sl.log("hello")
        train(run, 1, 2)
        until(lambda: losses(s3.url) == [1, 2])
        reader = sl.open_run(s3.url)
        train(run, 3)
        until(lambda: losses(reader) == [1, 2, 3])
        assert (reader.status, reader.config) == ("running", {"lr": 0.5})
        assert reader.series("picture").values[0].to_png() == sl.Image(pixels).to_png()
        train(run, 4)
    assert (losses(reader), reader.status, reader.damage) == ([1, 2, 3, 4], "finished", [])
    assert [line.message for line in reader.logs()] == ["hello"]
    assert s3.objects() == local_files(tmp_path)
    assert [found.path for found in sl.list_runs(f"s3://{s3.bucket}")] == [s3.url]


def test_heartbeats_keep_a_live_run_from_reading_as_lost_without_resending_its_config(
    s3, tmp_path, until, monkeypatch
):
    with quick(heartbeat_every=0.02)(tmp_path, mirror=s3.url, loggers=[]) as run:
        train(run, 1)
        until(lambda: losses(s3.url) == [1])
        reader = sl.open_run(s3.url)
        s3.puts.clear()
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 600)
        until(lambda: len(s3.puts) > 2 and reader.status == "running")
        assert {path.rpartition("/")[2] for path, _ in s3.puts} == {"heartbeat"}


def test_after_every_change_to_the_store_a_reader_sees_a_prefix(s3, tmp_path, until):
    views, readers = [], []

    def look():
        try:
            readers[:] = readers or [sl.open_run(s3.url)]
            views.append((readers[0].status, losses(readers[0]), losses(sl.open_run(s3.url))))
        except Exception as error:
            views.append(error)

    s3.after_change = look
    with quick(journal_bytes=200)(tmp_path, mirror=s3.url, loggers=[]) as run:
        for first in range(0, 8, 2):
            train(run, *range(first, first + 2))
            until(lambda: views and views[-1][1][-1:] == [run.global_step - 1])
    for status, followed, fresh in views:
        assert followed == fresh == list(range(8 if status == "finished" else len(fresh)))
    sizes = [len(fresh) for *_, fresh in views]
    assert sizes == sorted(sizes)
    assert views[-1][0] == "finished"
    assert any(name.endswith(".parquet") for name in s3.objects())
    assert s3.objects() == local_files(tmp_path)


@pytest.mark.parametrize(("rows_a_round", "dtype"), [(1, "f8"), (100, "f8"), (100, "f4")])
def test_uploads_total_at_most_three_times_the_final_size(s3, tmp_path, until, rows_a_round, dtype):
    random = np.random.default_rng(0)
    with Run(tmp_path, mirror=s3.url, loggers=[], health=False) as run:
        for done in range(1, 21):
            for row in random.random((rows_a_round, 20), dtype).tolist():
                sl.log_dict({f"train/metric_{i}": value for i, value in enumerate(row)})
                run.step()
            run.flush()
            until(lambda done=done: sum(path.endswith(".z") for path, _ in s3.puts) >= done)
    assert len(sl.open_run(s3.url).table()) == 20 * rows_a_round * 20
    assert sum(size for _, size in s3.puts) <= 3 * sum(s3.objects().values())
    data = [path for path, _ in s3.puts if not path.endswith(("manifest.json", "heartbeat"))]
    assert len(data) == len(set(data))


def test_an_outage_warns_once_and_the_mirror_catches_up(s3, tmp_path, until, caplog):
    with Run(tmp_path, mirror=s3.url, loggers=[]) as run:
        train(run, 1)
        until(lambda: losses(s3.url) == [1])
        s3.stop()
        train(run, 2)
        until(lambda: said(caplog, "Cannot mirror"))
        train(run, 3)
        assert losses(tmp_path) == [1, 2, 3]
        s3.start()
        until(lambda: losses(s3.url) == [1, 2, 3])
    assert len(said(caplog, "mirror")) == 1


def test_close_says_what_is_missing_and_a_later_attempt_sends_it(s3, tmp_path, caplog):
    s3.stop()
    with quick(mirror_close=0.2)(tmp_path, mirror=s3.url, loggers=[]) as run:
        train(run, 1, 2)
    assert said(caplog, "Not transferred: the status and the newest rows of this attempt")
    s3.start()
    Run(tmp_path, mirror=s3.url, loggers=[]).close()
    assert losses(s3.url) == [1, 2]
    assert s3.objects() == local_files(tmp_path)


@pytest.mark.parametrize("down_at_the_start", [False, True])
def test_a_new_machine_continues_the_mirrored_run(s3, tmp_path, until, down_at_the_start):
    with Run(tmp_path / "old", mirror=s3.url, loggers=[]) as run:
        train(run, 10, 10, 10)
        state = run.state_dict()
        train(run, 10, 10)
    s3.puts.clear()
    if down_at_the_start:
        s3.stop()
    with Run(tmp_path / "new", mirror=s3.url, loggers=[]) as run:
        run.load_state_dict(state)
        train(run, 20)
        if down_at_the_start:
            assert losses(tmp_path / "new") == [20]
            s3.start()
        else:
            until(lambda: losses(tmp_path / "new") == [10, 10, 10, 20])
        until(lambda: losses(s3.url) == [10, 10, 10, 20])
        train(run, 20, 20)
    for where in (s3.url, tmp_path / "new"):
        assert sl.open_run(where).attempts == [1, 2]
        assert losses(where) == [10, 10, 10, 20, 20, 20]
        assert losses(where, attempt=1) == [10] * 5
    assert not [path for path, _ in s3.puts if "attempt-0001" in path]


def test_a_store_that_never_answers_does_not_hold_up_the_local_one(s3, tmp_path, monkeypatch):
    impatient = quick(mirror_start=0.1, mirror_close=0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with impatient(tmp_path, mirror=s3.url, loggers=[]) as run, silent.accept()[0]:
            train(run, 1, 2)
            assert losses(tmp_path) == [1, 2]


def test_a_killed_job_that_never_reached_the_store_is_sent_and_renumbered_later(s3, tmp_path):
    with Run(tmp_path / "old", mirror=s3.url, loggers=[]) as run:
        train(run, 9, 9, 9, 9)
    s3.stop()
    killed = script(s3, tmp_path / "new", "os.kill(os.getpid(), signal.SIGKILL)")
    assert killed.returncode == -signal.SIGKILL
    s3.start()
    with Run(tmp_path / "new", mirror=s3.url, loggers=[]) as run:
        run.rewind(2)
        train(run, 30)
    for where in (s3.url, tmp_path / "new"):
        assert losses(where) == [1, 2, 30]
        assert [losses(where, attempt=n) for n in (1, 2, 3)] == [[9] * 4, [1, 2, 3], [30]]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", "finished"),
        ("1 / 0", "failed"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", "interrupted"),
        ("if not os.fork(): raise SystemExit\nos.wait()", "finished"),
    ],
)
def test_the_last_rows_are_sent_however_the_process_ends(s3, tmp_path, monkeypatch, ending, status):
    # By name, since looking one up takes a thread pool, and Python shuts those before `atexit`.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{s3.port}")
    # A hurried end has 3.5 s, and a busy machine needs more to set up the first connection.
    connected = f"while not sl.list_runs('s3://{s3.bucket}'): time.sleep(0.05)"
    job = script(s3, tmp_path, ending, "" if status == "finished" else connected)
    assert (losses(s3.url), sl.open_run(s3.url).status) == ([1, 2, 3], status), job.stderr
    assert "steplog:" not in job.stderr


def test_a_reader_works_in_a_forked_child(s3, tmp_path):
    body = f"""
run.close()
reader = sl.open_run({s3.url!r})
if not os.fork():
    print(reader.series("loss").values.tolist(), flush=True)
    os._exit(0)
os.wait()
"""
    assert script(s3, tmp_path, body).stdout == "[1.0, 2.0, 3.0]\n"


def test_two_machines_that_open_at_once_get_an_attempt_each(s3, tmp_path):
    runs = [Run(tmp_path / name, mirror=s3.url, append=True, loggers=[]) for name in "ab"]
    for step, run in enumerate(runs):
        run.write({"loss": step}, step=step)
    for run in reversed(runs):
        run.close()
    assert (sl.open_run(s3.url).attempts, losses(s3.url)) == ([1, 2], [0, 1])
    assert losses(tmp_path / "a") == [0, 1]


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_other_file_systems_serve_too_and_a_rewind_adds_an_attempt(tmp_path, protocol):
    url = f"{protocol}://{tmp_path}/mirror[1]"
    with sl.Run(tmp_path / "old", mirror=url, loggers=[]) as run:
        train(run, 1, 1, 1)
        run.rewind(2)
        train(run, 2, 2)
    with sl.Run(tmp_path / "new", mirror=url, loggers=[]) as run:
        run.rewind(3)
        train(run, 3)
    for where in (url, tmp_path / "new"):
        assert (sl.open_run(where).attempts, losses(where)) == ([1, 2, 3], [1, 1, 2, 3])


@pytest.mark.parametrize(
    ("url", "error", "cure"),
    [
        (False, TypeError, "URL as a str"),
        ("", ValueError, "s3://bucket/runs/baseline"),
        ("bucket/run", ValueError, "got 'bucket/run'"),
        ("s3://", ValueError, "s3://bucket/runs/baseline"),
        ("s4://me:secret@bucket/run", ValueError, r"me:\*\*\*@bucket.*unknown protocol 's4'"),
        ("http://127.0.0.1/run", ValueError, "AWS_ENDPOINT_URL"),
        ("file://{dir}/inside", ValueError, "overlaps"),
    ],
)
def test_a_bad_url_raises_at_the_call(tmp_path, url, error, cure):
    with pytest.raises(error, match=cure):
        sl.Run(tmp_path / "run", mirror=url.format(dir=tmp_path / "run") if url else url)
    assert not (tmp_path / "run").exists()


def test_a_missing_driver_raises_and_names_the_extra(s3, tmp_path):
    code = "import sys, steplog; sys.modules['s3fs'] = None; "
    code += f"steplog.Run({str(tmp_path)!r}, mirror={s3.url!r})"
    job = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'steplog[s3]'" in job.stderr.splitlines()[-1]
