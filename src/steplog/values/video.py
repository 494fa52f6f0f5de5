"""A video as a value. Frames become a GIF, which needs no ffmpeg and plays in every browser."""

from __future__ import annotations

import io
import math
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from steplog.values import arrays, pixels
from steplog.values.arrays import OnDevice
from steplog.values.base import Count, Record, check_size, path_pattern
from steplog.values.clip import Clip, ClipType
from steplog.values.text import check_caption

if TYPE_CHECKING:
    import PIL.Image

MAX_FRAMES, MAX_SIDE = 10_000, 2**16 - 1
#: Browsers show a GIF's frame for a tenth of a second if it asks for less than a fiftieth.
SLOWEST, FASTEST = 0.1, 50
_MAX_DELAY = 65_535  # In hundredths of a second.
_SUFFIXES = {
    ".gif": "image/gif",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".ogg": "video/ogg",
    ".ogv": "video/ogg",
    ".mov": "video/quicktime",
    ".mkv": "video/x-matroska",
    ".avi": "video/x-msvideo",
}


class Video(Clip):
    """A video for `run.write`.

    `data` is the path of a video file, which is stored as it is, or frames, which are stored as a
    GIF. Frames are an array or tensor of shape THW, THWC or TCHW, or a list of pictures, with
    pixels as for `Image`. A GIF has 256 colours in a frame, and plays at most 50 frames a second.
    """

    _SUFFIXES = _SUFFIXES

    def __init__(self, data: Any, fps: float = 4, caption: str | None = None) -> None:
        self.caption = check_caption("Video", caption)
        #: These four are None for a file.
        self.fps: float | None = None
        self.frames: int | None = None
        self.width: int | None = None
        self.height: int | None = None
        if self._take_file(data):
            return
        if not (isinstance(fps, Real) and SLOWEST <= fps < math.inf):
            raise ValueError(f"Video: fps must be a number from {SLOWEST} on, got {fps!r:.60}.")
        array = _frames(data)
        shape = pixels.picture_shape(array.shape[1:])
        if shape is None or not array.shape[0] or max(shape) > MAX_SIDE:
            raise ValueError(
                f"Video: got frames of shape {array.shape}. Pass one video: a path, or an array of "
                f"shape THW, THWC or TCHW with 1 to 4 channels and sides of up to {MAX_SIDE:,}."
            )
        _check_length(array.shape[0], math.prod(shape))
        pixels.check_pixel_type(array.dtype, "Video")
        if isinstance(array, np.ndarray):
            array = pixels.as_frames(array, "Video", refuse=True)
        self._source, self.format, self.fps = array, "gif", float(fps)
        self.frames, self.height, self.width = array.shape[0], shape[0], shape[1]

    def to_numpy(self) -> np.ndarray:
        """A new uint8 array of shape THWC, in RGB. Of files, it reads only a GIF."""
        if (array := self._array()) is None:
            return self._decoded()
        return np.stack([frame.convert("RGB") for frame in _pictures(array)])

    def _encoded(self) -> bytes:
        array, buffer = self._array(), io.BytesIO()
        assert array is not None
        first, *rest = map(_with_palette, _pictures(array))
        delays = 10 * np.diff(self._starts())
        if delays.sum() > 10 * _MAX_DELAY:
            # Equal frames are joined into one, whose delay could overflow. Changing a colour's
            # last bit keeps them apart.
            for frame in rest[::2]:
                frame.putpalette(bytes(level ^ 1 for level in frame.getpalette() or ()))
        duration = delays.tolist() if rest else int(delays[0])
        first.save(
            buffer,
            "GIF",
            save_all=True,
            append_images=rest,
            duration=duration,
            loop=0,
            optimize=False,
        )
        return buffer.getvalue()

    def _starts(self) -> np.ndarray:
        """When each frame starts and the last ends, in a GIF's hundredths of a second."""
        return np.rint(np.arange((self.frames or 0) + 1) * 100 / min(self.fps or 1, FASTEST))

    def _decoded(self) -> np.ndarray:
        import PIL.Image
        import PIL.ImageSequence

        if self.format != "gif":
            raise ValueError(
                f"Video.to_numpy: it cannot decode {self.format}. Give its to_bytes() to a "
                "decoder, such as imageio."
            )
        frames, delays = [], []
        with PIL.Image.open(io.BytesIO(self.to_bytes()), formats=["GIF"]) as file:
            for frame in PIL.ImageSequence.Iterator(file):
                frames.append(np.asarray(frame.convert("RGB")))
                delays.append(frame.info.get("duration", 0) / 10)
        if self.frames is None:
            return np.stack(frames)
        # The file has one frame for equal ones that follow each other.
        shown = np.searchsorted(np.cumsum(delays), self._starts()[:-1], "right")
        return np.stack([frames[min(i, len(frames) - 1)] for i in shown])

    def __repr__(self) -> str:
        size = f", {self.frames} frames of {self.width}x{self.height}"
        return self._described("" if self.frames is None else size)


def _frames(data: Any) -> np.ndarray | OnDevice:
    if not isinstance(data, list | tuple) or not data:
        return arrays.taken(data)
    if all(map(arrays.is_on_device, data)):
        _check_length(len(data), math.prod(data[0].shape))
        return OnDevice(arrays.stacked(data))
    _check_length(len(data), _picture(data[0]).size)
    frames = list(map(_picture, data))
    if len(shapes := {frame.shape for frame in frames}) > 1:
        raise ValueError(
            f"Video: got frames of the shapes {sorted(shapes)[:3]}. Give all one size."
        )
    return np.stack(frames)


def _picture(frame: Any) -> np.ndarray:
    return pixels.from_pil(frame) if hasattr(frame, "getpalette") else arrays.to_host(frame)


def _check_length(frames: int, each: int) -> None:
    if frames > MAX_FRAMES:
        raise ValueError(
            f"Video: it may have {MAX_FRAMES:,} frames, and this has {frames:,}. Pass every second "
            "one, or the path of a video file."
        )
    check_size("Video: its pixels", frames * each, "Pass fewer or smaller frames")


def _pictures(array: np.ndarray) -> Any:
    import PIL.Image

    each = (pixels.as_frames(frame[None], "Video", refuse=False)[0] for frame in array)
    return map(PIL.Image.fromarray, each)


def _with_palette(frame: PIL.Image.Image) -> PIL.Image.Image:
    """Exact if the frame has few colours. The method that is exact is slow for many."""
    from PIL.Image import Quantize

    frame = frame.convert("RGB")
    return frame.quantize(256, Quantize.MEDIANCUT if frame.getcolors(256) else Quantize.FASTOCTREE)


class VideoRecord(Record, tag="video"):
    path: Annotated[str, path_pattern("videos", _SUFFIXES)]
    fps: float | None = None
    frames: Count | None = None
    width: Count | None = None
    height: Count | None = None
    caption: str | None = None


class VideoType(ClipType[Video, VideoRecord]):
    value_class, record, noun, plural = Video, VideoRecord, "a video", "videos"
    suffixes = _SUFFIXES

    def brief(self, value: Video) -> str:
        return "<video>" if value.frames is None else f"<video of {value.frames} frames>"
