import io
import wave

import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
from single import start, stored

import steplog as sl

STEREO = np.stack([np.sin(np.arange(800) / 5), np.zeros(800)], axis=1) / 2
FRAMES = np.random.default_rng(0).integers(0, 256, (3, 5, 6, 3), np.uint8)


@pytest.mark.parametrize("data", [STEREO, STEREO.T, STEREO.tolist(), np.int16(STEREO * 2**15)])
def test_samples_become_a_wav_file(data):
    sound = sl.Audio(data, 8000)
    with wave.open(io.BytesIO(sound.to_bytes())) as file:
        assert file.getparams()[:4] == (2, 2, 8000, 800)
        samples = np.frombuffer(file.readframes(800), "<i2").reshape(-1, 2)
    np.testing.assert_allclose(samples / 2**15, STEREO, atol=2**-15)
    assert (sound.format, sound.seconds) == ("wav", 0.1)


def test_loud_samples_are_clipped_with_a_warning_and_nan_is_silent(tmp_path, caplog):
    run = start(tmp_path)
    run.write({"a": sl.Audio([3.0, -3.0, np.nan, 0.5], 8000)}, step=1)
    assert stored(run)["a"][1].to_numpy().tolist() == [1 - 2**-15, -1, 0, 0.5]
    assert "samples must be from -1 to 1, got 3" in caplog.text


@pytest.mark.parametrize(
    "data",
    [FRAMES, FRAMES.transpose(0, 3, 1, 2) / 255, [*FRAMES], [*map(PIL.Image.fromarray, FRAMES)]],
)
def test_frames_become_a_gif_that_keeps_their_pace(data):
    gif = PIL.Image.open(io.BytesIO(sl.Video(data, fps=30).to_bytes()))
    frames = [
        (np.array(f.convert("RGB")), f.info["duration"]) for f in PIL.ImageSequence.Iterator(gif)
    ]
    np.testing.assert_array_equal([pixels for pixels, _ in frames], FRAMES)
    assert [delay for _, delay in frames] == [30, 40, 30]


@pytest.mark.parametrize(("fps", "order"), [(4, [0]), (500, [0, 0, 1, 2, 2, 2]), (0.1, [1] * 70)])
def test_frames_that_repeat_are_all_read_back(tmp_path, fps, order):
    run = start(tmp_path)
    run.write({"v": sl.Video(FRAMES[order], fps)}, step=1)
    video = stored(run)["v"][1]
    np.testing.assert_allclose(video.to_numpy(), FRAMES[order], atol=len(order) > 65)
    assert (video.fps, video.frames, video.width, video.height) == (fps, len(order), 6, 5)


def test_a_file_is_stored_as_it_was_at_the_call(tmp_path):
    files = {"a.MP3": sl.Audio, "b.mp4": sl.Video, "c.wav": sl.Audio}
    contents = [b"ID3 sound", b"a film", sl.Audio(STEREO, 8000).to_bytes()]
    run = start(tmp_path / "run")
    for (name, kind), content in zip(files.items(), contents, strict=True):
        (tmp_path / name).write_bytes(content)
        run.write({name: kind(tmp_path / name, caption=name)}, step=1)
        (tmp_path / name).unlink()
    found = [points[1] for points in stored(run).values()]
    assert [each.to_bytes() for each in found] == contents
    assert [(each.format, each.caption) for each in found] == [
        ("mp3", "a.MP3"),
        ("mp4", "b.mp4"),
        ("wav", "c.wav"),
    ]
    assert (found[0].sample_rate, found[2].sample_rate, found[2].seconds) == (None, 8000, 0.1)
    for undecodable in found[:2]:
        with pytest.raises(ValueError, match="to a decoder"):
            undecodable.to_numpy()


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: sl.Audio(STEREO), "needs a sample_rate"),
        (lambda: sl.Audio(STEREO, 0.5), "whole number"),
        (lambda: sl.Audio(np.zeros((32, 800)), 8000), r"\(32, 800\)"),
        (lambda: sl.Audio([], 8000), r"\(0,\)"),
        (lambda: sl.Audio([1, 2], 8000), "int64"),
        (lambda: sl.Audio("page.html"), "ends in one of .wav"),
        (lambda: sl.Audio(np.broadcast_to(0.0, 10**10), 8000), "256 MiB"),
        (lambda: sl.Video(FRAMES, fps=0), "fps"),
        (lambda: sl.Video(FRAMES[None]), r"\(1, 3, 5, 6, 3\)"),
        (lambda: sl.Video([]), r"\(0,\)"),
        (lambda: sl.Video([FRAMES[0], FRAMES[0, :2]]), "one size"),
        (lambda: sl.Video(FRAMES * 1.0), "from 0 to 1"),
        (lambda: sl.Video(np.broadcast_to(0.0, (10_001, 8, 8))), "10,000 frames"),
        (lambda: sl.Video(np.broadcast_to(0.0, (9000, 4000, 4000, 3))), "256 MiB"),
        (lambda: sl.Video([np.zeros((1000, 1000))] * 9000), "256 MiB"),
    ],
)
def test_a_bad_sound_or_video_is_refused(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "long.mp4", "wb") as file:
        file.truncate(2**36)
    with pytest.raises(ValueError, match=r"256 MiB.*model_dir"):
        sl.Video(tmp_path / "long.mp4")
