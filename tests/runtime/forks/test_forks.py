"""`Run(parent=...)`: what the child has, what is refused, and what survives."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time

import fsspec
import numpy as np
import pytest
from launch import quiet, ranks, stored, until
from single import start
from versions import cli_runner

import steplog as sl
from steplog.analysis.overview import overview
from steplog.cli.app import app
from steplog.merging.protocol.messages import Text
from steplog.runtime.worker.early_lines import EarlyLines
from steplog.store.format.files import open_folder
from steplog.store.format.schema import read_manifest
from steplog.store.read.snapshot import StoredRun

QUICK = {"mirror_every": 0.05, "mirror_retry": 0.02, "write_retry": 0.01}


def train(run, to, offset=0):
    """The loss is the step plus `offset`. Returns the state after each step."""
    states = {}
    for step in range(run.global_step + 1, to + 1):
        sl.log_averaged("loss", step + offset)
        sl.log_summed("tokens", 10, reset=False)
        run.step()
        states[step] = run.state_dict()
    return states


def losses(*spans):
    """For (last step, offset) pairs that follow each other."""
    found = {}
    for last, offset in spans:
        found |= {step: step + offset for step in range(len(found) + 1, last + 1)}
    return found


def picture(shade):
    return sl.Image(np.full((2, 2), shade, np.uint8))


def files(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


@pytest.fixture
def states(a):
    """Of a finished parent with six steps, and an image at each."""
    with start(a, name="first", config={"lr": 1}, tags=["base"]) as run:
        found = train(run, 6)
        for step in found:
            run.write({"picture": picture(step)}, step)
    return found


def test_the_child_has_the_history_and_stays_whole_without_its_parent(a, b, states):
    before = files(a)
    with start(b, parent=a, config={"lr": 2}) as run:
        run.load_state_dict(states[4])
        train(run, 7, 100)
        run.flush()
        assert files(a) == before
        shutil.rmtree(a)
    child = sl.open_run(b)
    assert stored(b)["loss"] == losses((4, 0), (7, 100))
    assert stored(b)["tokens"] == {step: 10 * step for step in range(1, 8)}
    assert [image.to_png() for image in child.series("picture").values] == [
        picture(step).to_png() for step in range(1, 5)
    ]
    assert (child.parent.path, child.parent.step) == (str(a), 4)
    assert (child.name, child.config, child.tags, child.damage) == ("b", {"lr": 2}, [], [])
    assert sorted(os.listdir(b)) == ["attempt-0000", "attempt-0001"]


def test_every_kind_of_value_keeps_its_own_file(a, b):
    def values(n):
        return {
            "text": f"text {n}",
            "histogram": sl.Histogram(edges=[0, n], counts=[n]),
            "images": [picture(n), picture(n + 50)],
            "table": sl.Table([{"n": n}]),
            "sound": sl.Audio(np.zeros(n), sample_rate=8000),
        }

    for step in (1, 2, 3):  # Each attempt numbers its files from 1.
        with start(a) as run:
            run.rewind(step - 1)
            run.step()
            run.write(values(step))
    with start(b, parent=a) as run:
        run.rewind(2)
    shutil.rmtree(a)
    got = {name: list(points.values()) for name, points in stored(b).items()}
    assert got["text"] == ["text 1", "text 2"]
    assert [list(each.counts) for each in got["histogram"]] == [[1], [2]]
    assert [[i.to_png() for i in each] for each in got["images"]] == [
        [i.to_png() for i in values(n)["images"]] for n in (1, 2)
    ]
    assert [each.to_arrow().to_pylist() for each in got["table"]] == [[{"n": 1}], [{"n": 2}]]
    assert [each.seconds for each in got["sound"]] == [1 / 8000, 2 / 8000]
    assert sl.open_run(b).damage == []
    assert len(list(b.glob("attempt-0000/*/*"))) == 8
    assert read_manifest(b / "attempt-0000").format_version == 2


def test_the_parents_later_trouble_stays_the_parents(a, b):
    def fail():
        with start(a) as run:
            for step in range(1, 7):
                sl.log_averaged("loss", float("nan") if step > 4 else step)
                sl.log_averaged("early", float("inf") if step == 2 else 0)
                run.step()
                run._session.add_text("INFO", "train", f"after {step}")
                run.flush()
            raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        fail()
    for step, folder in ((4, b), (6, b.with_name("last"))):
        with start(folder, parent=a) as run:
            run.rewind(step)
        child, facts = sl.open_run(folder), overview(StoredRun(open_folder(folder)).snapshot())
        assert (child.status, child.error, child.logs("ERROR")) == ("finished", None, [])
        assert facts.step == step
        assert facts.created > overview(StoredRun(open_folder(a)).snapshot()).created
        said = [line.message for line in child.logs() if line.logger == "train"]
        assert said == [f"after {n}" for n in range(1, step + 1)]
    assert [(e.kind, e.name, e.step) for e in sl.open_run(b).events()] == [
        ("nonfinite", "early", 2)
    ]
    assert overview(StoredRun(open_folder(b)).snapshot()).health is None


def test_a_fork_inside_a_window_gives_the_rows_of_an_unbroken_run(a, b, tmp_path):
    with start(a, log_every=4) as run:
        state = train(run, 6)[6]
        with start(b, parent=a, log_every=4) as child:  # The parent is live, its last row at 4.
            child.load_state_dict(state)
            train(child, 8)
    with start(tmp_path / "c", parent=a, log_every=4) as child:  # It has a closing row at 6.
        child.load_state_dict(state)
        train(child, 8)
    assert (
        stored(b) == stored(tmp_path / "c") == {"loss": {4: 2.5, 8: 6.5}, "tokens": {4: 40, 8: 80}}
    )


def test_a_step_without_a_row_counts_as_reached(a, b, tmp_path):
    with start(a, health=False) as run:
        run.step(to=30)
        state = run.state_dict()
        with start(b, parent=a) as child:
            child.load_state_dict(state)
        run.step(to=50)
    with start(tmp_path / "c", parent=a) as child:
        with pytest.raises(ValueError, match="only reached step 50"):
            child.rewind(51)
        child.rewind(50)
    assert [sl.open_run(each).parent.step for each in (b, tmp_path / "c")] == [30, 50]


def test_a_fork_of_a_fork_and_later_loads(a, b, states, tmp_path):
    with start(b, parent=a) as run:
        run.load_state_dict(states[4])
        own = train(run, 8, 100)
        run.load_state_dict(own[6])
        train(run, 8, 200)
    shutil.rmtree(a)
    with start(b, parent=a) as run:  # It needs its parent no more.
        run.load_state_dict(own[6])
        own = train(run, 9, 300)
    assert sl.open_run(b).parent == (str(a), 4)
    for name, state in (("c", own[7]), ("d", states[2])):
        with start(tmp_path / name, parent=b) as run:
            run.load_state_dict(state)
            train(run, 9, 400)
    shutil.rmtree(b)
    assert stored(tmp_path / "c")["loss"] == losses((4, 0), (6, 100), (7, 300), (9, 400))
    assert stored(tmp_path / "d")["loss"] == losses((2, 0), (9, 400))
    assert stored(tmp_path / "c")["picture"][3].to_png() == picture(3).to_png()
    assert sl.open_run(tmp_path / "d").parent == (str(b), 2)


def test_without_parent_the_folder_resumes_or_starts_afresh_as_any_other(a, b, states):
    with start(b, parent=a) as run:
        run.load_state_dict(states[4])
    with start(b) as run:
        run.load_state_dict(states[3])
        train(run, 5, 100)
    assert (stored(b)["loss"], sl.open_run(b).parent.step) == (losses((3, 0), (5, 100)), 4)
    with start(b) as run:
        train(run, 1, 200)
    assert (stored(b)["loss"], sl.open_run(b).parent) == ({1: 201}, None)


def test_a_later_checkpoint_of_the_parent_does_not_move_the_fork(a, b, states, caplog):
    for step in (2, 5):
        assert "lacks the steps" not in caplog.text
        with start(b, parent=a) as run:
            run.load_state_dict(states[step])
    assert "has reached step 2, so it lacks the steps from there to the loaded 5" in caplog.text
    assert (stored(b)["loss"], sl.open_run(b).parent.step) == (losses((2, 0)), 2)


def test_an_actors_counter_goes_on_and_its_points_win(a, b, states):
    with sl.attach(a, "actor") as actor:
        for step in (1, 2, 5):
            actor.write({"return": step}, step)
    with start(b, parent=a) as run:
        run.rewind(4)
    assert read_manifest(b / "attempt-0000").format_version == 1  # Older releases open it.
    with sl.attach(b, "actor") as actor:
        assert actor.global_step == 2
        actor.write({"return": 100}, 2)
    assert stored(b)["actor/return"] == {1: 1, 2: 100}


def test_mistakes_raise_and_leave_the_folder_usable(a, b, states, tmp_path):
    other = tmp_path / "other"
    with start(other) as run:
        train(run, 2)
    for parent, options, error, words in (
        (tmp_path / "nowhere", {}, FileNotFoundError, "no run in the parent"),
        (a / "attempt-0001" / "manifest.json", {}, FileNotFoundError, "no run in the parent"),
        (f"memory://{tmp_path.name}/none", {}, FileNotFoundError, "no run in the parent"),
        (7, {}, TypeError, "parent must be"),
        ("", {}, ValueError, "must not be empty"),
        (b / ".." / "b", {}, ValueError, "own folder"),
        (a, {"mirror": f"file://{a}"}, ValueError, "own folder or mirror"),
        (a, {"mirror": f"file://{other}"}, ValueError, "not a fork"),
    ):
        with pytest.raises(error, match=words):
            start(b, parent=parent, **options)
    with pytest.raises(ValueError, match="attach has no parent"):
        sl.attach(b, parent=a)
    assert not b.exists()
    with pytest.raises(ValueError, match="already holds a run that is not a fork"):
        start(other, parent=a)

    with start(b, parent=other) as run:  # No load, so no fork yet.
        run.write({"note": "opened"})
        with pytest.raises(ValueError, match=r"Cannot fork at step 5: .* only reached step 2\."):
            run.load_state_dict(states[5])
        with pytest.raises(RuntimeError, match=r"First call run\.load_state_dict"):
            run.step()
        assert run.global_step == 0
    assert sl.open_run(b).parent is None
    with start(b, parent=a) as run:
        run.load_state_dict(states[5])
    with pytest.raises(ValueError, match=f"is a fork of {a}"):
        start(b, parent=other)
    with start(b, parent=f"{a}/") as run, pytest.raises(RuntimeError, match="fork of"):
        run.step()
    assert stored(b)["loss"] == losses((5, 0))


KILLED = """
import sys, time
import steplog as sl

