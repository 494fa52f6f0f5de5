"""A sound as a value."""

from __future__ import annotations

import contextlib
import io
import math
import wave
from numbers import Real
from typing import Annotated, Any

import numpy as np

from steplog._base.notices import general
from steplog.values import arrays
from steplog.values.base import Count, Record, check_size, path_pattern
from steplog.values.clip import Clip, ClipType
from steplog.values.text import check_caption

MAX_CHANNELS, MAX_RATE = 8, 10_000_000
_SUFFIXES = {
    ".wav": "audio/wav",
    ".mp3": "audio/mpeg",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".opus": "audio/ogg",
    ".m4a": "audio/mp4",
    ".aac": "audio/aac",
    ".webm": "audio/webm",
}
#: The integers that WAV files hold, each with its value for silence and its full scale.
_INTEGERS = {"uint8": (128, 2**7), "int16": (0, 2**15), "int32": (0, 2**31)}
_NO_PCM = (wave.Error, EOFError, RuntimeError)


class Audio(Clip):
    """A sound for `run.write`.

    `data` is the path of a sound file, which is stored as it is, or an array or tensor, which is
    stored as a 16-bit WAV file and needs a `sample_rate`. An array has floats from -1 to 1, or is
    int16, int32 or uint8. If it has two axes, the shorter one is that of the channels.
    """

    _SUFFIXES = _SUFFIXES

    def __init__(
        self, data: Any, sample_rate: int | None = None, caption: str | None = None
    ) -> None:
        self.caption = check_caption("Audio", caption)
        #: These two are None if they are not known, as for an MP3 file.
        self.sample_rate = None if sample_rate is None else _rate(sample_rate)
        self.seconds: float | None = None
        if self._take_file(data):
            with contextlib.suppress(*_NO_PCM), wave.open(io.BytesIO(self.to_bytes())) as file:
                if rate := file.getframerate():
                    self.sample_rate, self.seconds = rate, file.getnframes() / rate
            return
        array = arrays.taken(data)
        shape, dtype = array.shape, array.dtype
        if dtype.kind != "f" and dtype.name not in _INTEGERS:
            raise TypeError(
                f"Audio: got samples of dtype {dtype}. Pass a path, floats from -1 to 1, or int16."
            )
        if len(shape) not in (1, 2) or 0 in shape or math.prod(shape) > MAX_CHANNELS * max(shape):
            raise ValueError(
                f"Audio: got samples of shape {shape}. Pass one sound: of shape (samples,), or "
                f"with a second axis of up to {MAX_CHANNELS} channels."
            )
        if self.sample_rate is None:
            raise ValueError("Audio: an array needs a sample_rate, such as sample_rate=16000.")
        check_size("Audio: an array", array.nbytes, "Shorten it")
        self._source = array.copy() if isinstance(array, np.ndarray) else array
        self.format, self.seconds = "wav", max(shape) / self.sample_rate

    def to_numpy(self) -> np.ndarray:
        """New float32 samples from -1 to 1: of shape (samples,), or (samples, channels).

        Of files, it reads WAV with 8, 16 or 32 bits. Give `to_bytes()` of others to a decoder.
        """
        if (array := self._array()) is None:
            array = self._decoded()
        elif array.ndim == 2 and len(array) < array.shape[1]:
            array = array.T
        samples = array.reshape(-1) if array.size == len(array) else array
        if samples.dtype.kind != "f":
            silence, scale = _INTEGERS[samples.dtype.name]
            return np.asarray((samples.astype(np.float32) - silence) / scale, np.float32)
        samples = np.nan_to_num(samples, posinf=1, neginf=-1)
        if (peak := np.abs(samples).max()) > 1.01:
            general.say(
                ("Audio", "range"),
                f"Audio: samples must be from -1 to 1, got {peak:.4g}. They are clipped, so divide "
                "them by their peak. This is said once.",
            )
        return np.asarray(samples.clip(-1, 1), np.float32)

    def _encoded(self) -> bytes:
        samples, buffer = self.to_numpy(), io.BytesIO()
        with wave.open(buffer, "wb") as file:
            file.setnchannels(samples.size // len(samples))
            file.setsampwidth(2)
            file.setframerate(self.sample_rate or 1)
            file.writeframes(
                np.rint(samples * 2**15).clip(max=2**15 - 1).astype(np.int16).tobytes()
            )
        return buffer.getvalue()

    def _decoded(self) -> np.ndarray:
        try:
            with wave.open(io.BytesIO(self.to_bytes())) as file:
                dtype = {1: np.uint8, 2: np.int16, 4: np.int32}[file.getsampwidth()]
                samples = np.frombuffer(file.readframes(file.getnframes()), dtype)
                return samples.reshape(-1, file.getnchannels())
        except (*_NO_PCM, KeyError):
            raise ValueError(
                f"Audio.to_numpy: this {self.format} file is no WAV of 8, 16 or 32-bit integers. "
                "Give its to_bytes() to a decoder, such as soundfile."
            ) from None

    def __repr__(self) -> str:
        return self._described("" if self.seconds is None else f", {self.seconds:.3g} s")


def _rate(rate: Any) -> int:
    if not (isinstance(rate, Real) and 1 <= float(rate) <= MAX_RATE and float(rate).is_integer()):
        raise ValueError(
            f"Audio: sample_rate must be a whole number from 1 to {MAX_RATE:,}, got {rate!r:.60}."
        )
    return int(float(rate))


class AudioRecord(Record, tag="audio"):
    path: Annotated[str, path_pattern("sounds", _SUFFIXES)]
    sample_rate: Count | None = None
    seconds: float | None = None
    caption: str | None = None


class AudioType(ClipType[Audio, AudioRecord]):
    value_class, record, noun, plural = Audio, AudioRecord, "a sound", "sounds"
    suffixes = _SUFFIXES

    def brief(self, value: Audio) -> str:
        return "<audio>" if value.seconds is None else f"<audio {value.seconds:.3g} s>"
