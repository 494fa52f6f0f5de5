"""The names and records of a run folder, as docs/format.md specifies them.

Everything written is strict JSON in UTF-8. Readers ignore fields they do not know, so a new
optional field needs no new version.
"""

import functools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import numpy as np

from steplog._base.escaping import Spelled, encodable, spell
from steplog.values import FOLDERS, TYPES, Record

FORMAT_VERSION = 2  # The highest that can be read.
FIRST_FORMAT = 1  # What an attempt writes until it needs more, so that older releases open it.
MANIFEST = "manifest.json"
IMAGES = "images"
HISTORY = 0  # The number of the attempt that holds a fork's copy of its parent's history.
ROWS, LOGS, EVENTS = "journal", "log", "event"  # The streams of numbered files.
GROUPS_KEY, NAMES_KEY = b"steplog.groups", b"steplog.names"  # In a segment's footer.
# A point's flags. Of points at one step, the one with the lowest flags counts as the first.
CLOSING, PROVISIONAL, GROUP, WRITE = 1, 2, 4, 8
# An attempt's role. A writer is the trainer of a folder in which nothing steps.
TRAINER, WRITER, SIDE = "trainer", "writer", "side"

Status = Literal["running", "finished", "failed", "interrupted", "lost"]
Step = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Rank = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]


def attempt_name(number: int) -> str:
    return f"attempt-{number:04d}"


def stream_name(stream: str, number: int) -> str:
    return f"{stream}-{number:06d}.jsonl"


def segment_name(number: int) -> str:
    return f"segment-{number:06d}.parquet"


def image_name(number: int) -> str:
    return FOLDERS[IMAGES].path(number)


def attempts_in(names: Iterable[str]) -> list[tuple[int, str]]:
    """The attempts in a folder's listing, oldest first, as (number, name)."""
    return _numbered(r"attempt-([0-9]{4,})", names)


def stream_in(stream: str, names: Iterable[str]) -> list[tuple[int, str]]:
    """A stream's files in an attempt's listing, oldest first, as (number, name)."""
    return _numbered(stream + r"-([0-9]{6,})\.jsonl", names)


def segments_in(names: Iterable[str]) -> list[tuple[int, str]]:
    """The segments in an attempt's listing. Each stands for the journal of its number."""
    return _numbered(r"segment-([0-9]{6,})\.parquet", names)


def _numbered(pattern: str, names: Iterable[str]) -> list[tuple[int, str]]:
    matches = map(re.compile(pattern).fullmatch, names)
    return sorted((int(match[1]), match[0]) for match in matches if match)


def row_flags(source: str, closing: bool, provisional: bool) -> int:
    origin = CLOSING * closing if source == "window" else GROUP if source == "group" else WRITE
    return int(origin + PROVISIONAL * provisional)


def first_point(steps: np.ndarray, flags: np.ndarray, starts: np.ndarray) -> list[tuple[int, int]]:
    """For the points from each of `starts` on: the lowest step, and the lowest flags at it."""
    lowest = np.minimum.reduceat(steps, starts)
    there = steps == np.repeat(lowest, np.diff(starts, append=len(steps)))
    least = np.minimum.reduceat(np.where(there, flags, 255), starts)
    return list(zip(lowest.tolist(), least.tolist(), strict=True))


