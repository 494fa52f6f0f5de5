"""One value of a TensorBoard summary. Field numbers are from TensorBoard's .proto files."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from steplog._base.escaping import spell
from steplog.importers.points import SourcePoints
from steplog.importers.source import shown
from steplog.importers.tensorboard.protobuf import Proto
from steplog.store.format.schema import StoredObject
from steplog.values import Histogram
from steplog.values.histogram import HistogramRecord
from steplog.values.image import ImageRecord
from steplog.values.text import TextRecord

MAX_PIXELS = 64_000_000
_TAG, _SIMPLE, _IMAGE, _HISTOGRAM, _AUDIO, _NODE, _TENSOR, _METADATA = 1, 2, 4, 5, 6, 7, 8, 9
_DTYPE, _SHAPE, _CONTENT, _STRINGS = 1, 2, 4, 8
_BFLOAT16, _HALF = 14, 19
# By DataType: NumPy's type, and the field that holds the values if `_CONTENT` does not.
_DTYPES = {
    1: ("<f4", 5),
    2: ("<f8", 6),
    3: ("<i4", 7),
    4: ("u1", 7),
    5: ("<i2", 7),
    6: ("i1", 7),
    9: ("<i8", 10),
    10: ("u1", 11),
    _BFLOAT16: ("<u2", 13),
    _HALF: ("<u2", 13),
}


class Unsupported(Exception):
    """A sound value that a run has no place for."""


class Summaries:
    def __init__(self, points: SourcePoints) -> None:
        self._points = points
        self._plugins: dict[str, str] = {}  # By tag: a writer may name it only once.

    def tag(self, value: Proto) -> str:
        return value.text(_TAG) or value.text(_NODE)

    def float_at(self, value: Proto) -> tuple[int, str] | None:
        """If the value is one float: its place in the bytes, and its type."""
        if _SIMPLE in value:
            (start, end), dtype = value.span(_SIMPLE), "<f4"
        else:
            tensor = value.child(_TENSOR)
            if tensor.integer(_DTYPE) not in (1, 2) or _shape(tensor):
                return None
            if self._plugin(value) not in ("scalars", ""):
                return None
            dtype, field = _DTYPES[tensor.integer(_DTYPE)]
            start, end = tensor.span(_CONTENT if _CONTENT in tensor else field)
        return (start, dtype) if end - start == np.dtype(dtype).itemsize else None

    def read(self, value: Proto) -> list[tuple[str, float | StoredObject]]:
        """Raises Unsupported, or ValueError if the value is malformed."""
        tag, plugin = self.tag(value), self._plugin(value)
        if plugin == "hparams":
            self._points.config |= hparams_of(value)
            return []
        if found := self.float_at(value):
            return [(tag, float(np.frombuffer(value.data, found[1], 1, found[0])[0]))]
        if _HISTOGRAM in value:
            return [(tag, _old_histogram(value.child(_HISTOGRAM)))]
        if _IMAGE in value:
            return [(tag, self._image(b"".join(value.child(_IMAGE).blobs(4))))]
        tensor = value.child(_TENSOR)
        if plugin == "text":
            return [(tag.removesuffix("/text_summary"), _text(tensor))]
        if plugin == "images":
            files = tensor.blobs(_STRINGS)[2:]  # After the width and the height.
            names = [tag, *(f"{tag}/{i}" for i in range(1, len(files)))]
            return list(zip(names, map(self._image, files), strict=False))
        if plugin == "histograms":
            return [(tag, _tensor_histogram(_numbers(tensor).reshape(-1, 3)))]
        if plugin in ("scalars", "") and _TENSOR in value and math.prod(_shape(tensor)) == 1:
            return [(tag, float(_numbers(tensor).reshape(1)[0]))]
        kind = "audio" if _AUDIO in value else plugin or "tensor"
        raise Unsupported(f"A value of the kind {shown(kind)}, which cannot be imported")

    def _plugin(self, value: Proto) -> str:
        if _METADATA in value and (name := value.child(_METADATA).child(1).text(1)):
            self._plugins[self.tag(value)] = name
        return self._plugins.get(self.tag(value), "")

    def _image(self, data: bytes) -> ImageRecord:
        import PIL.Image

        try:
            with PIL.Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "BMP")) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise PIL.Image.DecompressionBombError
                if getattr(image, "is_animated", False):
                    raise Unsupported("A video, which cannot be imported")
                if image.format != "PNG":
                    buffer = io.BytesIO()
                    image.convert("RGB").save(buffer, format="PNG", compress_level=3)
                    data = buffer.getvalue()
        except PIL.Image.DecompressionBombError:
            raise Unsupported(f"An image above the limit of {MAX_PIXELS:,} pixels") from None
        except (OSError, SyntaxError) as error:
            raise ValueError("an image cannot be decoded") from error
        return self._points.keep_image(data, image.width, image.height)


def _shape(tensor: Proto) -> list[int]:
    return [dim.integer(1) for dim in tensor.child(_SHAPE).children(2)]


def _numbers(tensor: Proto) -> np.ndarray:
    kind = tensor.integer(_DTYPE)
    if kind not in _DTYPES:
        raise Unsupported("A tensor that holds no real numbers")
    dtype, field = _DTYPES[kind]
    if _CONTENT in tensor or kind in (1, 2):
        values = np.frombuffer(b"".join(tensor.blobs(_CONTENT) or tensor.blobs(field)), dtype)
    else:
        values = np.array(list(tensor.integers(field)), np.int64).astype(dtype)
    if kind == _BFLOAT16:
        values = (values.astype("<u4") << 16).view("<f4")
    elif kind == _HALF:
        values = values.view("<f2")
    # A scalar of 0 may be left out.
    return values.astype(np.float64) if len(values) or _shape(tensor) else np.zeros(1)


def _text(tensor: Proto) -> TextRecord:
    cells = [cell.decode("utf-8", "backslashreplace") for cell in tensor.blobs(_STRINGS)]
    width = max(1, shape[-1]) if len(shape := _shape(tensor)) > 1 else 1
    rows = (" | ".join(cells[i : i + width]) for i in range(0, len(cells), width))
    return TextRecord("\n".join(rows))


def _old_histogram(message: Proto) -> HistogramRecord:
    """Only right edges are stored, and the outer ones may be far off: the extremes replace them."""
    limits, counts = (np.frombuffer(b"".join(message.blobs(field)), "<f8") for field in (6, 7))
    if len(limits) != len(counts):
        raise ValueError("a histogram has not one limit for each count")
    if not len(used := np.flatnonzero(counts)):
        return HistogramRecord((), ())
    kept = slice(used[0], used[-1] + 1)
    low, high = message.double(1), message.double(2)
    edges = np.concatenate([[low], limits[kept][:-1].clip(low, high), [high]])
    return _histogram(edges, counts[kept], message.double(4))


def _tensor_histogram(buckets: np.ndarray) -> HistogramRecord:
    return _histogram(np.append(buckets[:, 0], buckets[-1:, 1]), buckets[:, 2], None)


def _histogram(edges: np.ndarray, counts: np.ndarray, total: float | None) -> HistogramRecord:
    try:
        checked = Histogram(edges, counts)
    except ValueError:
        raise Unsupported("A histogram with non-finite edges or fractional counts") from None
    return HistogramRecord(checked.edges, checked.counts, None if total is None else spell(total))


def hparams_of(summary: Proto) -> dict[str, Any]:
    config: dict[str, Any] = {}
    content = summary.child(_METADATA).child(1).child(2)
    for entry in content.child(3).children(1):  # session_start_info.hparams
        name, value = entry.text(1), entry.child(2)
        if 2 in value:
            number = value.double(2)
            config[name] = int(number) if number.is_integer() and abs(number) < 2**53 else number
        else:
            config[name] = bool(value.integer(4)) if 4 in value else value.text(3)
    return config
