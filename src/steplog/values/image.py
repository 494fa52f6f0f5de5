"""A picture as a value, and a list of them.

Pixels are copied at the call. PNG encoding, and reading a stored picture, wait until asked for.
"""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from steplog._base.escaping import encodable
from steplog._base.process import is_instance
from steplog.values import arrays, pixels
from steplog.values.arrays import OnDevice
from steplog.values.base import (
    MAX_BYTES,
    Count,
    Read,
    Record,
    ValueFile,
    ValueType,
    check_size,
    path_pattern,
)
from steplog.values.text import check_caption, with_own_caption

if TYPE_CHECKING:
    import PIL.Image

MAX_LISTED = 1000
_SUFFIXES = {".png": "image/png"}


class Image:
    """A picture for `run.write`.

    `data` is a PIL image, a matplotlib figure, the path of an image file, or an array or tensor of
    shape HW, HWC or CHW with 1 to 4 channels (HWC if both fit): integers from 0 to 255 or floats
    from 0 to 1. Of several frames, such as an animated GIF has, it keeps one and warns.
    """

    __slots__ = ("_source", "caption", "height", "width")

    def __init__(self, data: Any, caption: str | None = None) -> None:
        self.caption = check_caption("Image", caption)
        array = _array(data)
        if (shape := pixels.picture_shape(array.shape)) is None:
            raise ValueError(
                f"Image: got a {type(data).__name__} of shape {array.shape}. Pass one picture: a "
                "PIL image, a figure, a path, or an array of shape HW, HWC or CHW with 1 to 4 "
                "channels."
            )
        pixels.check_pixel_type(array.dtype, "Image")
        if isinstance(array, np.ndarray):
            array = pixels.as_frames(array[None], "Image", refuse=True)[0]
        self._source: np.ndarray | OnDevice | Callable[[], bytes] = array
        self.height: int = shape[0]
        self.width: int = shape[1]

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
        return PIL.Image.fromarray(self.to_numpy())

    def to_numpy(self) -> np.ndarray:
        """A new uint8 array: HW if grey, else HWC."""
        if callable(self._source):
            return np.array(self.to_pil())
        return np.asarray(
            pixels.as_frames(np.asarray(self._source)[None], "Image", refuse=False)[0]
        )

    def __repr__(self) -> str:
        caption = "" if self.caption is None else f", caption={self.caption!r}"
        return f"Image({self.width}x{self.height}{caption})"


def _array(data: Any) -> np.ndarray | OnDevice:
    if isinstance(data, str | os.PathLike):
        import PIL.Image

        with PIL.Image.open(data) as opened:
            return pixels.from_pil(opened)
    if is_instance(data, "PIL.Image", "Image"):
        return pixels.from_pil(data)
    if is_instance(data, "matplotlib.artist", "Artist"):  # Axes, say, stand for their figure.
        data = data.figure.figure
    if hasattr(data, "savefig"):  # Also pyplot itself, and seaborn's grids.
        return pixels.from_figure(data)
    return arrays.taken(data)


def _image(source: Any, width: int, height: int, caption: str | None) -> Image:
    image = Image.__new__(Image)
    image._source, image.width, image.height, image.caption = source, width, height, caption
    return image


class ImageRecord(Record, tag="image"):
    path: Annotated[str, path_pattern("images", _SUFFIXES)]
    width: Count
    height: Count
    caption: str | None = None


class ImageType(ValueType[Image, ImageRecord]):
    value_class, record, noun, plural = Image, ImageRecord, "an image", "images"
    queue_bytes, suffixes = MAX_BYTES, _SUFFIXES

    def capture(self, value: Image) -> Image:
        return with_own_caption(value)

    def on_device(self, value: Image) -> list[OnDevice]:
        return arrays.on_device(value._source)

    def to_record(self, value: Image, *paths: str) -> ImageRecord:
        caption = value.caption and encodable(value.caption)
        return ImageRecord(paths[0], value.width, value.height, caption)

    def from_record(self, record: ImageRecord, read: Read) -> Image:
        source = functools.partial(read, record.path)
        return _image(source, record.width, record.height, record.caption)

    def files(self, value: Image) -> list[ValueFile]:
        return [ValueFile(".png", value.to_png)]

    def size(self, value: Image) -> int:
        held = getattr(value._source, "nbytes", 0)
        return max(4 * value.width * value.height, held) + len(value.caption or "")

    def brief(self, value: Image) -> str:
        return f"<image {value.width}x{value.height}>"

    def pack(self, value: Image) -> Any:
        source = value._source
        data = source() if callable(source) else arrays.pack_array(np.asarray(source))
        return data, value.width, value.height, value.caption

    def unpack(self, packed: Any) -> Image:
        data, *rest = packed
        source = functools.partial(bytes, data) if isinstance(data, bytes) else None
        return _image(source or arrays.unpack_array(data), *rest)


class ImageListRecord(Record, tag="images"):
    images: tuple[ImageRecord, ...]


class ImageListType(ValueType[list[Image], ImageListRecord]):
    """A plain list. It shares all with single images, so one name may have both."""

    value_class: type[Any] = list
    record, noun, plural = ImageListRecord, ImageType.noun, ImageType.plural
    version, queue_bytes, suffixes = 2, MAX_BYTES, _SUFFIXES
    _each = ImageType()

    def counted(self, points: int) -> str:
        return f"{points:,} list{'s' * (points != 1)} of images"

    def holds(self, value: Any) -> bool:
        if type(value) in (list, tuple):
            return all(isinstance(item, Image) for item in value)
        return isinstance(value, ImageListRecord)

    def capture(self, value: list[Image]) -> list[Image]:
        if len(value) > MAX_LISTED:
            raise ValueError(
                f"a list may have {MAX_LISTED:,} images, and this has {len(value):,}. Pass fewer, "
                "or put them in a Table."
            )
        check_size("a list of images", self.size(value), "Pass fewer or smaller ones")
        return list(map(self._each.capture, value))

    def on_device(self, value: list[Image]) -> list[OnDevice]:
        return [part for image in value for part in self._each.on_device(image)]

    def to_record(self, value: list[Image], *paths: str) -> ImageListRecord:
        return ImageListRecord(tuple(map(self._each.to_record, value, paths)))

    def from_record(self, record: ImageListRecord, read: Read) -> list[Image]:
        return [self._each.from_record(each, read) for each in record.images]

    def files(self, value: list[Image]) -> list[ValueFile]:
        return [file for image in value for file in self._each.files(image)]

    def size(self, value: list[Image]) -> int:
        return sum(map(self._each.size, value))

    def brief(self, value: list[Image]) -> str:
        return f"<{len(value)} image{'s' * (len(value) != 1)}>"

    def pack(self, value: list[Image]) -> Any:
        return list(map(self._each.pack, value))

    def unpack(self, packed: Any) -> list[Image]:
        return list(map(self._each.unpack, packed))
