import struct

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary import Writer
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter

import steplog as sl
from steplog._base.settings import Settings
from steplog.importers import convert, find_sources


@pytest.fixture(params=[97, 2**22], ids=["tiny chunks", "one chunk"])
def load(request, tmp_path):
    def load():
        (source,) = find_sources(tmp_path / "tb")
        before = source.stamp()
        result = convert(source, tmp_path / "run", settings=Settings(event_chunk=request.param))
        assert source.stamp() == before
        return sl.open_run(tmp_path / "run"), result

    return load


def job(tmp_path, steps, value, name="loss", **options):
    with SummaryWriter(tmp_path / "tb", **options) as writer:
        writer.add_scalar("hp_metric", -1, 0)
        for step in steps:
            writer.add_scalar(name, value, step)


def test_what_pytorch_wrote_reads_as_in_tensorboard(tmp_path, load):
    rng = np.random.default_rng(0)
    pixels, sample = rng.integers(0, 256, (3, 5, 7), dtype=np.uint8), rng.normal(size=500)
    with SummaryWriter(tmp_path / "tb") as writer:
        for step in [-3, *range(140), 2**40]:
            for name in ("a", "b", "größe/" + "x" * 130):
                writer.add_scalar(name, np.nan if step == 9 else rng.normal(), step)
            writer.add_scalar("d", step / 3, step, new_style=True, double_precision=True)
        writer.add_image("picture", pixels, 4)
        writer.add_histogram("weights", sample, 5, bins=10)
        writer.add_text("note", "<b>é</b>", 6)
        writer.add_audio("sound", np.zeros(10), 7)
        writer.add_hparams({"lr": 0.5, "optim": "adam", "amp": True}, {}, run_name=".")
    run, result = load()
    theirs = EventAccumulator(str(tmp_path / "tb"), {"scalars": 0}).Reload()
    assert len(theirs.Tags()["scalars"]) == 3
    for tag in theirs.Tags()["scalars"]:
        ours = run.series(tag)
        expected = [(e.step, e.wall_time, e.value) for e in theirs.Scalars(tag)]
        np.testing.assert_array_equal(np.c_[ours.steps, ours.times, ours.values], expected)
    np.testing.assert_array_equal(run.series("d").values, run.series("d").steps / 3)
    np.testing.assert_array_equal(
        run.series("picture").values[0].to_numpy(), pixels.transpose(1, 2, 0)
    )
    counts, edges = np.histogram(sample, 10)
    histogram = run.series("weights").values[0]
    assert (histogram.counts, histogram.edges) == (tuple(counts), tuple(edges))
    assert list(run.series("note").values) == ["<b>é</b>"]
    assert run.config == {"lr": 0.5, "optim": "adam", "amp": True}
    assert ["audio" in cause for cause in result.skipped] == [True]


def test_tensor_style_summaries_are_read(tmp_path, load):
    writer = Writer(str(tmp_path / "tb"))
    for step in range(50):
        writer.add_scalar("loss", step / 4, step, wall_time=1000.0 + step)
    writer.close()
    histogram = histogram_pb("weights", np.arange(10.0), buckets=3)
    events = EventFileWriter(str(tmp_path / "tb"))
    for summary in (histogram, text_pb("table", [["a", "b"], ["c", "d"]])):
        events.add_event(Event(wall_time=2000.0, step=3, summary=summary))
    events.close()
    run, _ = load()
    assert run.series("loss").values.tolist() == [step / 4 for step in range(50)]
    assert run.series("loss").times.tolist() == list(range(1000, 1050))
    assert run.series("weights").values[0].edges == (0, 3, 6, 9)
    assert run.series("weights").values[0].counts == tuple(
        make_ndarray(histogram.value[0].tensor)[:, 2]
    )
    assert run.series("table").values[0] == "a | b\nc | d"


@pytest.mark.parametrize("options", [{}, {"purge_step": 12}])
def test_a_restart_hides_the_abandoned_steps_and_keeps_them(tmp_path, load, options):
    job(tmp_path, range(20), 1)
    job(tmp_path, range(12, 15), 2, **options)
    run, result = load()
    assert run.series("loss").values.tolist() == [1] * 12 + [2] * 3
    assert run.series("loss", attempt=1).values.tolist() == [1] * 20
    assert result.attempts == 2


