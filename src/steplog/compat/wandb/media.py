"""W&B's classes of media, and what `wandb.log` makes of any value."""

from __future__ import annotations

import datetime
import enum
import io
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from steplog import devices, values
from steplog._base.process import is_instance
from steplog.compat import deferred
from steplog.compat.deferred import Unmade, as_array, captured, from_arrays
from steplog.compat.wandb.absent import Nothing
from steplog.devices import Pending
from steplog.recording import capture

#: W&B stores an array of more elements as a histogram, with as many bins.
_MOST_LISTED = 32


class Media:
    """Takes its data when it is made, as W&B's classes do."""

    _taken: Unmade
    #: The arguments that were given and have no counterpart.
    ignored: Sequence[str] = ()

    def _take(self, make: Callable[[], Any]) -> None:
        """Where steplog refuses what W&B takes, the value is left out when it is logged."""
        try:
            self._taken = captured(make())
        except ValueError as error:
            self._taken = deferred.refused(str(error))

    def taken(self) -> Unmade:
        return self._taken


class WandbImage(Media):
    """An array is HW or HWC, and a tensor may be CHW or NCHW, which becomes a grid."""

    def __init__(
        self,
        data_or_path: Any,
        mode: str | None = None,
        caption: Any = None,
        grouping: int | None = None,
        classes: Any = None,
        boxes: Any = None,
        masks: Any = None,
        file_type: str | None = None,
        normalize: bool = True,
    ) -> None:
        data, text = data_or_path, _caption(caption)
        self.ignored = [name for name, given in [("boxes", boxes), ("masks", masks)] if given]
        if isinstance(data, WandbImage):
            self._taken = data.taken()
        elif not isinstance(data, list | np.ndarray) and not devices.is_array(data):
            self._take(lambda: values.Image(data, text))
        else:
            is_tensor = is_instance(data, "torch", "Tensor")

            def make(pixels: np.ndarray) -> values.Image:
                return values.Image(_as_bytes(_as_one(pixels, is_tensor), normalize), text)

            self._taken = from_arrays(make, as_array(data))


def _caption(caption: Any) -> str | None:
    return None if caption is None else str(caption)


def _as_one(pixels: np.ndarray, channels_first: bool) -> np.ndarray:
    if channels_first and pixels.ndim > 2 and pixels.shape[-3] <= 4:
        pixels = np.moveaxis(pixels, -3, -1)
    if pixels.ndim == 4 and pixels.shape[-1] <= 4:
        return deferred.grid(pixels, 8)
    return pixels.squeeze() if pixels.ndim > 3 else pixels


