"""From what a caller has to the bytes of a picture, or of a video's frames."""

from __future__ import annotations

import contextlib
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from steplog._base.notices import general

if TYPE_CHECKING:
    import PIL.Image

_CHANNELS = (1, 2, 3, 4)
_CHUNK = 2**16  # Floats are converted this many at a time, which keeps them in the cache.


def picture_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """The height, width and channels of HW, HWC or CHW (HWC if both fit), else None."""
    if 0 in shape or len(shape) not in (2, 3):
        return None
    if len(shape) == 2:
        return shape[0], shape[1], 1
    if shape[2] in _CHANNELS:
        return shape[0], shape[1], shape[2]
    return (shape[1], shape[2], shape[0]) if shape[0] in _CHANNELS else None


def as_frames(array: np.ndarray, who: str, *, refuse: bool) -> np.ndarray:
    """New uint8 pictures, THW if grey and else THWC, from pictures that have a `picture_shape`.

    Pixels out of range raise if `refuse`, and are otherwise clipped with a warning.
    """
    if array.ndim == 4 and array.shape[3] not in _CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    if array.dtype == np.uint8:
        return np.array(array, order="C")
    check_pixel_type(array.dtype, who)
    if problem := _out_of_range(array):
        if refuse:
            raise ValueError(f"{who}: {problem}")
        general.say((who, "range"), f"{who}: {problem} They are clipped. This is said once.")
    pixels = np.empty(array.shape, np.uint8)
    scale = 1 if array.dtype.kind in "iu" else 255
    rows = max(1, _CHUNK // array[0, 0].size)
    for frame, out in zip(array, pixels, strict=True):
        for top in range(0, len(frame), rows):
            part = frame[top : top + rows].astype(np.float64)
            # Unlike `clip`, `fmax` makes NaN black.
            out[top : top + rows] = np.rint(np.fmin(np.fmax(part, 0), 255 / scale) * scale)
    return pixels


def check_pixel_type(dtype: np.dtype[Any], who: str) -> None:
    if dtype.kind not in "biuf":
        raise TypeError(f"{who}: pixels must be real numbers, got dtype {dtype}.")


def _out_of_range(array: np.ndarray) -> str:
    low, high = array.min(), array.max()
    if array.dtype.kind in "iu":
        problem = f"integer pixels must be from 0 to 255, got {low} to {high}. Rescale them."
        return problem if low < 0 or high > 255 else ""
    # A diverged model's NaNs must not stop training, nor may interpolation's slight overshoot.
    if not (np.isfinite(low) and np.isfinite(high)):
        finite = array[np.isfinite(array)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if low >= -0.01 and high <= 1.01:
        return ""
    return (
        f"float pixels must be from 0 to 1, got {low:.4g} to {high:.4g}. Rescale or clip them, or "
        "pass uint8."
    )


def from_pil(image: PIL.Image.Image) -> np.ndarray:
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
    return np.asarray(image)


def _has_more_frames(image: Any) -> bool:
    if image.format == "GIF" and not image.tile:
        # Asking a GIF that is loaded rewinds it, which would undo what was drawn on it.
        return bool(image.tell() or "loop" in image.info or image.info.get("duration"))
    with contextlib.suppress(Exception):  # A later frame that is damaged does not matter.
        return bool(image.is_animated)
    return False


def from_figure(figure: Any) -> np.ndarray:
    """What `savefig` would save. It is drawn now, as matplotlib may be used by one thread only."""
    import PIL.Image

    figure.savefig(buffer := io.BytesIO(), format="tiff")  # Which is not compressed.
    with PIL.Image.open(buffer) as image:
        return from_pil(image)
