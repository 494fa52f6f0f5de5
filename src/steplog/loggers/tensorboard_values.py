"""Values as the summaries of an event."""

from __future__ import annotations

import html
import re
from typing import Any

from tensorboard.compat.proto import types_pb2

from steplog.loggers.builtin import as_float
from steplog.values import Audio, Histogram, Image, Table, Value, Video, cells
from steplog.values.audio import AudioType

_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By the colour type in a PNG's header.
_MAX_ROWS = 1000  # TensorBoard puts all of a table into its page.
_PLAIN = re.compile(r"-?[a-zA-Z0-9][ ,?!a-zA-Z0-9]*(\.[0-9]+(e[-+][0-9]+)?)?|")


def add_value(values: Any, tag: str, value: Value) -> None:
    if isinstance(value, str):
        _add_strings(values, tag, "text", [value.encode()])
    elif isinstance(value, Histogram):
        histo = values.add(tag=tag).histo
        histo.SetInParent()
        if count := value.count:
            histo.min, histo.max, histo.num = value.min, value.max, count
            histo.sum = value.mean * count if value.sum is None else value.sum
            histo.bucket_limit.extend(value.edges[1:])
            histo.bucket.extend(map(float, value.counts))
    elif isinstance(value, Image):
        image, png = values.add(tag=tag).image, value.to_png()
        image.height, image.width, image.encoded_image_string = value.height, value.width, png
        image.colorspace = _PNG_CHANNELS.get(png[25], 3)
    elif isinstance(value, list):
        size = (value[0].width, value[0].height) if value else (0, 0)
        strings = [*(b"%d" % side for side in size), *(image.to_png() for image in value)]
        _add_strings(values, tag, "images", strings, len(strings))
    elif isinstance(value, Video):
        image, gif = values.add(tag=tag).image, value.to_bytes()
        image.width, image.height = (int.from_bytes(gif[at : at + 2], "little") for at in (6, 8))
        image.encoded_image_string, image.colorspace = gif, 3
    elif isinstance(value, Audio):
        audio, rate = values.add(tag=tag).audio, value.sample_rate or 0
        audio.encoded_audio_string = value.to_bytes()
        audio.content_type = AudioType.suffixes[f".{value.format}"]
        audio.sample_rate, audio.length_frames = rate, round(rate * (value.seconds or 0))
    elif isinstance(value, Table):
        rows = _rows(value)
        strings = [_as_text(cell).encode() for row in rows for cell in row]
        _add_strings(values, tag, "text", strings, len(rows), len(value.columns))
    else:
        values.add(tag=tag, simple_value=as_float(value))


def _add_strings(values: Any, tag: str, plugin: str, strings: list[bytes], *shape: int) -> None:
    entry = values.add(tag=tag)
    entry.metadata.plugin_data.plugin_name = plugin
    entry.tensor.dtype = types_pb2.DT_STRING
    entry.tensor.string_val.extend(strings)
    for size in shape:
        entry.tensor.tensor_shape.dim.add(size=size)


def _rows(table: Table) -> list[tuple[str, ...]]:
    """The heading, the first rows, and a note of how many more there are."""
    columns = map(cells.as_texts, table.to_arrow().slice(0, _MAX_ROWS).columns)
    rows = [table.columns, *zip(*columns, strict=True)]
    if (more := len(table) - _MAX_ROWS) > 0:
        rows.append((f"and {more:,} more rows", *[""] * (len(table.columns) - 1)))
    return rows


def _as_text(cell: str) -> str:
    """TensorBoard reads a cell as Markdown, which leaves a block of HTML alone."""
    return cell if _PLAIN.fullmatch(cell) else f"<p>{html.escape(cell)}</p>".replace("\n", "<br>")
