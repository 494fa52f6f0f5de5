"""A source to a run folder, which appears whole, by one rename, or not at all."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from pathlib import Path

from steplog._base.secrets import describe_masking, mask_config
from steplog._base.settings import DEFAULT, Settings
from steplog.importers.formats import FORMATS
from steplog.importers.points import SourcePoints
from steplog.importers.restarts.jobs import split_jobs
from steplog.importers.source import (
    EmptySourceError,
    Imported,
    Progress,
    ReadOptions,
    Source,
    SourceError,
)
from steplog.importers.text.hparams import read_hparams
from steplog.importers.writing import RunCopy
from steplog.store.format.paths import check_run_dir
from steplog.store.format.schema import attempts_in
from steplog.values.histogram import HistogramRecord
from steplog.values.image import ImageRecord
from steplog.values.text import TextRecord


def convert(
    source: Source,
    dest: str | os.PathLike[str],
    progress: Progress | None = None,
    *,
    step: str | None = None,
    decimal: str | None = None,
    settings: Settings = DEFAULT,
) -> Imported:
    """Write `source` as a run in `dest`, a new or empty folder.

    `progress(done, total)` is called with bytes read. `step` names the column or key of the step,
    and `decimal` is "." or ",", for files that leave them open. Raises `SourceError` for a source
    that cannot be read, `FileExistsError` if `dest` is taken, and `OSError` if writing fails.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}.")
    check_dest(dest)
    options = ReadOptions(progress or (lambda done, total: None), step, decimal, settings)
    target = Path(dest).resolve()
    above = next(folder for folder in target.parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".importing-", dir=above) as scratch:
        points = SourcePoints(source.path, Path(scratch))
        source.check()
        FORMATS[source.kind].read(source, points, options)
        if not len(points) and points.status is None:
            reasons = "".join(f" Skipped: {reason}" for reason in points.skipped())
            problem = f"it holds no values.{reasons} Import it once training has logged some."
            is_damaged = points.damage(with_torn_ends=True)
            raise (SourceError if is_damaged else EmptySourceError).at(source.path, None, problem)
        finish_config(source, points)
        attempts = split_jobs(points)
        copy = RunCopy(Path(scratch, "run"), grows=False)
        copy.write(source.name, points, attempts, points.status or "finished")
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.rmdir()  # Fails if anything has arrived meanwhile.
        copy.run.rename(target)
    kinds = Counter(map(type, points.objects.values()))
    return Imported(
        dest=Path(dest),
        series=len(points.ids),
        scalars=len(points) - len(points.objects),
        histograms=kinds[HistogramRecord],
        images=kinds[ImageRecord],
        texts=kinds[TextRecord],
        attempts=len(attempts.starts),
        skipped=points.skipped(),
        notes=tuple(points.notes),
    )


def finish_config(source: Source, points: SourcePoints) -> None:
    """Add the settings that lie beside the source, and mask the secrets."""
    for path in source.config_files() if source.with_config else ():
        read_hparams(path, points)
    points.config, masked = mask_config(points.config)
    if masked:
        points.notes.append(describe_masking(masked))


def check_dest(dest: str | os.PathLike[str]) -> None:
    """Raise unless `dest` is a new or empty folder."""
    if "://" in os.fspath(dest):
        raise ValueError(f"Cannot import to the URL {os.fspath(dest)!r}. Pass a local folder.")
    check_run_dir(dest)
    if os.path.isdir(dest):
        if names := os.listdir(dest):
            held = "already holds a run" if attempts_in(names) else "is not empty"
            raise FileExistsError(f"{dest} {held}. Import into a new folder, or remove this one.")
        if os.path.samefile(dest, "."):
            raise FileExistsError(f"{dest} is the working folder. Import into a new one below it.")
