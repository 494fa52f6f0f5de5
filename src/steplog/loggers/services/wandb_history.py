"""What a W&B run holds: on its server, or in its offline logs."""

import hashlib
import importlib
import inspect
import json
import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from steplog.loggers.base import Columns
from steplog.loggers.holdings import absent, marks_of
from steplog.loggers.services import wandb_media
from steplog.loggers.services.renaming import WANDB_STEP, for_wandb
from steplog.values import Histogram, Image

_MAX_BINS = 512
_LOG_START, _BLOCK = b":W&B\xe1\xbe\x00", 32768
_PIECE = struct.Struct("<IHB")  # checksum, size, kind
_WHOLE, _LAST = 1, 4


def missing(series: Columns, history: Iterator[dict[str, Any]]) -> dict[str, np.ndarray]:
    # By key, the steps and marks: 16 bytes a point.
    held: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
    for row in history:
        if isinstance(step := row.get(WANDB_STEP), int | float):
            for key, value in wandb_media.with_digests(row).items():
                if not key.startswith("_") and value is not None:
                    held[key][0].append(int(step))
                    held[key][1].append(_mark(value))
    lacking = {}
    for name, (steps, values) in series.items():
        marks, keys = marks_of(values, _mark), {for_wandb(name), for_wandb(name, True)}
        lacking[name] = np.all([absent(steps, marks, *held[key]) for key in keys], axis=0)
        if values.dtype == object:
            lacking[name] &= np.fromiter((not wandb_media.refusal(x) for x in values), bool)
    return lacking


def online(api: Any, path: str, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        remote = api.run(path)
    except Exception as error:  # W&B wraps "not found" in the same type as an outage.
        if "Could not find run" not in str(error):
            raise
        return
    summary.update(remote.summary_metrics)
    if remote.lastHistoryStep >= 0:  # A scan of no rows is an error.
        caches = "use_cache" in inspect.signature(remote.scan_history).parameters
        yield from remote.scan_history(use_cache=False) if caches else remote.scan_history()


def offline(folders: set[Path], id: str, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The rows of a run's offline logs."""
    parse = importlib.import_module("wandb.proto.wandb_internal_pb2").Record.FromString
    logs = {log.resolve() for each in folders for log in each.glob("wandb/offline-run-*/*.wandb")}
    for log in sorted(logs, key=lambda log: log.parent.name):
        if log.name != f"run-{id}.wandb" or not log.stat().st_size:
            continue
        for record in map(parse, _records(log)):
            if record.HasField("history"):
                yield _as_dict(record.history.item)
            summary.update(_as_dict(record.summary.update))


def _records(log: Path) -> Iterator[bytes]:
    """A log's whole records. It is in LevelDB's format, for which no client has a public reader."""
    with log.open("rb") as file:
        if file.read(len(_LOG_START)) != _LOG_START:
            raise ValueError(f"{log} is damaged, or of a format that steplog does not know.")
        pieces: list[bytes] = []
        while True:
            if (room := -file.tell() % _BLOCK) < _PIECE.size:
                file.read(room)
            if len(head := file.read(_PIECE.size)) < _PIECE.size:
                return
            checksum, size, kind = _PIECE.unpack(head)
            pieces.append(file.read(size))
            if zlib.crc32(bytes([kind]) + pieces[-1]) != checksum:
                return  # Cut short by a crash. `wandb sync` stops here too.
            if kind in (_WHOLE, _LAST):
                yield b"".join(pieces)
                pieces = []


def _as_dict(items: Iterable[Any]) -> dict[str, Any]:
    """A histogram's or a picture's fields may come as items of their own."""
    row: dict[str, Any] = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        place = row
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = json.loads(item.value_json)
    return row


def _mark(value: Any) -> float:
    """The same for one of our values and for what W&B gives back for it."""
    if isinstance(value, Image):
        value = {"sha256": hashlib.sha256(value.to_png()).hexdigest()}
    elif isinstance(value, wandb_media.DIGESTED):
        value = wandb_media.digest(value)
    elif isinstance(value, Histogram):
        value = {"values": bins(value)[0]}
    if isinstance(value, dict):
        value = value.get("sha256") or [int(n) for n in value.get("values") or ()]
    elif isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    digest = hashlib.sha256(str(value).encode(errors="replace")).digest()
    return float(int.from_bytes(digest[:6], "big"))


def bins(histogram: Histogram) -> tuple[list[int], list[float]]:
    """Counts and edges, with neighbours joined until W&B takes them."""
    counts, edges = histogram.counts, histogram.edges
    if not counts:
        return [0], [0.0, 0.0]
    width = -(-len(counts) // _MAX_BINS)
    starts = range(0, len(counts), width)
    return [sum(counts[i : i + width]) for i in starts], [*(edges[i] for i in starts), edges[-1]]
