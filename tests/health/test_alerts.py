"""`Run(on_event=f)`."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import launch
import pytest
from markdown_files import ROOT, blocks
from single import python, start

import steplog as sl
from steplog.runtime.shutdown import closing


def spoil(run, *names):
    sl.log_dict(dict.fromkeys(names, math.nan))
    run.step()


def test_f_gets_each_stored_finding_on_another_thread_and_ten_of_a_flood(tmp_path):
    got = []
    with start(tmp_path, on_event=lambda e: got.append((e, threading.current_thread()))) as run:
        for step in range(1, 61):
            sl.log_averaged("loss", 1.0 if step < 30 else 9.0)
            run.step()
        spoil(run, *(f"name{i}" for i in range(600)))
    events = sl.open_run(tmp_path).events()
    assert [event.kind for event in events] == ["spike", "diverged", *["nonfinite"] * 600]
    assert [event for event, _ in got] == events[:12]
    (thread,) = {thread for _, thread in got}
    assert thread is not threading.current_thread()
    thread.join(30)
    assert not thread.is_alive()


def test_a_raising_f_warns_once_and_is_called_again(tmp_path, caplog):
    got = []

    def broken(event):
        got.append(event.name)
        raise SystemExit("no chat")

    with start(tmp_path, on_event=broken) as run:
        spoil(run, "a")
        spoil(run, "b")
    assert got == ["a", "b"]
    assert caplog.text.count("no chat") == 1
    assert sl.open_run(tmp_path).status == "finished"


def test_a_stuck_f_holds_up_neither_steps_nor_flush_nor_close(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(closing, "_LAST_CALLS", 0.01)
    got, release = [], threading.Event()
    with start(tmp_path, on_event=lambda event: (got.append(event.name), release.wait())) as run:
        spoil(run, "a")
        launch.until(lambda: got)
        spoil(run, "b")
        run.flush()
    assert (sl.open_run(tmp_path).status, got) == ("finished", ["a"])
    assert "before on_event was done with 2 of its events" in caplog.text
    release.set()
    launch.until(lambda: got == ["a", "b"])


def test_only_rank_0_is_told_of_another_ranks_failure_and_before_it_closes(tmp_path):
    def job(rank):
        got = []
        try:
            with start(tmp_path, on_event=got.append, health=False) as run:
                run.step()
                if rank == 1:
                    raise OSError("no such shard")
                launch.until(lambda: got)
                raise RuntimeError("a peer has gone")
        except (OSError, RuntimeError):
            return [(e.kind, e.step, e.ranks, e.message, list(e.stacks)) for e in got]

    said = "The run failed in step 2 on rank 1: OSError: no such shard"
    assert [each.value for each in launch.ranks(2, job)] == [[("failure", 2, (1,), said, [1])], []]


def test_what_cannot_be_called_is_refused_before_a_folder_is_made(tmp_path):
    async def later(event):
        pass

    for wrong, cure in (("a URL", "must be a function"), (later, "asyncio.run")):
        with pytest.raises(TypeError, match=cure):
            sl.Run(tmp_path / "run", on_event=wrong)
    assert not (tmp_path / "run").exists()


def test_the_manuals_webhook_posts_a_finding_and_an_uncaught_error(tmp_path, monkeypatch):
    posts = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    (code,) = (code for _, code in blocks(ROOT / "docs/health.md", "python") if "WEBHOOK" in code)
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("CHAT_WEBHOOK", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        python(f"{code}\nsl.log_averaged('loss', float('nan'))\nrun.step()\n1 / 0", tmp_path, 1)
        server.shutdown()
    assert posts == [
        'baseline: "loss" first became NaN at step 1 on rank 0.',
        "baseline: The run failed in step 2 on rank 0: ZeroDivisionError: division by zero",
    ]