def test_an_evaluation_job_at_old_steps_hides_nothing(tmp_path, load):
    job(tmp_path, range(20), 1)
    job(tmp_path, [10, 5], 2, name="val")
    run, _ = load()
    assert run.series("loss").steps.tolist() == list(range(20))


@pytest.mark.parametrize(
    ("fault", "lost", "cause"),
    [("tail", 29, "unfinished"), ("data", 10, "damaged record"), ("length", 10, "damaged stretch")],
)
def test_damage_costs_one_record_and_is_reported(tmp_path, load, fault, lost, cause):
    job(tmp_path, range(30), 1)
    (path,) = (tmp_path / "tb").iterdir()
    data, place = bytearray(path.read_bytes()), 0
    for _ in range(12):
        place += 16 + struct.unpack_from("<Q", data, place)[0]
    if fault == "tail":
        del data[-7:]
    else:
        data[place + (15 if fault == "data" else 1)] ^= 1
    path.write_bytes(data)
    run, result = load()
    assert run.series("loss").steps.tolist() == [s for s in range(30) if s != lost]
    assert [cause in text for text in result.skipped] == [True]


def test_add_scalars_and_add_hparams_belong_to_the_run_above(tmp_path, load):
    with SummaryWriter(tmp_path / "tb") as writer:
        for step in range(3):
            writer.add_scalar("acc", step / 4, step)
            writer.add_scalars("all/loss", {"train": step, "val/ema": 2 * step}, step)
        writer.add_hparams({"lr": 0.5}, {"acc": 0.75, "best": 8})
        writer.add_hparams({"lr": 0.5, "seed": 1}, {}, run_name="more")
    run, result = load()
    assert {name: run.series(name).values.tolist() for name in run.names()} == {
        "acc": [0, 0.25, 0.5],
        "all/loss/train": [0, 1, 2],
        "all/loss/val/ema": [0, 2, 4],
        "hparam/acc": [0.75],
        "best": [8],
    }
    assert (run.config, result.attempts) == ({"lr": 0.5, "seed": 1}, 1)


def test_trials_and_other_writers_below_a_folder_stay_runs_of_their_own(tmp_path):
    with SummaryWriter(tmp_path / "sweep") as writer:
        for lr in 1, 2:
            writer.add_hparams({"lr": lr}, {"acc": lr / 4}, run_name=f"lr{lr}")
    with SummaryWriter(tmp_path / "keyed") as writer:
        writer.add_scalars("loss", {"a": 1, "b": 2}, 0)
    with SummaryWriter(tmp_path / "keyed" / "loss_ablation") as writer:
        writer.add_scalar("loss", 1, 0)
        writer.add_scalar("acc", 1, 0)
    names = [source.name for source in find_sources(tmp_path)]
    assert names == ["keyed", "keyed/loss_ablation", "sweep/lr1", "sweep/lr2"]


def test_a_job_that_is_run_again_with_other_hparams_has_the_last_ones(tmp_path):
    for lr in 1, 2:
        with SummaryWriter(tmp_path / "tb") as writer:
            writer.add_scalar("loss", lr, 0)
            writer.add_hparams({"lr": lr}, {"acc": lr}, run_name=f"lr{lr}")
    runs = [convert(each, tmp_path / str(i)).dest for i, each in enumerate(find_sources(tmp_path))]
    found = [(run.config, "loss" in run.names()) for run in map(sl.open_run, runs)]
    assert found == [({"lr": 2}, True), ({"lr": 1}, False)]


@pytest.mark.parametrize("options", [{}, {"purge_step": 12}])
def test_a_restart_takes_in_all_files_of_a_job_with_add_scalars(tmp_path, load, options):
    for steps, value, given in (range(20), 1, {}), (range(12, 15), 2, options):
        with SummaryWriter(tmp_path / "tb", **given) as writer:
            for step in steps:
                writer.add_scalars("loss", {"a": value, "b": value}, step)
                if step % 2:
                    writer.add_scalar("lr", value, step)
    run, result = load()
    for name in "loss/a", "loss/b":
        assert run.series(name).values.tolist() == [1] * 12 + [2] * 3
    assert run.series("lr").values.tolist() == [1] * 6 + [2]
    assert (run.series("lr", attempt=2).steps.tolist(), result.attempts) == ([13], 2)
