"""Pictures, videos, sounds and histograms by the conventions of torch's `SummaryWriter`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from steplog.compat import deferred
from steplog.compat.deferred import Unmade, as_array, from_arrays
from steplog.values import Audio, Histogram, Image, Video

_COLUMNS = 8


def picture(
    data: Any, axes: str, boxes: Any = None, labels: Any = None, scale: float = 1
) -> Unmade:
    """`axes` names them as "CHW" does. Several pictures become a grid."""
    array, axes = as_array(data), axes.upper()
    if len(axes) != len(array.shape) or sorted(axes) not in map(sorted, ("HW", "HWC", "NHWC")):
        raise ValueError(
            f"dataformats is {axes!r}, and the picture has shape {tuple(array.shape)}. Name each "
            'of its axes, as "CHW", "HWC", "HW" and "NCHW" do.'
        )

    def make(pixels: np.ndarray, corners: np.ndarray | None = None) -> Image:
        missing = [axis for axis in "NC" if axis not in axes]
        order = [[*axes, *missing].index(axis) for axis in "NHWC"]
        pixels = pixels.reshape(pixels.shape + (1,) * len(missing)).transpose(order)
        sheet = deferred.grid(_scaled(pixels), _COLUMNS)
        image = Image(sheet.repeat(3, 2) if sheet.shape[2] == 1 else sheet)
        return image if corners is None else _with_boxes(image, corners, labels, scale)

    return from_arrays(make, array, *(() if boxes is None else [as_array(boxes)]))


def _scaled(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else deferred.as_bytes(pixels.astype("f4") * 255)


def _with_boxes(image: Image, corners: np.ndarray, labels: list[str], scale: float) -> Image:
    from PIL import ImageDraw

    drawn = image.to_pil().resize((int(image.width * scale), int(image.height * scale)))
    pen = ImageDraw.Draw(drawn)
    for place, (left, top, right, bottom) in enumerate((corners[:, :4] * scale).tolist()):
        pen.line([left, top, left, bottom, right, bottom, right, top, left, top], "red", 2)
        if len(labels) == len(corners):
            pen.rectangle(pen.textbbox((left, top), labels[place]), "red")
            pen.text((left, top), labels[place], "black")
    return Image(drawn)


def video(data: Any, fps: float) -> Unmade:
    if len((array := as_array(data)).shape) != 5:
        raise ValueError(f"expected shape (N, T, C, H, W), got {tuple(array.shape)}.")
    return from_arrays(lambda frames: Video(deferred.film(_scaled(frames)), fps), array)


def sound(data: Any, sample_rate: int) -> Unmade:
    array = as_array(data)
    if math.prod(array.shape) != max(array.shape, default=0):
        raise ValueError(f"expected samples of shape (1, L), got {tuple(array.shape)}.")
    return from_arrays(lambda samples: Audio(samples.ravel().astype("f4"), sample_rate), array)


def histogram(data: Any, bins: Any, most: int | None) -> Unmade:
    """`bins` is "tensorflow", or what `numpy.histogram` takes."""
    is_default = isinstance(bins, str) and bins == "tensorflow"
    bins = bins if isinstance(bins, str | int) else np.array(bins)

    def bin_values(values: np.ndarray) -> tuple[Any, Any]:
        if is_default:
            low, high, limits = values.min(), values.max(), _growing_edges()
            counts, edges = np.histogram(
                values, [low, *limits[(low < limits) & (limits <= high)], high]
            )
        else:
            counts, edges = np.histogram(values, bins)
        starts = np.arange(0, len(counts), math.ceil(len(counts) / (most or len(counts))))
        return np.add.reduceat(counts, starts), [*edges[starts], edges[-1]]

    return deferred.histogram(data, bin_values)


@functools.cache
def _growing_edges() -> np.ndarray:
    """TensorBoard's: from 1e-12 to 1e20 in steps of a tenth, on both sides of 0."""
    sizes = np.cumprod([1e-12] + [1.1] * 773)
    return np.concatenate([-sizes[::-1], [0], sizes])


def counted(low: Any, high: Any, total: Any, limits: Any, counts: Any) -> Unmade:
    """A histogram from each bin's upper limit."""

    def make(low: Any, high: Any, total: Any, limits: Any, counts: Any) -> Histogram:
        edges = np.append(low, limits).clip(low, high)
        return Histogram(edges, np.rint(counts), total.item())

    return from_arrays(make, *map(as_array, (low, high, total, limits, counts)))