def _as_bytes(pixels: np.ndarray, normalize: bool) -> np.ndarray:
    """W&B's versions differ here, so floats are scaled by the first range that holds them."""
    if pixels.dtype.kind in "iu" or not normalize:
        return deferred.as_bytes(pixels)
    finite = pixels[np.isfinite(pixels)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    ranges = (0, 1), (-1, 1), (0, 255), (low, high)
    # Interpolation overshoots a little.
    start, stop = next(r for r in ranges if r[0] - 0.01 <= low and high <= r[1] + 0.01)
    return deferred.as_bytes((pixels.astype(np.float32) - start) * (255 / (stop - start)))


class WandbHistogram(Media):
    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        if np_histogram is None:
            self._taken = deferred.histogram(sequence, lambda each: np.histogram(each, num_bins))
            return
        counts, edges = map(as_array, np_histogram)
        if len(edges) != len(counts) + 1:
            raise ValueError("wandb.Histogram: np_histogram must be counts, and one more edge.")
        self._taken = from_arrays(values.Histogram, edges, counts)


class WandbAudio(Media):
    def __init__(
        self, data_or_path: Any, sample_rate: int | None = None, caption: Any = None
    ) -> None:
        data, text = data_or_path, _caption(caption)
        if _is_file(data):
            self._take(lambda: values.Audio(_named(data, "wav"), sample_rate, text))
        elif sample_rate is None:
            raise ValueError("wandb.Audio: an array needs a sample_rate, such as 16000.")
        else:
            self._taken = from_arrays(lambda a: values.Audio(a, sample_rate, text), as_array(data))


class WandbVideo(Media):
    """Frames are TCHW or NTCHW, and become a GIF whatever `format` says."""

    def __init__(
        self,
        data_or_path: Any,
        caption: Any = None,
        fps: float | None = None,
        format: str | None = None,
        audio: Any = None,
    ) -> None:
        data, text = data_or_path, _caption(caption)
        self.ignored = [] if audio is None else ["audio"]
        if _is_file(data):
            self._take(lambda: values.Video(_named(data, format or "gif"), caption=text))
            return
        if len((array := as_array(data)).shape) not in (4, 5):
            raise ValueError(f"wandb.Video: expected shape (T, C, H, W), got {tuple(array.shape)}.")

        def make(frames: np.ndarray) -> values.Video:
            if frames.shape[-3] > 4:
                raise ValueError(f"wandb.Video takes shape (T, C, H, W), got {frames.shape}.")
            film = deferred.film(frames.reshape(-1, *frames.shape[-4:]))
            return values.Video(_as_bytes(film, True), fps or 4, text)

        self._taken = from_arrays(make, array)


def _is_file(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) or hasattr(data, "read")


def _named(data: Any, suffix: str) -> Any:
    """A name tells the format of a file in memory."""
    if not isinstance(data, io.BytesIO):
        return data
    file = io.BytesIO(data.getvalue())
    file.name = f"data.{suffix}"
    return file


class WandbTable(Media):
    """Rows may be added until it is logged, and again afterwards. Cells may differ in type."""

    def __init__(
        self,
        columns: Any = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        dtype: Any = None,
        optional: Any = True,
        allow_mixed_types: bool = False,
        log_mode: str | None = "IMMUTABLE",
    ) -> None:
        given = next((each for each in (dataframe, data, rows) if each is not None), ())
        if is_instance(given, "pandas", "DataFrame"):
            columns, given = given.columns, given.itertuples(index=False, name=None)
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        self.data: list[list[Any]] = []
        for row in given:
            self.add_data(*row)

    def add_data(self, *data: Any) -> None:
        if len(data) != len(self.columns):
            raise ValueError(
                f"wandb.Table: got {len(data)} cells for the columns {self.columns!s:.200}. Pass "
                "one for each."
            )
        self.data.append(list(data))

    add_row = add_data

    def add_column(self, name: Any, data: Any, optional: bool = False) -> None:
        if self.columns and len(data) != len(self.data):
            raise ValueError(f"wandb.Table: got {len(data)} cells for {len(self.data)} rows.")
        rows = self.data if self.columns else [[] for _ in range(len(data))]
        self.data = [[*row, cell] for row, cell in zip(rows, data, strict=True)]
        self.columns.append(name)

    def get_column(self, name: Any, convert_to: str | None = None) -> Any:
        place = self.columns.index(name)
        column = [row[place] for row in self.data]
        return np.array(column) if convert_to == "numpy" else column

    def get_dataframe(self) -> Any:
        import pandas  # type: ignore[import-untyped]

        return pandas.DataFrame(self.data, columns=self.columns)

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        return enumerate(self.data)

    def taken(self) -> Unmade:
        needs: list[Pending] = []
        columns = {
            name: [_cell(row[place], needs) for row in self.data]
            for place, name in enumerate(self.columns)
        }
        size = 64 * len(self.data) * len(columns)
        return deferred.from_snapshot(values.Table, columns, needs, size)


def _cell(cell: Any, needs: list[Pending]) -> Any:
    if isinstance(cell, Media):
        needs.append(cell.taken())
    elif not isinstance(cell, str | list | tuple) and values.type_of(cell) is not None:
        needs.append(captured(cell))
    elif devices.is_array(cell) and math.prod(cell.shape) == 1:
        needs.append(devices.capture_scalar(cell))
    else:
        return None if isinstance(cell, Nothing) else capture.snapshot(cell, needs)
    return needs[-1]


def logged(value: Any) -> Any:
    """Return a number, text or something `Pending`; or None if there is nothing to store.

    Raises TypeError or ValueError for what cannot be stored.
    """
    if isinstance(value, np.floating | np.integer):
        return capture.number(value)
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, Nothing):
        return None
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Media):
        return value.taken()
    if devices.is_array(value) or isinstance(value, np.ndarray):
        if (count := math.prod(value.shape)) == 1:
            return capture.number(value)
        if count > _MOST_LISTED:
            return WandbHistogram(value, num_bins=_MOST_LISTED).taken()
        return from_arrays(_as_json, value) if count else None
    if isinstance(value, list | tuple | set | range):
        return _listed(list(value))
    if values.type_of(value) is not None:
        return captured(value)
    if hasattr(value, "savefig") or is_instance(value, "PIL.Image", "Image"):
        return WandbImage(value).taken()
    if is_instance(value, "pandas", "DataFrame"):
        return captured(values.Table(value))
    if isinstance(value, datetime.date):
        return value.isoformat()
    return value.decode(errors="replace") if isinstance(value, bytes) else capture.number(value)


def _listed(items: list[Any]) -> Unmade | None:
    if not items or all(isinstance(item, Nothing) for item in items):
        return None
    if all(isinstance(item, values.Image) for item in items):
        return captured(items)
    if all(isinstance(item, WandbImage) for item in items):
        images = [item.taken() for item in items]
        return Unmade(lambda *made: list(made), [*images], sum(each.size for each in images))
    if any(isinstance(item, Media) for item in items):
        return WandbTable(["value"], [[item] for item in items]).taken()
    needs: list[Pending] = []
    return deferred.from_snapshot(_as_json, capture.snapshot(items, needs), needs, 64 * len(items))


def _as_json(data: Any) -> str:
    def plain(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.dumps(data, default=plain, ensure_ascii=False)
