"""A W&B run, from the records of all its sessions."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

from steplog.importers.points import SourcePoints
from steplog.importers.source import ReadOptions, Source, reading
from steplog.importers.text.hparams import storable
from steplog.importers.trackers.common import describe
from steplog.importers.trackers.wandb_files import BLOCK, records
from steplog.importers.trackers.wandb_history import WandbHistory, as_dict

_CTRL_C = 255
_LEFT_OUT = {"stats": "System statistics, which have no step", "artifact": "An artifact"}


def read_wandb(source: Source, points: SourcePoints, options: ReadOptions) -> None:
    with reading(source.path):
        sizes = {path: path.stat().st_size for path in source.files()}
    run, done, total = _WandbSessions(points), 0, sum(sizes.values())
    for path, size in sizes.items():
        fault = partial(_skip, points, path)
        run.begin_session()
        if not size:
            points.skip("An empty file, as W&B leaves if it is killed early", path.parent.name)
        for count, (place, record) in enumerate(records(path, fault)):
            kind = record.WhichOneof("record_type")
            try:
                if kind in _LEFT_OUT:
                    fault(_LEFT_OUT[kind], place)
                else:
                    run.take(kind, record)
            except (ValueError, RecursionError):
                fault("A record whose JSON cannot be read", place)
            if count % 2000 == 0:
                options.progress(min(total, done + place), total)
        done += size
    run.history.add_summary(run.summary, run.began)
    run.history.hand_over(options.step)
    # W&B writes whole blocks, and the last session's pace tells how long the next one will take.
    lasted = float(points.all()["time"].max(initial=run.began)) - run.began
    points.flush_every = lasted * BLOCK / size if size else math.inf
    points.config.pop("_wandb", None)
    describe(points, run.tags, run.notes)
    options.progress(total, total)


def _skip(points: SourcePoints, path: Path, cause: str, place: int) -> None:
    is_damage = cause.startswith("A damaged")
    points.skip(cause, f"{path.parent.name}/{path.name}, byte {place:,}", damaged=is_damage)


class _WandbSessions:
    """A later record counts over an earlier one, but a resume need not repeat what is known."""

    def __init__(self, points: SourcePoints) -> None:
        self._points = points
        self.history = WandbHistory(points)
        self.summary: dict[str, Any] = {}
        self.tags: list[str] = []
        self.notes = ""
        self.began = 0.0  # When this session did.

    def begin_session(self) -> None:
        self.history.begin_session()
        if self._points.status:  # How an earlier one ended no longer counts.
            self._points.status, self._points.error = "lost", None

    def take(self, kind: str | None, record: Any) -> None:
        points = self._points
        if kind == "history":
            row = as_dict(record.history.item, {})
            if record.history.HasField("step"):
                row.setdefault("_step", record.history.step.num)
            self.history.add_row(row, self.began)
        elif kind == "summary":
            items = record.summary.update
            # Newer clients repeat each row here.
            if items and not getattr(items[0], "latest_from_history", False):
                as_dict(items, self.summary)
        elif kind == "run":
            self._describe(record.run)
        elif kind == "config":
            self._configure(record.config)
        elif kind == "metric" and record.metric.step_metric:
            rule = record.metric
            self.history.step_metrics[rule.name or rule.glob_name] = rule.step_metric
        elif kind == "preempting":
            points.status = "interrupted"
        elif kind == "exit":
            if not (code := record.exit.exit_code):
                points.status = "finished"
            elif code == _CTRL_C or points.status == "interrupted":
                points.status = "interrupted"
            else:
                points.status, points.error = "failed", f"W&B recorded the exit code {code}."

    def _describe(self, run: Any) -> None:
        points = self._points
        points.status = points.status or "lost"  # Until its exit is recorded.
        points.name = run.display_name or points.name
        self.tags, self.notes = list(run.tags) or self.tags, run.notes or self.notes
        self.began = run.start_time.seconds + run.start_time.nanos / 1e9
        points.started = points.started or self.began
        self._configure(run.config)

    def _configure(self, change: Any) -> None:
        config = self._points.config
        for item in change.update:
            key = item.nested_key[0] if item.nested_key else item.key
            held = {key: storable(config[key])} if key in config else {}
            config |= storable(as_dict([item], held))
        for item in change.remove:
            config.pop(item.key, None)