run = sl.Run(sys.argv[2], parent=sys.argv[1], loggers=[])
run.rewind(4)
sl.log_averaged("loss", 105)
run.step()
run.state_dict()
time.sleep(600)
"""


def test_a_copy_that_was_cut_off_goes_on_from_what_the_parent_showed_then(a, b, states, tmp_path):
    stuck = a / "attempt-0001" / "images" / "000003.png"
    stuck.rename(kept := tmp_path / "kept")
    os.mkfifo(stuck)  # Reading it blocks, and yet the child opens, loads and steps.
    with subprocess.Popen([sys.executable, "-c", KILLED, a, b]) as job:
        try:
            until(lambda: len(list(b.glob("*.tmp/images/*.png"))) == 2 and stored(b)["loss"])
        finally:
            job.send_signal(signal.SIGKILL)
    kept.replace(stuck)
    copied = {path.name: path.stat().st_ino for path in b.glob("*.tmp/images/*.png")}
    with pytest.warns(RuntimeWarning, match="history up to step 4 has not been copied"):
        assert stored(b)["loss"] == {5: 105}  # At once, though its heartbeat is fresh.
    assert "but lacks that history" in cli_runner().invoke(app, ["diff", str(a), str(b)]).output
    with start(a) as run:
        train(run, 6, 900)

    with start(tmp_path / "c", parent=b) as run:  # It takes from both ancestors.
        run.rewind(5)
    twin = shutil.copytree(b, tmp_path / "twin")
    start(twin).close()
    with start(b, parent=a.rename(tmp_path / "moved")) as run:
        run.rewind(5)
    for folder in (b, twin, tmp_path / "c"):
        assert stored(folder)["loss"] == losses((4, 0), (5, 100))
        assert [i.to_png() for i in stored(folder)["picture"].values()] == [
            picture(step).to_png() for step in range(1, 5)
        ]
        assert (sl.open_run(folder).damage, list(folder.rglob("*.tmp"))) == ([], [])
    now = {path.name: path.stat().st_ino for path in b.glob("attempt-0000/images/*")}
    assert copied.items() < now.items()


@pytest.mark.filterwarnings("ignore:.*has not been copied")
def test_a_parent_that_goes_too_early_is_reported_and_stops_nothing(a, b, states, tmp_path, caplog):
    (b / "attempt-0001").mkdir(parents=True)
    with start(b, parent=a) as run:
        run.load_state_dict(states[4])
    shutil.rmtree(b / "attempt-0000")
    a.rename(away := tmp_path / "away")
    with start(a) as run:  # Another run in its place.
        train(run, 6, 900)
    with caplog.at_level(logging.WARNING), start(b, QUICK, parent=a) as run:
        run.load_state_dict(states[4])
        train(run, 5, 100)
        with pytest.raises(RuntimeError, match="history could not be copied"):
            run.flush()
    assert caplog.text.count("Cannot copy the parent's history") == 1
    assert stored(b)["loss"] == {5: 105}
    assert "history up to step 4 has not been copied" in sl.open_run(b).damage[0]
    with start(b, QUICK, parent=a) as run:
        with pytest.raises(RuntimeError, match="no longer in"):
            run.flush()
        shutil.rmtree(a)
        away.rename(a)
        until(lambda: stored(b)["loss"] == losses((4, 0), (5, 100)))


def test_a_damaged_parent_gives_what_it_has_and_says_so(a, b, states, caplog):
    (a / "attempt-0001" / "images" / "000002.png").unlink()
    with start(b, parent=a) as run:
        run.load_state_dict(states[4])
    assert stored(b)["loss"] == losses((4, 0))
    assert "The parent is damaged" in caplog.text
    assert "000002.png: the file is missing" in caplog.text


def test_from_a_live_mirror_to_a_mirror_and_on_to_a_new_machine(a, b, tmp_path):
    above, own = (f"memory://{tmp_path.name}/{name}" for name in "ab")
    with start(a, QUICK, mirror=above) as parent:
        parent.write({"picture": picture(9)})
        until(lambda: stored(above))
        states = train(parent, 4)
        with start(b, QUICK | {"mirror_start": 60}, parent=above, mirror=own) as run:
            run.load_state_dict(states[3])  # It waits for the mirror to catch up.
            later = train(run, 8, 100)
    assert stored(own)["loss"] == losses((3, 0), (8, 100))
    fsspec.filesystem("memory").rm(above, recursive=True)
    with pytest.raises(ValueError, match="is a fork of"):
        start(tmp_path / "new", parent=a.with_name("another"), mirror=own)
    with start(tmp_path / "new", QUICK | {"mirror_start": 60}, parent=above, mirror=own) as run:
        run.load_state_dict(later[7])
        train(run, 9, 200)
        run.flush()
    for where in (own, tmp_path / "new"):
        child = sl.open_run(where)
        assert stored(where)["loss"] == losses((3, 0), (7, 100), (9, 200))
        assert (child.parent, child.attempts, child.damage) == ((above, 3), [0, 1, 2], [])
        assert child.series("picture").values[0].to_png() == picture(9).to_png()


def test_a_token_in_the_parents_url_is_not_stored(a, b, states, tmp_path):
    token = "aB3" * 12
    url = f"memory://{tmp_path.name}/token={token}"
    fsspec.filesystem("memory").put(str(a), url, recursive=True)
    with sl.Run(b, parent=url, loggers=[]) as run:
        run.load_state_dict(states[4])

    child = sl.open_run(b)
    assert child.parent.path.endswith("token=***")
    assert child.series("loss").steps.tolist() == [1, 2, 3, 4]
    assert not any(token.encode() in file.read_bytes() for file in b.rglob("*.json"))


def fork_on_ranks(rank, root):
    def steps(run, count, offset):
        for _ in range(count):
            sl.log_averaged("loss", offset + rank)
            sl.log_summed("tokens", 10, reset=False)
            run.step()
        return run.state_dict()

    with start(root / "a") as run:
        state = steps(run, 2, 0)
        beyond = steps(run, 2, 50) | {"step": 9}
    import torch.distributed as dist

    dist.barrier()
    with pytest.raises(FileNotFoundError, match="no run in the parent"):
        start(root / "b", parent=root / "nowhere")
    with start(root / "b", parent=root / "a") as run:
        with pytest.raises(RuntimeError, match="fork of"):
            run.step()
        with pytest.raises(ValueError, match="only reached step 4"):
            run.load_state_dict(beyond)
        dist.barrier()
        run.load_state_dict(state)
        steps(run, 1, 100)
    if rank:  # Whichever rank has closed, the history is there.
        shutil.rmtree(root / "a")
    dist.barrier()
    os.environ["LOCAL_RANK"] = "0"  # Rank 1 is now on a node that sees neither folder.
    with start(root / f"c{rank}", parent=root / ("unseen" if rank else "b")) as run:
        run.load_state_dict(state)
        steps(run, 1, 200)


def test_on_ranks(tmp_path):
    quiet(ranks(2, fork_on_ranks, tmp_path))
    tokens = {1: 20, 2: 40, 3: 60}
    assert stored(tmp_path / "b") == {"loss": {1: 0.5, 2: 0.5, 3: 100.5}, "tokens": tokens}
    assert stored(tmp_path / "c0") == {"loss": {1: 0.5, 2: 0.5, 3: 200.5}, "tokens": tokens}
    loss = sl.open_run(tmp_path / "c0").series("loss")
    assert (loss.high.tolist(), loss.high_rank.tolist()) == ([1, 1, 201], [1, 1, 1])


def roll_back_with_a_late_rank(rank, folder):
    import torch.distributed as dist

    with start(folder / "a") as run:
        state = train(run, 4)[2]
        for turn in range(2):
            if rank == turn:  # It is two steps on before the other goes back.
                run.load_state_dict(state)
                run.step()
                run.step()
                run._session.add_text("INFO", "train", f"kept {rank}")
                time.sleep(0.3)
            dist.barrier()
        run.flush()
    with start(folder / "b", parent=folder / "a") as run:
        run.rewind(4)


def test_a_line_that_follows_a_rollback_is_not_abandoned(tmp_path):
    ranks(2, roll_back_with_a_late_rank, tmp_path)
    said = [line.message for line in sl.open_run(tmp_path / "b").logs() if line.logger == "train"]
    assert said == ["kept 0", "kept 1"]


def test_a_line_is_stored_even_if_its_rollback_never_comes():
    early = Text(1.0, 3, "INFO", "train", "early", era=1)
    patient, impatient = EarlyLines(60), EarlyLines(0)
    assert patient.admit([early], 0) == impatient.admit([early], 0) == patient.due() == []
    assert [line.message for line in impatient.due() + patient.close()] == ["early"] * 2
    assert len(patient.admit([early], 0)) == 1


def test_the_commands_name_the_parent_and_judge_the_fork_by_its_own_steps(a, b):
    noise = np.random.default_rng(0).uniform(1, 1.1, 400)
    with start(a) as run:
        for step in range(1, 301):
            sl.log_averaged("train/loss", noise[step] * (1 if step <= 150 else 50))
            sl.log_averaged("val/loss", noise[step] * (1 if step <= 150 else 50))
            run.step()

    def command(*words):
        return cli_runner().invoke(app, [*map(str, words)])

    assert command("check", a).exit_code == 3
    for fork, folder in ((100, b), (280, b.with_name("late"))):
        with start(folder, parent=a) as run:  # It is well, and has no `val/loss` of its own.
            run.rewind(fork)
            for step in range(100):
                sl.log_averaged("train/loss", noise[step])
                run.step()
        assert (checked := command("check", folder)).exit_code == 0, checked.output
    assert json.loads(command("check", b, "--json").output)["findings"] == []
    assert f"forked from {a} at step 100" in command("show", b).output
    assert json.loads(command("show", b, "--json").output)["parent"] == {
        "path": str(a),
        "step": 100,
    }