def spelled(data: Any) -> Any:
    """Dicts and lists with `spell` applied to each float in them."""
    if isinstance(data, dict):
        return {key: spelled(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [spelled(value) for value in data]
    return spell(float(data)) if isinstance(data, float) else data


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested config's values under dotted keys, of which two may be equal."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


if TYPE_CHECKING:
    StoredObject = Record
else:  # msgspec tells the members of a union apart by their tags.
    StoredObject = functools.reduce(operator.or_, (each.record for each in TYPES.values()))
StoredValue = Spelled | bool | StoredObject
SegmentNames = list[tuple[str, int, int]]  # Each name and its `first_point`, as first written.


class Detail(msgspec.Struct, omit_defaults=True):
    """What a segment's numeric columns cannot hold of a point."""

    value: StoredObject | None = None
    missing: tuple[int, ...] = ()


class RowGroup(msgspec.Struct, array_like=True, gc=False):
    first_name: str
    last_name: str
    min_step: int
    max_step: int
    used: list[str]  # The optional columns that say anything.


class RowRecord(msgspec.Struct, omit_defaults=True, gc=False):
    step: Step
    time: float
    values: dict[str, StoredValue]
    extremes: dict[str, tuple[Spelled, Spelled, Rank]] | None = None
    source: str = "window"
    closing: bool = False
    provisional: bool = False
    missing: tuple[int, ...] = ()


class LogRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """One stored message. `level` is a name, such as "INFO"."""

    time: float
    step: int
    rank: int
    level: str
    logger: str
    message: str
    #: All who said it, if several did. `rank` is then the lowest.
    ranks: tuple[int, ...] = ()


class Event(msgspec.Struct, frozen=True):
    """A finding of the health checks. docs/health.md lists the kinds."""

    time: float
    step: int
    kind: str
    message: str
    ranks: tuple[int, ...] = ()
    name: str | None = None  # The metric concerned.
    stacks: dict[int, str] = {}  # Of a stall, by rank.
    #: Whether a later attempt hides its step. Readers set this; it is not stored.
    abandoned: bool = False
    layer: str | None = None  # The first watched layer that went wrong.


class Start(msgspec.Struct, frozen=True):
    """Where an attempt took up training. `step` is None if it started afresh."""

    step: Step | None = None
    window_start: Step | None = None


class Attachment(msgspec.Struct, frozen=True):
    """Marks an attempt that `attach` opened."""

    name: str | None = None  # Its series are below this. Without one, it uses the trainer's steps.
    step: Step = 0  # Where it took up: its name's last step, or else the trainer's.
    mirrors: bool = False  # It sends itself to a mirror.


class Origin(msgspec.Struct, frozen=True):
    """The run that this one was forked from. The first load sets `step` and `as_of`."""

    path: str
    step: Step | None = None
    #: The `created` of the parent's newest trainer at that load. Later resumes do not count.
    as_of: float | None = None


_FileCounts: Any = msgspec.defstruct(
    "_FileCounts", [(folder, int, 0) for folder in FOLDERS], frozen=True, kw_only=True
)


class Contents(_FileCounts):  # type: ignore[misc]
    """What an attempt held at its end. Each of `FOLDERS`, such as `images`, is a count of files."""

    #: By stream, the bytes of its files from number 1 on.
    sizes: dict[str, list[int]] = msgspec.field(default_factory=dict)


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int
    name: str | None = None
    tags: list[str] | None = None  # None, like `notes`, if the attempt was given none.
    notes: str | None = None
    status: Status = "running"
    tentative: bool = False  # The status was noted ahead of an end that may not come.
    created: float = 0.0
    heartbeat: float = 0.0
    heartbeat_timeout: float = 60.0
    host: str | None = None
    pid: int | None = None
    process_start: float | None = None  # Seconds after boot.
    pid_space: str | None = None  # Where `pid` means that process. See processes.py.
    git_commit: str | None = None
    world_size: int = 1
    log_every: int | None = None  # The steps in a window, where that is known.
    judged: bool = False  # Its values were checked as they came, so its events tell of them.
    timings: list[str] = []  # The series of timers and rates.
    append: bool = False
    role: str | None = None  # Where it is known. See roles.py.
    attached: Attachment | None = None
    parent: Origin | None = None
    inherited: bool = False  # It is attempt `HISTORY`.
    # Other attempts are known by their `created`, since a mirror may change their numbers.
    beside: list[float] | None = None  # The earlier trainers that were seen alive.
    outlived: float | None = None  # The newest later attempt that was seen.
    start: Start | None = None
    last_step: int | None = None
    trained_to: int | None = None  # The trainer's own step, if a write names a later one.
    stepped_to: int | None = None  # The last step that all ranks finished, with a row or not.
    dropped: dict[str, int] = {}
    contents: Contents | None = None
    error: str | None = None
    config: dict[str, Any] = {}
    config_nonfinite: list[list[str | int]] = []
    config_updates: dict[str, float] = {}  # When `update_config` last set each key.

    @property
    def ended(self) -> bool:
        """Whether this is the manifest's last version."""
        return self.status != "running" and not self.tentative


class NewerFormatError(ValueError):
    """The run was written by a later release."""


class _Version(msgspec.Struct):
    format_version: int


def decode_manifest(data: bytes, where: str) -> Manifest:
    """Raises NewerFormatError, or another ValueError if the manifest is damaged."""
    try:
        # The version comes first: a later format may give any other field another type.
        version = msgspec.json.decode(data, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{where} has format version {version}, and this steplog knows only up to "
                f"{FORMAT_VERSION}. Upgrade steplog to open this run."
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def read_manifest(attempt: Path) -> Manifest:
    return decode_manifest((attempt / MANIFEST).read_bytes(), str(attempt / MANIFEST))


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


def pack_config(config: dict[str, Any]) -> tuple[dict[str, Any], list[list[str | int]]]:
    """A strict-JSON copy, and the paths at which a string stands for a non-finite float."""
    paths: list[list[str | int]] = []

    def pack(value: Any, path: list[str | int]) -> Any:
        if isinstance(value, dict):
            keys = [encodable(str(key)) for key in value]
            return {k: pack(v, [*path, k]) for k, v in zip(keys, value.values(), strict=True)}
        if isinstance(value, list | tuple):
            return [pack(item, [*path, i]) for i, item in enumerate(value)]
        if isinstance(value, float):
            if not math.isfinite(value):
                paths.append(path)
            return spell(float(value))
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value)
        return encodable(value if isinstance(value, str) else str(value))

    return pack(config, []), paths


def unpack_config(manifest: Manifest) -> dict[str, Any]:
    """A fresh copy of the config as it was given."""

    def unpack(value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, dict):
            return {key: unpack(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [unpack(item, (*path, i)) for i, item in enumerate(value)]
        is_spelled = path in paths and value in ("NaN", "Infinity", "-Infinity")
        return float(value) if is_spelled else value

    paths = set(map(tuple, manifest.config_nonfinite))
    config: dict[str, Any] = unpack(manifest.config, ())
    return config
