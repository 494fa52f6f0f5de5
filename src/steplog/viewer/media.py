"""Values that are no numbers over steps, bounded in number and size."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import urlencode

import msgspec
import numpy as np

from steplog._base.escaping import spell
from steplog.store.read.parts import Deferred, type_name
from steplog.store.read.series import StoredPoints
from steplog.values import FOLDERS, TYPES, Histogram

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_FILES = "|".join(f"{name}/[0-9]+{re.escape(each.suffix)}" for name, each in FOLDERS.items())
#: What the `file` in an item's `url` may be.
FILE = rf"attempt-[0-9]{{4,}}/(?:{_FILES})"
_TEXT_CHARACTERS = 2**23  # In one answer.


def histograms(points: StoredPoints, limit: int, bins: int) -> dict[str, Any]:
    count, picked = _spread(points, ("histogram",), limit)
    steps, times, found = [], [], []
    for step, time, value in picked:
        try:
            found.append(TYPES["histogram"].from_record(value.record, value.folder.read))
        except ValueError:
            count -= 1
            continue
        steps.append(step)
        times.append(time)
    low = min((h.min for h in found if h.count), default=0.0)
    high = max((h.max for h in found if h.count), default=1.0)
    if low == high:
        margin = abs(low) / 2**20 if abs(low) > 2**19 else 0.5
        low, high = low - margin, high + margin
    shares = np.linspace(0, 1, bins + 1)
    edges = np.maximum.accumulate(low * (1 - shares) + high * shares)  # `high - low` may overflow.
    return {
        "count": count,
        "edges": edges.tolist(),
        "steps": steps,
        "times": times,
        "counts": [_rebinned(h, edges).tolist() for h in found],
        "total": [h.count for h in found],
        "nonfinite": [h.nonfinite for h in found],
        **{key: [spell(getattr(h, key)) for h in found] for key in ("min", "max", "mean")},
        "quantiles": {str(q): [spell(h.quantile(q)) for h in found] for q in QUANTILES},
    }


def items(points: StoredPoints, limit: int, run: str) -> dict[str, Any]:
    """Each item has the fields of its record, with a `url` in place of a `path`."""
    count, picked = _spread(points, TYPES.keys() - {"histogram"}, limit)
    listed, room = [], _TEXT_CHARACTERS // max(1, min(count, limit))
    for step, time, value in picked:
        item: dict[str, Any] = {"step": step, "time": time, "type": type_name(value)}
        if isinstance(value, Deferred):
            item = msgspec.structs.asdict(value.record) | item
        else:
            cut = f"\n[{len(value) - room:,} more characters]" if len(value) > room else ""
            item["text"] = value[:room] + cut
        if TYPES[type_name(value)].suffix:
            file = f"{os.path.basename(str(value.folder))}/{item.pop('path')}"
            # The time keeps a browser from showing the picture of a run that was replaced.
            item["url"] = f"api/image?{urlencode({'run': run, 'file': file, 'time': time})}"
        listed.append(item)
    return {"count": count, "items": listed}


def _spread(
    points: StoredPoints, types: Collection[str], limit: int
) -> tuple[int, Iterator[tuple[int, float, Any]]]:
    others = np.flatnonzero(points.is_other())
    at = others[np.array([type_name(value) in types for value in points.others[others]], bool)]
    count = len(at)
    if count > limit:
        at = at[np.unique(np.linspace(count - 1, 0, limit).round().astype(np.intp))]
    columns = points.steps[at].tolist(), points.times[at].tolist(), points.others[at]
    return count, zip(*columns, strict=True)


def _rebinned(histogram: Histogram, grid: np.ndarray) -> np.ndarray:
    """Values count as evenly spread in their bins, so the total stays."""
    if not histogram.count:
        return np.zeros(len(grid) - 1)
    edges, counts = np.array(histogram.edges) / 2, np.array(histogram.counts, float)
    inner = grid[1:-1] / 2  # Halves, whose differences cannot overflow.
    # The bin that each inner edge cuts. One of no width on an edge counts to the right of it.
    i = (np.searchsorted(edges, inner) - 1).clip(0, len(counts) - 1)
    width = edges[i + 1] - edges[i]
    part = (inner - edges[i]).clip(0, width) / np.where(width > 0, width, 1)
    part = np.where(inner > edges[i + 1], 1, part)
    below = counts.cumsum()[i] - counts[i] * (1 - part)
    rebinned: np.ndarray = np.diff(below, prepend=0, append=counts.sum())
    return np.asarray(rebinned.clip(0))
