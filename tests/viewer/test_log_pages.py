"""What api/logs says of a line, and that its cursors lose and repeat none."""

import json
import math
import random
import time

import pytest
from viewer.page_kit import START, write_attempt
from viewer.test_server import get, tuned_client

import steplog as sl
from steplog.store.format import crashes
from steplog.store.format.schema import LogRecord

SIDE = {"role": "side", "append": True}


def messages(page):
    return [line["message"] for line in page["lines"]]


def focus(web, **params):
    page = get(web, "logs", run="a", limit=10, **params)
    return next(line["message"] for line in page["lines"] if line["id"] == page["focus"])


def test_a_line_is_shown_under_the_step_of_the_values_that_were_logged_beside_it(tmp_path):
    def train(run, name, steps):
        for step in steps:
            sl.log(f"{name} {step}")
            sl.log_averaged("loss", step)
            run.step()

    with sl.Run(tmp_path / "a", loggers=[], health=False) as run:
        train(run, "first", [1, 2, 3])
        sl.log("done")
    with sl.Run(tmp_path / "a", loggers=[], health=False) as run:
        sl.log("loading")
        run.rewind(2)
        train(run, "second", [3])
    with sl.attach(tmp_path / "a", "actor/1") as run:
        train(run, "actor", [1, 2])
    web, fields = tuned_client(tmp_path), ("message", "step", "shown_step", "abandoned", "side_job")
    assert [tuple(map(line.get, fields)) for line in get(web, "logs", run="a")["lines"]] == [
        ("first 1", 0, 1, False, None),
        ("first 2", 1, 2, False, None),
        ("first 3", 2, 3, True, None),
        ("done", 3, 3, True, None),
        ("loading", 0, None, False, None),
        ("second 3", 2, 3, False, None),
        ("actor 1", 0, 1, False, "actor/1"),
        ("actor 2", 1, 2, False, "actor/1"),
    ]
    assert [record.step for record in sl.open_run(tmp_path / "a").logs()][:4] == [0, 1, 2, 3]
    assert [focus(web, at=step) for step in (1, 2, 3)] == ["first 1", "first 2", "second 3"]
    assert focus(web, at=3, attempt=1) == "first 3"


def test_steplogs_own_warnings_are_shown_under_the_step_that_they_are_about(tmp_path):
    def train(run, steps, warnings):
        for step in steps:
            sl.log_averaged("loss", math.nan if step == 7 else 1)
            run.step()
        run.flush()
        for _ in range(3000):  # A warning that comes while the run closes is not stored.
            if len(sl.open_run(tmp_path / "a").logs()) == warnings:
                break
            time.sleep(0.01)

    with sl.Run(tmp_path / "a", loggers=[]) as run:
        train(run, range(1, 21), 1)
    with sl.Run(tmp_path / "a", loggers=[]) as run:
        run.rewind(10)
        train(run, range(11, 21), 2)
    web = tuned_client(tmp_path)
    nan, resume = get(web, "logs", run="a")["lines"]
    assert "first became NaN at step 7" in nan["message"]
    assert (nan["shown_step"], nan["abandoned"]) == (7, False)
    assert "resumes from step 10" in resume["message"]
    assert (resume["shown_step"], resume["abandoned"]) == (None, False)
    assert focus(web, at=7) == nan["message"]


def test_a_step_is_found_although_another_rank_ran_ahead_or_was_stored_late(tmp_path):
    logs = []
    for stored in range(300):
        logs.append((stored, 0, "INFO", f"in step {stored + 1}"))
        if stored % 7 == 0:
            logs += [(stored + 400, 1, "ERROR", "ahead"), (0, 2, "WARNING", "late")]
    write_attempt(tmp_path / "a", logs=logs)
    web = tuned_client(tmp_path, log_block=500)
    steps = range(2, 300, 11)
    assert [focus(web, at=step) for step in steps] == [f"in step {step}" for step in steps]


@pytest.mark.parametrize("seed", range(4))
def test_each_line_comes_once_while_attempts_begin_grow_and_end(tmp_path, seed):
    """Trainers are killed, and so go on reading as running. Side jobs end."""
    rng, now, live, said = random.Random(seed), time.time(), {}, []
    web, search = None, ["", "7"][seed % 2]
    followed, cursor = [], "0.0.0"

    def ask(**params):
        return get(web, "logs", run="a", search=search, limit=rng.randint(1, 40), **params)

    for number in range(1, 13):
        role = SIDE if number % 3 != 1 else {}
        moment = {"created": now + len(said), "heartbeat_timeout": 10**6, "status": "running"}
        folder = write_attempt(tmp_path / "a", number=number, resumed=0, **moment, **role)
        live["trainer" if not role else number] = folder
        for _ in range(rng.randrange(60)):
            line = {"time": now + len(said), "step": 1, "rank": 0, "level": "INFO", "logger": "t"}
            said.append(f"line {len(said)}")
            file = rng.choice(list(live.values())) / f"log-{1 + number // 5:06}.jsonl"
            with open(file, "a") as log:
                print(json.dumps(line | {"message": said[-1]}), file=log)
        if role and rng.random() < 0.5:
            path = live.pop(rng.choice([key for key in live if key != "trainer"])) / "manifest.json"
            ended = {"status": "finished", "heartbeat": now + len(said)}
            path.write_text(json.dumps(json.loads(path.read_text()) | ended))
        web, more = web or tuned_client(tmp_path, log_block=300), True
        while more:
            page = ask(after=cursor)
            followed += messages(page)
            cursor, more = page["after"], page["more"]
    wanted = [text for text in said if search in text]
    assert followed == wanted

    for first in ask(), ask(at=2, attempt=7):
        page, found = first, messages(first)
        while page["before"]:
            found = messages(page := ask(before=page["before"])) + found
        page = first
        while page["more"]:
            found += messages(page := ask(after=page["after"]))
        assert found == wanted


def test_a_crash_file_is_the_trainers_although_side_jobs_opened_later(tmp_path):
    write_attempt(tmp_path / "a", [(9, {"x": 1})], status="failed", world_size=2)
    live = {"status": "running", "heartbeat_timeout": 10**10, "created": START + 1}
    write_attempt(tmp_path / "a", number=2, **live, **SIDE)
    crashes.write(tmp_path / "a", 1, [LogRecord(START + 9, 9, 1, "ERROR", "steplog", "bad")], "bad")
    web = tuned_client(tmp_path)
    page = get(web, "logs", run="a")
    assert [(one["attempt"], one["shown_step"]) for one in page["lines"]] == [(1, 10)]
    assert get(web, "logs", run="a", after=page["after"])["lines"] == []


def test_ended_attempts_take_little_room_in_a_cursor(tmp_path):
    for number in range(1, 201):
        logs = [(0, 0, "INFO", f"job {number}")]
        write_attempt(tmp_path / "a", number=number, logs=logs, created=START + number, **SIDE)
    page = get(tuned_client(tmp_path), "logs", run="a", limit=2)
    assert messages(page) == ["job 199", "job 200"]
    assert len(page["before"] + page["after"]) < 40
