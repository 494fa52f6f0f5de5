"""A picture as a value.

Pixels are copied at the call. PNG encoding, and reading a stored picture, wait until asked for.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np

from steplog._base.escaping import encodable
from steplog._base.notices import general
from steplog._base.process import is_instance
from steplog.values.base import Count, Read, Record, ValueType
from steplog.values.text import checked

if TYPE_CHECKING:
    import PIL.Image

_CHANNELS = (1, 2, 3, 4)


class Image:
    """A picture for `run.write`.

    `data` is a PIL image, the path of an image file, or an array or tensor of shape HW, HWC or
    CHW with 1 to 4 channels (HWC if both fit): integers from 0 to 255 or floats from 0 to 1.
    Of several frames, such as an animated GIF has, it keeps one and warns.
    """

    __slots__ = ("_source", "caption", "height", "width")

    def __init__(self, data: Any, caption: str | None = None) -> None:
        if caption is not None and not isinstance(caption, str):
            raise TypeError(f"Image: caption must be a str or None, got {caption!r}.")
        pixels = _pixels(data)
        self._source: np.ndarray | Callable[[], bytes] = pixels
        self.caption = caption
        self.height: int = pixels.shape[0]
        self.width: int = pixels.shape[1]

    def to_png(self) -> bytes:
        """The bytes of a PNG file."""
        if callable(self._source):
            return self._source()
        buffer = io.BytesIO()
        self.to_pil().save(buffer, format="PNG", compress_level=3)
        return buffer.getvalue()

    def to_pil(self) -> PIL.Image.Image:
        """A new PIL image."""
        import PIL.Image

        if callable(self._source):
            return PIL.Image.open(io.BytesIO(self._source()))
        return PIL.Image.fromarray(self._source.copy())

    def to_numpy(self) -> np.ndarray:
        """A new uint8 array: HW if grey, else HWC."""
        return np.array(self.to_pil() if callable(self._source) else self._source)

    def __repr__(self) -> str:
        caption = "" if self.caption is None else f", caption={self.caption!r}"
        return f"Image({self.width}x{self.height}{caption})"


class ImageRecord(Record, tag="image"):
    # The pattern keeps a journal from pointing its reader outside the folder.
    path: Annotated[str, msgspec.Meta(pattern=r"\Aimages/[0-9]+\.png\Z")]
    width: Count
    height: Count
    caption: str | None = None


class ImageType(ValueType[Image, ImageRecord]):
    value_class, record, noun = Image, ImageRecord, "an image"
    queue_bytes, suffix = 256 * 2**20, ".png"

    def capture(self, value: Image) -> Image:
        value = copy.copy(value)  # The pixels never change, but the caption may.
        if value.caption is not None:
            value.caption = checked(str(value.caption), "a caption")
        return value

    def to_record(self, value: Image, path: str) -> ImageRecord:
        caption = value.caption and encodable(value.caption)
        return ImageRecord(path, value.width, value.height, caption)

    def from_record(self, record: ImageRecord, read: Read) -> Image:
        image = Image.__new__(Image)
        image._source, image.caption = functools.partial(read, record.path), record.caption
        image.width, image.height = record.width, record.height
        return image

    def to_file(self, value: Image) -> bytes:
        return value.to_png()

    def size(self, value: Image) -> int:
        return 4 * value.width * value.height

    def brief(self, value: Image) -> str:
        return f"<image {value.width}x{value.height}>"

    def pack(self, value: Image) -> Any:
        pixels = value.to_numpy()  # Encoding would hold up the sender's worker.
        return pixels.shape, pixels.data, value.caption

    def unpack(self, packed: Any) -> Image:
        shape, pixels, caption = packed
        return Image(np.frombuffer(pixels, np.uint8).reshape(shape), caption)


def _pixels(data: Any) -> np.ndarray:
    if isinstance(data, str | os.PathLike):
        import PIL.Image

        with PIL.Image.open(data) as opened:
            return _from_pil(opened)
    if is_instance(data, "PIL.Image", "Image"):
        return _from_pil(data)
    if is_instance(data, "numpy.ma", "MaskedArray"):
        data = data.filled(0)  # Black, as NaN is.
    if hasattr(data, "detach") and hasattr(data, "cpu"):
        data = data.detach().cpu()
        if data.is_floating_point():
            data = data.float()  # NumPy has no bfloat16.
    return _as_bytes(_channels_last(np.asarray(data), type(data).__name__))


def _has_more_frames(image: Any) -> bool:
    if image.format == "GIF" and not image.tile:
        # Asking a GIF that is loaded rewinds it, which would undo what was drawn on it.
        return bool(image.tell() or "loop" in image.info or image.info.get("duration"))
    with contextlib.suppress(Exception):  # A later frame that is damaged does not matter.
        return bool(image.is_animated)
    return False


def _from_pil(image: PIL.Image.Image) -> np.ndarray:
    if _has_more_frames(image):
        general.tell(
            f"Image got a {image.format} of several frames, and keeps only one. To store them all, "
            "make an Image of each PIL.ImageSequence frame's copy(). This is said once."
        )
    if image.mode.startswith("I;16"):  # PIL's own conversion clips these to white.
        return np.array(np.asarray(image) >> 8, dtype=np.uint8)
    if image.mode not in ("1", "L", "LA", "RGB", "RGBA", "I", "F"):
        transparent = image.mode in ("PA", "RGBa") or "transparency" in image.info
        image = image.convert("RGBA" if transparent else "RGB")
    return _as_bytes(_channels_last(np.asarray(image), "PIL image"))


def _channels_last(array: np.ndarray, kind: str) -> np.ndarray:
    if array.size and array.ndim == 2:
        return array
    if array.size and array.ndim == 3:
        if array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
            array = array.transpose(1, 2, 0)
        if array.shape[2] in _CHANNELS:
            return array[:, :, 0] if array.shape[2] == 1 else array
    raise ValueError(
        f"Image: got a {kind} of shape {array.shape}. Pass one picture: a PIL image, a path, or "
        "an array of shape HW, HWC or CHW with 1 to 4 channels."
    )


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "iu":
        if array.min() < 0 or array.max() > 255:
            raise ValueError(
                f"Image: integer pixels must be from 0 to 255, got {array.min()} to "
                f"{array.max()}. Rescale them."
            )
        return np.array(array, dtype=np.uint8, order="C")
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"Image: pixels must be real numbers, got dtype {array.dtype}.")
    values = array.astype(np.float64)
    # A diverged model's NaNs must not stop training, nor may interpolation's slight overshoot.
    finite = values[np.isfinite(values)]
    if finite.size and (finite.min() < -0.01 or finite.max() > 1.01):
        raise ValueError(
            f"Image: float pixels must be from 0 to 1, got {finite.min():.4g} to "
            f"{finite.max():.4g}. Rescale or clip them, or pass uint8."
        )
    return np.array(np.rint(np.nan_to_num(values.clip(0, 1)) * 255), dtype=np.uint8, order="C")
