"""One script, run with torch's SummaryWriter and with the drop-in."""

import inspect
import io
import wave

import numpy as np
import PIL.Image
import pytest
import torch
from compat.stored_points import points
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils import tensorboard

import steplog as sl
from steplog import compat


def script(make_writer, folder):
    random = torch.Generator().manual_seed(0)
    weights, batch = torch.randn(999, generator=random), torch.rand(11, 3, 4, 5, generator=random)
    with make_writer(folder) as writer:
        for step in range(40):
            writer.add_scalar("loss", torch.tensor([step / 4], requires_grad=True), step * 100)
            for reward in torch.randint(9, (step % 4,), generator=random):  # Episodes that end.
                writer.add_scalar("return", reward, global_step=np.int64(step * 100))
            writer.add_scalar("epoch", step, step // 8, walltime=1000.5 + step // 8)
            writer.add_scalar("batch", step, torch.tensor(step % 8))
            writer.add_scalar("stepless", np.float32(step))
        writer.add_scalar("before", 1, -1)
        writer.add_text("note", "|a|b|", 3)
        writer.add_histogram("default", weights, 1)
        writer.add_histogram("ten", weights.numpy(), 1, bins=10)
        writer.add_histogram("joined", weights, 1, bins=12, max_bins=4)
        writer.add_histogram_raw("raw", 0, 3, 6, 9.0, 20.0, [1, 2, 3], [1, 2, 3], 1)
        writer.add_image("chw", batch[0] * 1.5 - 0.2, 2)
        writer.add_image("hwc", (batch[0] * 255).byte().permute(1, 2, 0), 2, dataformats="HWC")
        writer.add_image("grey", batch[0, 0].numpy(), 2, dataformats="HW")
        writer.add_images("grid", batch, 2)
        writer.add_images("nhwc", batch[:2, :1].permute(0, 2, 3, 1), 2, dataformats="NHWC")
        writer.add_audio("sound", weights[None] / 9, 4, sample_rate=8000)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    theirs, ours = (str(tmp_path_factory.mktemp(name)) for name in ("theirs", "ours"))
    script(tensorboard.SummaryWriter, theirs)
    script(compat.SummaryWriter, ours)
    return EventAccumulator(theirs, purge_orphaned_data=False).Reload(), sl.open_run(ours)


def test_every_call_has_torchs_arguments():
    for name, real in vars(tensorboard.SummaryWriter).items():
        if inspect.isfunction(real) and (name == "__init__" or not name.startswith("_")):
            own = inspect.signature(getattr(compat.SummaryWriter, name)).parameters
            defaults = [(p.name, p.default) for p in inspect.signature(real).parameters.values()]
            assert "options" in own or [(p.name, p.default) for p in own.values()] == defaults


def test_a_point_is_the_mean_low_and_high_of_the_events_at_its_step(both):
    events, run = both
    assert len(events.Tags()["scalars"]) == 6
    for tag in events.Tags()["scalars"]:
        steps, values = np.array([(e.step, e.value) for e in events.Scalars(tag)]).T
        at_steps, series = [values[steps == step] for step in np.unique(steps)], run.series(tag)
        assert series.steps.tolist() == np.unique(steps).tolist()
        assert series.values.tolist() == pytest.approx([each.mean() for each in at_steps])
        assert series.low.tolist() == [each.min() for each in at_steps]
        assert series.high.tolist() == [each.max() for each in at_steps]
    assert set(run.series("epoch").times) == {e.wall_time for e in events.Scalars("epoch")}
    assert (run.status, run.damage) == ("finished", [])


def test_histograms_have_the_same_bins(both):
    events, run = both
    for tag in ("default", "ten", "joined", "raw"):
        [theirs], [ours] = (
            (e.histogram_value for e in events.Histograms(tag)),
            run.series(tag).values,
        )
        assert (ours.min, ours.max, ours.count) == (theirs.min, theirs.max, theirs.num)
        assert ours.sum == pytest.approx(theirs.sum)
        assert list(filter(None, ours.counts)) == list(filter(None, theirs.bucket))


def test_pictures_sound_and_text_are_the_same(both):
    events, run = both
    ours = points(run.path)
    assert len(events.Tags()["images"]) == 5
    for tag in events.Tags()["images"]:
        [theirs] = events.Images(tag)
        pixels = PIL.Image.open(io.BytesIO(theirs.encoded_image_string))
        assert np.array_equal(ours[tag][theirs.step].to_numpy(), pixels), tag
    [sound], [note] = events.Audio("sound"), events.Tensors("note/text_summary")
    with wave.open(io.BytesIO(sound.encoded_audio_string)) as file:
        samples = np.frombuffer(file.readframes(9999), np.int16) / 2**15
    assert ours["sound"][4].to_numpy() == pytest.approx(samples, abs=2**-13)
    assert ours["sound"][4].sample_rate == sound.sample_rate
    assert ours["note"] == {note.step: note.tensor_proto.string_val[0].decode()}
